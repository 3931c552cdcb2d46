import pytest
from msgspec.structs import replace

from aginfer.policy.view import EngineView
from aginfer.protocol import Mark
from policy_world import DRAM, HBM, World


@pytest.mark.parametrize(
    ("cached", "tokens", "start", "is_warm"),
    [
        (5000, 5200, 0, True),
        (4000, 5200, 0, True),
        (3900, 5200, 0, False),
        (5000, 10_100, 0, False),
        (5000, 5200, 9000, False),
        (5000, 300, 9000, True),
    ],
    ids=["whole", "most", "too little", "mostly new", "rewritten", "rewritten but cheap"],
)
def test_only_a_warm_turn_passes_on_arrival(full, cached, tokens, start, is_warm):
    full.serve("a", 5000, cached=cached)
    full.locked_tokens = HBM
    assert (full.policy.on_arrival(full.arrive("a", tokens, start), full.view()) is not None) == is_warm


def test_a_turn_served_since_the_reading_is_warm(full):
    view = full.view()
    full.serve("a", 5000, tier=None)
    assert full.policy.on_arrival(full.arrive("a", 5100), view).grounds == "warm"


def test_a_cold_turn_is_held_and_marked_until_its_deadline(full):
    full.arrive("cold", 5000)
    decisions = full.decide()
    assert (decisions.gate.admissions, decisions.gate.obstacle, decisions.gate.next_deadline) == ([], "no_room", 60)
    assert decisions.marks == [Mark("cold", "paused")]
    full.now = 59.9
    assert full.admitted() == []
    full.now = 60
    decisions = full.decide()
    assert [entry.grounds for entry in decisions.gate.admissions] == ["deadline"]
    assert decisions.marks == [Mark("cold", "active")] and decisions.gate.obstacle is None


def test_a_crowd_enters_early_enough_for_its_last_first_token(full):
    for number in range(30):
        full.arrive(f"cold{number}", 26_000)
    latest_s = 60 * (1 + full.policy.settings.overrun) - 30 * full.tracker.prefill.seconds(0, 26_000)
    full.now = latest_s - 0.1
    assert full.admitted() == []
    full.now = latest_s + 0.1
    assert full.admitted() == [("cold0", "deadline"), ("cold1", "deadline")] and full.now < 30


def test_in_a_rush_warm_turns_wait_outside_the_engine_until_the_due_have_entered(full):
    full.serve("warm", 5000)
    crowd = [full.arrive(f"cold{number}", 26_000) for number in range(30)]
    full.now = 30
    assert full.decide().gate.obstacle == "rush"
    warm = full.arrive("warm", 5100)
    assert full.policy.on_arrival(warm, full.view()) is None
    assert "warm" not in dict(full.admitted())
    for turn in crowd:
        full.tracker.finish(turn, None, full.now)
    assert full.admitted() == [("warm", "warm")]


def test_a_rush_that_begins_long_before_the_limit_holds_no_warm_turn(full):
    full.serve("warm", 5000)
    for number in range(2000):
        full.arrive(f"cold{number}", 2000)
    assert full.decide().gate.obstacle == "rush"
    assert full.policy.on_arrival(full.arrive("warm", 5100), full.view()).grounds == "warm"


@pytest.mark.parametrize(("recent_turns", "passes"), [(1, True), (10, False)])
def test_with_a_disk_a_rush_holds_a_light_program_only_briefly(full, recent_turns, passes):
    full.disk_tokens = 100_000
    for _ in range(recent_turns - 1):
        full.serve("warm", 5000, tier=None)
    full.serve("warm", 5000)
    for number in range(30):
        full.arrive(f"cold{number}", 26_000)
    full.now = 20
    full.arrive("warm", 5100)
    assert "warm" not in dict(full.admitted())
    full.now = 30
    assert ("warm" in dict(full.admitted())) == passes


@pytest.mark.parametrize("crowd", [60, 300, 2000])
def test_the_back_of_a_long_line_counts_towards_a_rush(full, crowd):
    full.policy.settings.max_wait_s = limit_s = 600
    for number in range(crowd):
        full.arrive(f"cold{number}", 5000)
    work_s = crowd * full.tracker.prefill.seconds(0, 5000)
    full.now = min(limit_s - 1, limit_s * 1.1 - work_s * 1.05)
    assert full.admitted() == []
    full.now = min(limit_s, limit_s * 1.1 - work_s * 0.95)
    assert full.admitted()[0] == ("cold0", "deadline")


def test_a_long_line_hides_no_turn_that_is_warm_or_has_kv(full):
    full.policy.settings.max_wait_s = 3600
    full.serve("warm", 5000)
    full.serve("partly cached", 5000, cached=100)
    for number in range(500):
        full.arrive(f"cold{number}", 5000)
    for name, tokens in {"warm": 5100, "partly cached": 5100, "small": 200}.items():
        full.arrive(name, tokens)
    decisions = full.decide()
    assert [entry.turn.program.id for entry in decisions.gate.admissions] == ["warm", "small"]
    assert Mark("partly cached", "paused") in decisions.marks
    assert len(decisions.marks) == full.policy.settings.front_turns + 1


def test_a_long_line_past_its_limit_enters_without_a_pause(full):
    for number in range(200):
        full.arrive(f"cold{number}", 5000)
    full.now = 60
    while full.tracker.held:
        gate = full.decide().gate
        assert gate.admissions and (gate.next_deadline == 60 or len(gate.admissions) == len(full.tracker.held))
        for entry in gate.admissions:
            full.tracker.admit(entry.turn, 0, full.now)


def test_a_rush_holds_nobody_past_the_limit(full):
    for number in range(30):
        full.arrive(f"cold{number}", 26_000)
    full.now = 60
    assert full.admitted() == [(f"cold{number}", "deadline") for number in range(30)]


def test_each_data_parallel_rank_has_its_own_room():
    world = World()
    world.serve("on the full rank", 5000, cached=100)
    world.serve("busy 0", HBM + DRAM)
    full_rank = world.view().state.ranks[0]
    world.units = []
    world.serve("on the free rank", 5000, cached=100)
    world.serve("busy 1", 100)
    state = world.view().state
    state.ranks = [full_rank, replace(state.ranks[0], rank=1)]
    for name, tokens in {"busy 0": HBM + DRAM, "busy 1": 100}.items():
        world.run(name, tokens)
    for name in ("on the full rank", "on the free rank"):
        world.arrive(name, 5100)
    gate = world.policy.decide(EngineView(state, world.now), world.tracker, [], world.now).gate
    assert [entry.turn.program.id for entry in gate.admissions] == ["on the free rank"] and gate.obstacle == "no_room"


def test_a_long_line_on_one_rank_hides_no_turn_from_an_idle_rank():
    world = World(max_wait_s=3600)
    world.serve("busy", HBM + DRAM)
    world.run("busy", HBM + DRAM)
    for number in range(100):
        world.serve(f"held{number}", 5000, cached=10)
        world.arrive(f"held{number}", 5100)
    world.arrive("new", 5000)
    state = world.view().state
    state.ranks.append(replace(World().view().state.ranks[0], rank=1))
    gate = world.policy.decide(EngineView(state, world.now), world.tracker, [], world.now).gate
    assert [(entry.turn.program.id, entry.grounds) for entry in gate.admissions] == [("new", "idle")]


def test_an_idle_engine_gets_one_turn_even_with_no_room():
    world = World()
    world.serve("resident", HBM + DRAM)
    world.arrive("large", 9000)
    world.arrive("small", 5000)
    assert world.admitted() == [("small", "idle")]


def test_room_goes_to_the_largest_that_fit():
    world = World()
    world.run("busy", 15_800)
    for tokens in (3000, 4000, 7000, 12_000):
        world.arrive(str(tokens), tokens)
    assert world.admitted() == [("7000", "room"), ("3000", "room")]


def test_nothing_cold_enters_above_theta_crit_but_by_deadline():
    world = World()
    world.run("busy", 100)
    world.locked_tokens = 9800
    world.arrive("cold", 1000)
    gate = world.decide().gate
    assert (gate.admissions, gate.obstacle) == ([], "hbm_locked")
    world.now = 60
    assert world.admitted() == [("cold", "deadline")]


def test_cold_turns_do_not_pile_up_in_front_of_warm_ones():
    world = World(prefill_backlog_s=0.1)
    world.run("busy", 100)
    world.arrive("first", 6000)
    world.arrive("second", 5000)
    gate = world.decide().gate
    assert (len(gate.admissions), gate.obstacle) == (1, "prefill_backlog")


@pytest.mark.parametrize(
    ("idle_s", "locked_tokens", "yields"), [(1, 1000, False), (10, 1000, True), (10, 6000, False), (100, 6000, True)]
)
def test_an_idle_program_yields_sooner_when_the_engine_is_short_of_work(idle_s, locked_tokens, yields):
    world = World()
    world.serve("idle", 25_000)
    world.run("busy", 1000)
    world.now, world.locked_tokens = idle_s, locked_tokens
    world.arrive("cold", 5000)
    assert world.admitted() == [("cold", "room")] * yields


def test_one_shot_traffic_enters_in_order_and_is_left_to_lru(full):
    for number in range(130):
        full.serve(f"once{number}", 100)
    full.arrive("small", 5000)
    full.arrive("large", 9000)
    decisions = full.decide()
    assert [entry.turn.program.id for entry in decisions.gate.admissions] == ["small", "large"]
    assert {hint.value for hint in decisions.hints} == {0}
