from aginfer.protocol import Unit
from policy_world import DRAM, World


def in_hbm(count):
    world = World()
    for number in range(count):
        world.serve(f"p{number}", 1000, "hbm")
    rates = {f"p{number}": 0.01 * (1 + number) for number in range(count)}
    world.tracker.return_rate_per_s = lambda context, now: rates.get(context.id, 1.0)
    return world


def test_migrations_start_above_theta_hi_and_stop_at_theta_lo():
    assert in_hbm(9).moves() == []
    assert sorted(in_hbm(10).moves()) == [("p0", ("dram",), ("hbm",)), ("p1", ("dram",), ("hbm",))]


def test_migrations_spare_running_programs_and_go_leaf_first():
    world = in_hbm(9)
    world.run("p0", 1000)
    world.units.append(Unit("p1 tail", "p1", 1000, ("hbm",), ("p1",), False))
    world.clock.now += 1
    assert [name for name, _, _ in world.moves()] == ["p1 tail", "p1"]


def test_live_kv_is_not_dropped_to_make_room_below():
    world = in_hbm(10)
    world.serve("parked", DRAM - 1500)
    assert len(world.moves()) == 1


def test_one_reading_gets_one_plan():
    world = in_hbm(10)
    assert len(world.moves()) == 2
    world.clock.run_until(world.clock.now + 0.5)
    assert len(world.passes) == 3 and world.passes[-1].migrations == []
