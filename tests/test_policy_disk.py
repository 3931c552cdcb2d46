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
    [(1e-5, 5e-5, [("gone", ("disk",), ("dram",))]), (1e-3, 5e-5, []), (1e-5, 8e-5, []), (0, 1e-3, [])],
)
def test_a_disk_that_beats_a_rebuild_takes_those_not_expected_soon(with_disk, read_token_s, write_token_s, moves):
    with_disk.disk_read_token_s, with_disk.disk_write_token_s = read_token_s, write_token_s
    with_disk.serve("gone", 1000)
    with_disk.now = 100
    with_disk.serve("fresh", 18_500)
    assert with_disk.moves() == moves


def test_nothing_goes_to_disk_while_dram_has_room_or_enough_is_leaving(with_disk):
    with_disk.serve("a", 6000)
    with_disk.serve("b", 6000)
    with_disk.now = 100
    assert with_disk.moves() == []
    with_disk.units.append(Unit("leaving", None, 1000, ("dram",), ("ended",), True))
    assert with_disk.moves() == []


@pytest.mark.parametrize(
    ("write_token_s", "under_way", "ordered"), [(1e-5, 0, 8), (4e-5, 0, 3), (4e-5, 2, 1), (0, 0, 1), (0, 1, 0)]
)
def test_writes_are_ordered_only_as_fast_as_the_disk_takes_them(with_disk, write_token_s, under_way, ordered):
    with_disk.policy.settings.write_backlog_s, with_disk.disk_write_token_s = 0.1, write_token_s
    for number in range(20):
        with_disk.serve(f"p{number}", 1000)
    for unit in with_disk.units[:under_way]:
        unit.locked = True
    with_disk.now = 100
    assert len(with_disk.moves()) == ordered


def test_the_unit_above_a_read_is_no_write_under_way(with_disk):
    with_disk.serve("idle", 13_000)
    with_disk.now = 100
    with_disk.serve("held", 4000, cached=2000)
    with_disk.units[1].locked = True
    with_disk.units.append(Unit("held tail", "held", 2000, ("disk",), ("held",), True))
    with_disk.arrive("held", 4100)
    assert with_disk.moves() == [("idle", ("disk",), ("dram",))]


@pytest.mark.parametrize("write_token_s", [0, 1e-3])
def test_a_held_program_is_read_while_it_waits_and_then_passes_as_warm(with_disk, write_token_s):
    with_disk.disk_write_token_s = write_token_s
    with_disk.serve("held", 4000, "disk")
    with_disk.units.append(Unit("held tail", "held", 1000, ("disk",), ("held",), False))
    with_disk.serve("idle", 5000, "disk")
    with_disk.tracker.programs["held"].prompt = None
    with_disk.tracker.programs["held"].tokens = 5000
    with_disk.arrive("held", 5100)
    decisions = with_disk.decide()
    assert (decisions.gate.admissions, decisions.gate.obstacle) == ([], "disk_read")
    assert with_disk.moves() == [("held tail", ("dram",), ())]
    with_disk.units[1].locked = True
    assert with_disk.moves() == []
    with_disk.units[:2] = [Unit("held tail", None, 5000, ("dram", "disk"), ("held",), False)]
    assert with_disk.admitted() == [("held", "warm")]


def test_with_a_disk_room_goes_first_to_the_program_that_has_had_fewest_turns(with_disk):
    for name, turns in {"heavy": 10, "light": 1}.items():
        for _ in range(turns - 1):
            with_disk.serve(name, 15_000, tier=None)
        with_disk.serve(name, 15_000, "disk")
        with_disk.arrive(name, 15_100)
    assert with_disk.decide().gate.fetches == ["light"]


@pytest.mark.parametrize("unstreamed", [0, 15])
@pytest.mark.parametrize(("queued", "fetches"), [(12, []), (20, ["p1", "p2", "p3"])])
def test_turns_that_entered_unread_are_read_in_a_long_queue_if_there_is_time(with_disk, unstreamed, queued, fetches):
    with_disk.disk_read_token_s, with_disk.queued = 1e-6, queued
    for number in range(unstreamed):
        with_disk.tracker.admit(with_disk.arrive(f"decoding{number}", 10), 10, with_disk.now)
    for number in range(queued):
        with_disk.serve(f"p{number}", 5000, "disk")
        with_disk.tracker.admit(with_disk.arrive(f"p{number}", 5100), 5100, with_disk.now)
    with_disk.now += 1
    assert with_disk.moves() == [(name, ("dram",), ()) for name in fetches]


def test_a_program_that_has_rewritten_its_prompt_is_not_read(with_disk):
    with_disk.serve("held", 5000, "disk")
    with_disk.arrive("held", 5100, start=9000)
    assert with_disk.moves() == [] and with_disk.admitted() == [("held", "room")]


def test_room_is_made_for_a_read_that_does_not_fit(with_disk):
    with_disk.serve("held", 8000, "disk")
    with_disk.serve("idle", 13_000)
    with_disk.now = 100
    with_disk.arrive("held", 8100)
    assert with_disk.moves() == [("idle", ("disk",), ("dram",))]


def test_an_idle_engine_rebuilds_a_turn_whose_read_does_not_begin():
    world = World()
    world.disk_tokens = 100_000
    world.serve("held", 5000, "disk")
    world.arrive("held", 5100)
    assert world.decide().gate.fetches == ["held"]
    world.now, world.units[0].locked = 3, True
    assert world.admitted() == []
    world.units[0].locked = False
    assert world.admitted() == [("held", "idle")]


@pytest.mark.parametrize(("read_token_s", "waited_s"), [(1e-3, 0), (4e-5, 59.9)], ids=["slower", "too late"])
def test_a_turn_is_rebuilt_if_its_read_would_not_pay(with_disk, read_token_s, waited_s):
    with_disk.disk_read_token_s = read_token_s
    with_disk.serve("held", 5000, "disk")
    with_disk.arrive("held", 5100)
    with_disk.now += waited_s
    gate = with_disk.decide().gate
    assert gate.fetches == [] and [entry.missing_tokens for entry in gate.admissions] == [5100]


def test_a_backlog_on_the_disk_holds_up_no_warm_turn(with_disk):
    with_disk.disk_read_token_s, with_disk.locked_tokens = 4e-5, 100
    for number in range(40):
        with_disk.serve(f"held{number}", 5000, "disk")
        with_disk.arrive(f"held{number}", 5100)
    with_disk.serve("warm", 5000)
    with_disk.now = 50
    assert with_disk.decide().gate.fetches == ["held0", "held1", "held2"]
    assert with_disk.policy.on_arrival(with_disk.arrive("warm", 5100), with_disk.view()).grounds == "warm"


def test_a_program_that_never_pauses_is_stopped_to_make_room_for_one_that_has_waited_long(with_disk):
    with_disk.arrive("cold", 8000)
    for name in "ab":
        with_disk.serve(name, 12_000)
    for now, admitted in ((40, ["a", "b"]), (50, ["b"])):
        with_disk.now = now
        turns = [with_disk.arrive(name, 12_000) for name in "ab"]
        assert [name for name, _ in with_disk.admitted()] == admitted
        if now == 40:
            for turn in turns:
                with_disk.tracker.finish(turn, None, now)
    assert with_disk.moves() == [("a", ("disk",), ("dram",))]
    with_disk.units[0].tiers = ("disk",)
    assert with_disk.admitted() == [("b", "warm"), ("cold", "room")]


def test_a_program_larger_than_dram_is_rebuilt(with_disk):
    with_disk.serve("held", DRAM + 1000, "disk")
    with_disk.arrive("held", DRAM + 1100)
    assert with_disk.admitted() == [("held", "room")]
