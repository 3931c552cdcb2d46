import pytest
from msgspec.structs import replace

from aginfer.policy.policy import Policy
from aginfer.policy.ranking import HELD_VALUE, IN_ENGINE_VALUE
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Outcome
from aginfer.programs.tracker import Tracker
from aginfer.protocol import PROTOCOL, EngineState, Mark, RankState, TierUsage, Unit
from aginfer.simulator.prompt import BlockPrompt

HBM, DRAM = 10_000, 20_000


class World:
    """A tracker and a policy, beside an engine whose state is written by hand."""

    def __init__(self, **settings):
        self.tracker, self.policy = Tracker(3600, 10_000), Policy(PolicySettings(**{"max_wait_s": 60} | settings))
        self.units, self.now, self.queued = [], 0.0, 0
        self.locked_tokens, self.disk_tokens, self.disk_read_token_s, self.max_stamp = 6000, 0, 0.0, 0

    def arrive(self, name, tokens, start=0):
        return self.tracker.arrive(name, BlockPrompt((range(start, start + tokens),), 1, tokens), self.now)

    def run(self, name, tokens):
        turn = self.arrive(name, tokens)
        self.tracker.admit(turn, 0, self.now)
        self.tracker.first_token(turn, self.now)
        return turn

    def serve(self, name, tokens, tier="dram", cached=None):
        self.tracker.finish(self.run(name, tokens), Outcome(), self.now)
        if tier:
            self.units.append(Unit(name, None, cached or tokens, (tier,), (name,), False))
        self.now += 0.01

    def view(self):
        def usage(tier, capacity, locked=0):
            return TierUsage(capacity, sum(unit.tokens for unit in self.units if tier in unit.tiers), locked, 0)

        tiers = {"hbm": usage("hbm", HBM, self.locked_tokens), "dram": usage("dram", DRAM)}
        if self.disk_tokens:
            tiers["disk"] = usage("disk", self.disk_tokens)
        ranks = [RankState(0, 1, self.queued, tiers, self.units, disk_read_token_s=self.disk_read_token_s)]
        return EngineView(EngineState(PROTOCOL, "epoch", 1, 1, self.max_stamp, [], ranks), self.now)

    def decide(self):
        return self.policy.decide(self.view(), self.tracker, self.tracker.take_ended(), self.now)

    def admitted(self):
        return [(entry.turn.program.id, entry.grounds) for entry in self.decide().gate.admissions]

    def values(self):
        return {hint.program: hint.value for hint in self.decide().hints}

    def moves(self):
        return [(move.hash, move.add_tiers, move.remove_tiers) for move in self.decide().migrations]


@pytest.fixture
def full():
    """Running programs take all the room."""
    world = World()
    world.run("busy", HBM + DRAM)
    return world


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
    world.run("busy", 17_000)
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


def test_the_ranking(full):
    full.serve("long idle", 2000)
    full.now = 50
    full.serve("idle small", 2000)
    full.serve("idle large", 9000)
    full.serve("evicted", 2000, tier=None)
    full.arrive("held", 5000)
    full.run("running small", 1000)
    values = full.values()
    assert sorted(values, key=values.get) == ["long idle", "idle small", "idle large", "held", "running small", "busy"]
    assert values["held"] == HELD_VALUE and values["running small"] >= IN_ENGINE_VALUE


def test_hints_are_renewed_but_not_repeated(full):
    assert list(full.values()) == ["busy"]
    full.now = 9
    assert full.values() == {}
    full.now = 11
    assert list(full.values()) == ["busy"]


def test_stamps_continue_above_the_engines(full):
    full.max_stamp = 700
    assert [hint.stamp for hint in full.decide().hints] == [701]


def test_an_end_is_passed_on(full):
    full.serve("a", 100)
    full.tracker.end("a", full.now)
    assert full.decide().marks == [Mark("a", "ended")]


def test_blind_the_gate_opens_and_only_traffic_makes_hints(full):
    full.serve("idle", 5000)
    full.arrive("cold", 5000)
    decisions = full.policy.decide(None, full.tracker, [], full.now)
    assert [entry.grounds for entry in decisions.gate.admissions] == ["open"]
    assert {hint.program for hint in decisions.hints} == {"busy", "cold"}
    assert decisions.marks == decisions.migrations == []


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


@pytest.fixture
def with_disk():
    world = World()
    world.disk_tokens = 100_000
    world.run("busy", 100)
    return world


@pytest.mark.parametrize(("read_token_s", "moves"), [(1e-5, [("gone", ("disk",), ("dram",))]), (1e-3, [])])
def test_a_disk_that_beats_a_rebuild_takes_those_not_expected_soon(with_disk, read_token_s, moves):
    with_disk.disk_read_token_s = read_token_s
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


def test_a_held_program_is_read_while_it_waits_and_then_passes_as_warm(with_disk):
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
    assert not gate.fetches and [entry.missing_tokens for entry in gate.admissions] == [5100]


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
