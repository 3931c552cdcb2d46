import pytest

from aginfer.protocol import Unit
from policy_world import DRAM, World


@pytest.fixture
def with_disk():
    world = World()
    world.disk_tokens = 100_000
    world.run("busy", 100)
    return world


@pytest.mark.parametrize(
    ("read_token_s", "write_token_s", "moves"),
    [(1e-5, 5e-5, [("gone", ("disk",), ("dram",))]), (1e-2, 5e-5, []), (1e-5, 8e-4, []), (0, 1e-2, [])],
)
def test_a_disk_that_beats_a_rebuild_takes_those_not_expected_soon(with_disk, read_token_s, write_token_s, moves):
    with_disk.disk_read_token_s, with_disk.disk_write_token_s = read_token_s, write_token_s
    with_disk.serve("gone", 1000)
    with_disk.clock.now = 100
    with_disk.serve("fresh", 18_500)
    assert with_disk.moves() == moves


def test_nothing_goes_to_disk_while_dram_has_room_or_enough_is_leaving(with_disk):
    with_disk.serve("a", 6000)
    with_disk.serve("b", 6000)
    with_disk.clock.now = 100
    assert with_disk.moves() == []
    with_disk.units.append(Unit("leaving", None, 1000, ("dram",), ("ended",), True))
    assert with_disk.moves() == []


@pytest.mark.parametrize(
    ("write_token_s", "under_way", "ordered"), [(1e-5, 0, 8), (4e-5, 0, 3), (4e-5, 2, 1), (0, 0, 1), (0, 1, 0)]
)
def test_writes_are_ordered_only_as_fast_as_the_disk_takes_them(with_disk, write_token_s, under_way, ordered):
    with_disk.policy.settings.disk_lead_s, with_disk.disk_write_token_s = 0.1, write_token_s
    for number in range(20):
        with_disk.serve(f"p{number}", 1000)
    for unit in with_disk.units[:under_way]:
        unit.locked = True
    with_disk.clock.now = 100
    assert len(with_disk.moves()) == ordered


def test_the_unit_above_a_read_is_no_write_under_way(with_disk):
    with_disk.serve("idle", 13_000)
    with_disk.clock.now = 100
    with_disk.serve("held", 4000, cached=2000)
    with_disk.units[1].locked = True
    with_disk.units.append(Unit("held tail", "held", 2000, ("disk",), ("held",), True))
    with_disk.send("held", 4100)
    assert with_disk.moves() == [("idle", ("disk",), ("dram",))]


@pytest.mark.parametrize("write_token_s", [0, 1e-3])
def test_a_held_program_is_read_while_it_waits_and_then_passes_as_warm(with_disk, write_token_s):
    with_disk.disk_write_token_s = write_token_s
    with_disk.serve("held", 4000, "disk")
    with_disk.units.append(Unit("held tail", "held", 1000, ("disk",), ("held",), False))
    with_disk.serve("idle", 5000, "disk")
    with_disk.tracker.programs["held"].main.prompt = None
    with_disk.tracker.programs["held"].main.tokens = 5000
    with_disk.send("held", 5100)
    assert with_disk.admitted() == [] and with_disk.obstacles() == {"held": "disk_read"}
    assert with_disk.moves() == [("held tail", ("dram",), ())]
    with_disk.units[1].locked = True
    assert with_disk.moves() == []
    with_disk.units[:2] = [Unit("held tail", None, 5000, ("dram", "disk"), ("held",), False)]
    assert with_disk.admitted() == [("held", "warm")]


def test_a_program_that_has_rewritten_its_prompt_is_not_read(with_disk):
    with_disk.serve("held", 5000, "disk")
    with_disk.send("held", 5100, text="other")
    assert with_disk.moves() == [] and with_disk.admitted() == [("held", "room")]


def test_room_is_made_for_a_read_that_does_not_fit(with_disk):
    with_disk.serve("held", 8000, "disk")
    with_disk.serve("idle", 13_000)
    with_disk.clock.now = 100
    with_disk.send("held", 8100)
    assert with_disk.moves() == [("idle", ("disk",), ("dram",))]


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_turn_is_rebuilt_if_the_disk_stalls(with_disk, has_begun):
    with_disk.disk_read_token_s = 1e-5
    with_disk.serve("held", 5000, "disk")
    with_disk.send("held", 5100)
    assert with_disk.moves() == [("held", ("dram",), ())]
    with_disk.units[0].locked = has_begun
    assert with_disk.admitted(1) == with_disk.admitted(5) == []
    assert with_disk.admitted(8) == [("held", "room")]


def test_a_turn_is_rebuilt_if_its_read_would_not_pay(with_disk):
    with_disk.disk_read_token_s = 1e-2
    with_disk.serve("held", 5000, "disk")
    with_disk.send("held", 5100)
    assert with_disk.moves() == [] and with_disk.entered == [("held", "room")]


def test_reads_are_ordered_a_few_at_a_time_and_hold_up_no_warm_turn(with_disk):
    with_disk.disk_read_token_s = 4e-4
    for number in range(40):
        with_disk.serve(f"held{number}", 5000, "disk")
        with_disk.send(f"held{number}", 5100)
    with_disk.serve("warm", 5000)
    assert [name for name, _, _ in with_disk.moves()] == ["held0", "held1"]
    with_disk.send("warm", 5100)
    assert with_disk.entered == [("warm", "warm")]


def test_a_program_that_never_pauses_goes_to_disk_for_the_head_of_the_line(with_disk):
    with_disk.serve("a", 9900)
    with_disk.serve("b", 10_000)
    assert with_disk.moves() == []
    with_disk.policy.gates[0].budget.spend(2)
    with_disk.send("cold", 8000)
    assert with_disk.moves() == [("a", ("disk",), ("dram",))] and with_disk.obstacles() == {"cold": "no_room"}
    with_disk.units[0].tiers = ("disk",)
    assert with_disk.admitted() == [("cold", "room")]


def test_a_full_disk_is_not_waited_for(with_disk):
    with_disk.disk_tokens = 1000
    with_disk.serve("a", 20_000)
    with_disk.send("cold", 8000)
    assert with_disk.moves() == [] and with_disk.entered == [("cold", "budget")]


def test_a_program_larger_than_dram_is_rebuilt(with_disk):
    with_disk.serve("held", DRAM + 1000, "disk")
    with_disk.send("held", DRAM + 1100)
    assert with_disk.admitted() == [("held", "room")]


def test_a_turn_is_rebuilt_if_its_own_read_never_begins_while_others_do(with_disk):
    with_disk.serve("held", 5000, "disk")
    with_disk.units.append(other := Unit("other", None, 500, ("disk",), ("other",), True))
    with_disk.send("held", 5100)
    for now in range(1, 20):
        other.hash = f"other{now}"
        with_disk.decide(now)
    assert with_disk.entered == [("held", "room")]


def idle_in_dram(world, idle_s=20, **sizes):
    for name, tokens in sizes.items():
        world.serve(name, tokens)
    world.disk_write_token_s = 1e-6
    world.clock.now += idle_s


def test_a_degraded_disk_is_given_nothing(with_disk):
    idle_in_dram(with_disk, small=2000, large=8000, largest=9500)
    with_disk.reported["disk_fault"] = "the disk does not answer"
    assert with_disk.moves() == []
    with_disk.reported.clear()
    assert with_disk.moves()


@pytest.mark.parametrize(("allowance_tokens", "written"), [(0, set()), (9600, {"largest"})])
def test_a_wear_allowance_goes_to_whoever_is_dearest_to_rebuild(with_disk, allowance_tokens, written):
    idle_in_dram(with_disk, idle_s=1, small=2000, large=8000, largest=9500)
    with_disk.reported["disk_allowance_tokens"] = allowance_tokens
    with_disk.decide()
    with_disk.policy.gates[0].budget.spend(2)
    with_disk.send("cold", 25_000)
    assert {name for name, added, _ in with_disk.moves() if "disk" in added} == written


def test_a_full_disk_gives_up_second_copies_and_then_what_is_not_expected(with_disk):
    with_disk.disk_tokens, with_disk.disk_write_token_s = 20_000, 1e-6
    with_disk.serve("long gone", 6000, "disk")
    with_disk.clock.now = 1000
    with_disk.serve("gone", 13_000)
    with_disk.clock.now = 1100
    with_disk.serve("copied", 6000, "hbm")
    with_disk.units[-1].tiers = "hbm", "disk"
    written, erased = ("gone", ("disk",), ("dram",)), [(name, (), ("disk",)) for name in ("copied", "long gone")]
    assert with_disk.moves() == [erased[0], written]
    with_disk.disk_tokens = 15_000
    assert with_disk.moves() == [*erased, written]


def crowded(world):
    """Turns in line take most of the disk, and two that never pause take all of DRAM."""
    world.disk_tokens, world.disk_read_token_s, world.disk_write_token_s = 20_000, 1e-6, 1e-6
    for name in "stu":
        world.serve(name, 6000, "disk")
    world.serve("a", 9900)
    world.serve("b", 10_000)
    world.decide()
    world.policy.gates[0].budget.spend(1)


def test_a_crowded_disk_keeps_the_line_and_its_turns_pass_one_that_no_tier_has_room_for(with_disk):
    crowded(with_disk)
    with_disk.send("cold", 8000)
    with_disk.send("s", 6050)
    assert with_disk.admitted() == [] and with_disk.obstacles() == {"cold": "no_room", "s": "disk_read"}
    assert not any(removed == ("disk",) for _, _, removed in with_disk.moves())
    assert ("cold", "budget") in [each for now in range(1, 6) for each in with_disk.admitted(now)], "it does not starve"


def test_room_that_a_crowded_disk_has_made_is_not_given_to_a_rebuild(with_disk):
    crowded(with_disk)
    with_disk.units.pop()
    with_disk.send("cold", 8000)
    assert with_disk.admitted() == [] and with_disk.obstacles() == {"cold": "no_room"}
    with_disk.disk_tokens = 100_000
    assert with_disk.admitted() == [("cold", "room")]


def test_when_the_line_has_filled_the_disk_room_for_a_read_is_made_by_dropping(with_disk):
    crowded(with_disk)
    with_disk.disk_tokens = 19_400
    with_disk.serve("v", 8000, "disk")
    with_disk.send("v", 8100)
    assert with_disk.moves() == [("a", (), ("dram",))]
    del with_disk.units[3]
    assert with_disk.moves() == [("v", ("dram",), ())]


def test_a_wear_allowance_goes_to_the_long_idle_only_while_nobody_is_held(with_disk):
    idle_in_dram(with_disk, idle_s=1000, gone=13_000)
    with_disk.reported["disk_allowance_tokens"] = 20_000
    assert with_disk.moves() == [("gone", ("disk",), ("dram",))]
    with_disk.policy.gates[0].budget.spend(100)
    with_disk.send("cold", 29_000)
    assert with_disk.moves() == [] and with_disk.obstacles() == {"cold": "no_room"}
