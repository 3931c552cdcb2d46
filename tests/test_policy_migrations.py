from aginfer.protocol import Unit
from policy_world import DRAM, World


def in_hbm(count):
    world = World()
    for number in range(count):
        world.serve(f"p{number}", 1000, "hbm")
        world.now += 30
    return world


def test_migrations_start_above_theta_hi_and_stop_at_theta_lo():
    assert in_hbm(9).moves() == []
    assert sorted(in_hbm(10).moves()) == [("p0", ("dram",), ("hbm",)), ("p1", ("dram",), ("hbm",))]


def test_migrations_spare_running_programs_and_go_leaf_first():
    world = in_hbm(9)
    world.run("p0", 1000)
    world.units.append(Unit("p1 tail", "p1", 1000, ("hbm",), ("p1",), False))
    world.now = 10_000
    world.tracker.programs["p1"].rewrites = 9
    assert [name for name, _, _ in world.moves()] == ["p1 tail", "p1"]


def test_live_kv_is_not_dropped_to_make_room_below():
    world = in_hbm(10)
    world.serve("parked", DRAM - 1500)
    assert len(world.moves()) == 1


def test_one_reading_gets_one_plan():
    world = in_hbm(10)
    view = world.view()
    assert [len(world.policy.decide(view, world.tracker, [], world.now).migrations) for _ in range(2)] == [2, 0]
