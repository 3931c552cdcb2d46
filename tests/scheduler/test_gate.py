import pytest
from msgspec.structs import replace

from aginfer.protocol import Unit
from aginfer.scheduler.budget import Outlook, SwapBudget
from aginfer.scheduler.model import Outcome
from aginfer.scheduler.settings import PolicySettings
from aginfer.status.programs import describe
from policy_world import DRAM, HBM, World


@pytest.mark.parametrize(
    ("cached", "tokens", "text", "is_warm"),
    [
        (5000, 5200, "a", True),
        (4000, 5200, "a", True),
        (3900, 5200, "a", False),
        (5000, 10_100, "a", False),
        (5000, 5200, "other", False),
        (5000, 300, "other", True),
    ],
    ids=["whole", "most", "too little", "mostly new", "rewritten", "unrelated but small"],
)
def test_only_a_warm_turn_passes_on_arrival(full, cached, tokens, text, is_warm):
    full.serve("a", 5000, cached=cached)
    full.locked_tokens = HBM
    full.decide()
    full.send("a", tokens, text)
    assert full.entered == [("a", "warm")] * is_warm


def test_a_turn_served_since_the_reading_is_warm(full):
    full.decide()
    full.serve("a", 5000, tier=None)
    full.loop.submit(full.arrive("a", 5100), lambda verdict: None)
    assert full.entered == [("a", "warm")]


def test_a_cold_turn_with_no_room_enters_at_its_deadline(full):
    full.send("cold", 5000)
    assert full.admitted(59.9) == [] and full.obstacles() == {"cold": "no_room"}
    assert full.admitted(60.1) == [("cold", "deadline")]


def test_a_crowd_starts_early_and_each_held_turn_has_its_own_reason(full):
    for number in range(20):
        full.send(f"cold{number}", 20_000)
    assert full.admitted() == [("cold0", "deadline")]
    assert list(full.obstacles().values()) == ["prefill_backlog"] + ["in_line"] * 18


def test_swaps_stop_when_the_budget_is_spent_and_warm_turns_go_on():
    world = World(target_wait_s=10)
    world.run("busy", HBM + DRAM)
    world.serve("warm", 5000)
    for number in range(100):
        world.send(f"cold{number}", 10_000)
    for now in range(1, 200):
        world.decide(now)
    spent_s = len(world.entered) * world.policy.costs.prefill_s(0, 10_000)
    assert 0.8 < spent_s / (world.policy.settings.swap_share * 200) < 1.1
    assert next(iter(world.obstacles().values())) in ("swap_budget", "prefill_backlog")
    world.send("warm", 5100)
    assert world.entered[-1] == ("warm", "warm")


def swaps_after_warm_turns(*found_tokens):
    world = World(target_wait_s=4)
    world.run("busy", HBM + DRAM)
    for number, cached_tokens in enumerate(found_tokens):
        world.serve(f"warm{number}", 5000)
        world.loop.finish(world.send(f"warm{number}", 5100), Outcome(cached_tokens=cached_tokens))
    for number in range(20):
        world.send(f"cold{number}", 1000)
    for tenth in range(1, 80):
        world.decide(tenth / 10)
    return sum(grounds == "deadline" for _, grounds in world.entered)


def test_a_miss_that_was_taken_for_a_hit_is_paid_from_the_budget():
    assert 0 < swaps_after_warm_turns(5000, 0, 0) < swaps_after_warm_turns(5000, 5000, 5000)


@pytest.mark.parametrize(
    "found_tokens", [(4100,) * 3, (5000, None, None), (0, 0, 0)], ids=["near", "no usage", "no hits"]
)
def test_replies_that_show_no_miss_cost_the_budget_nothing(found_tokens):
    assert swaps_after_warm_turns(*found_tokens) == swaps_after_warm_turns(5000, 5000, 5000)


@pytest.mark.parametrize(
    ("was_idle", "was_full", "waiting_share", "share"),
    [(1, 0, 0.7, 1), (0, 0, 0.7, 0.36), (0, 1, 0.7, 0.252), (0, 1, 0.1, 0.216), (0, 0, 0.1, 0.216)],
)
def test_the_budget_earns_by_what_the_gpu_has_to_spare(was_idle, was_full, waiting_share, share):
    budget, swaps = SwapBudget(PolicySettings()), 0
    for now in range(20_000):
        budget.earn(now, Outlook(200, 100), waiting_share, 1, was_idle=was_idle, was_full=was_full)
        if budget.allows(on_credit=False):
            budget.spend(2)
            swaps += 1
    assert 2 * swaps / 20_000 == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(("price_s", "is_paid_at_once"), [(40, True), (400, False)])
def test_savings_outlast_a_long_wait_if_they_can_pay_for_the_line(price_s, is_paid_at_once):
    budget = SwapBudget(PolicySettings())
    for now in range(300):
        budget.earn(now, Outlook(300, price_s), 0.2, 1, was_idle=False, was_full=True)
    assert (budget.wait_s(40) == 0, budget.wait_s(1) == 0) == (is_paid_at_once, is_paid_at_once)


def test_the_hard_limit_holds_whatever_it_costs():
    world = World(max_wait_s=10)
    world.run("busy", HBM + DRAM)
    for number in range(200):
        world.send(f"cold{number}", 20_000)
    world.decide()
    world.clock.run_until(9.99)
    assert len(world.tracker.held) > 190
    world.clock.run_until(10)
    assert not world.tracker.held


def test_a_full_engine_holds_warm_turns_and_takes_one_as_soon_as_another_ends():
    world = World()
    running = [world.run(name, 7000) for name in "ab"]
    world.serve("warm", 5000)
    world.queued = 1
    world.decide()
    world.send("warm", 5100)
    assert world.obstacles() == {"warm": "engine_full"}
    world.loop.finish(running[0], Outcome())
    assert world.entered == [("warm", "warm")]


def test_an_idle_engine_gets_one_turn_even_with_no_room():
    world = World()
    world.serve("resident", HBM + DRAM)
    world.send("first", 9000)
    world.send("second", 5000)
    assert world.admitted() == [("first", "idle")]


def test_while_nobody_is_due_a_turn_that_fits_passes_one_that_does_not():
    world = World()
    world.run("busy", 16_000)
    for tokens in (12_000, 7000, 4000):
        world.send(str(tokens), tokens)
    assert world.admitted() == [("7000", "room")]


def test_a_turn_that_is_due_is_not_passed():
    world = World()
    world.run("busy", 16_000)
    world.send("large", 12_000)
    world.decide(59.9)
    world.send("small", 1000)
    assert world.admitted(60) == [("large", "deadline")]


def test_nothing_cold_enters_above_theta_crit_until_it_is_due():
    world = World()
    world.run("busy", 100)
    world.locked_tokens = 9800
    world.send("cold", 1000)
    assert world.admitted() == [] and world.obstacles() == {"cold": "hbm_locked"}
    assert [name for name, _ in world.admitted(60)] == ["cold"]


@pytest.mark.parametrize(("idle_s", "yields"), [(1, False), (20, False), (1000, True)])
def test_an_idle_program_leaves_the_working_set_when_it_is_no_longer_expected(idle_s, yields):
    world = World()
    world.serve("idle", 25_000)
    world.run("busy", 1000)
    world.clock.now = idle_s
    world.send("cold", 5000)
    assert world.admitted() == [("cold", "room")] * yields


@pytest.mark.parametrize(("tokens", "yields"), [(1000, True), (25_000, False)])
def test_memory_is_kept_longer_for_a_context_that_is_dear_to_rebuild(tokens, yields):
    world = World()
    for number in range(25_000 // tokens):
        world.serve(f"idle{number}", tokens)
    world.run("busy", 1000)
    world.clock.now = 15
    world.send("cold", 5000)
    assert world.admitted() == [("cold", "room")] * yields


def test_programs_with_one_prompt_wait_for_no_room_of_their_own():
    world = World()
    world.run("busy", 1000)
    world.decide()
    for number in range(16):
        world.send(f"p{number}", 20_000 + number, text="shared")
    assert world.admitted() == [("p0", "room")]
    assert world.admitted() == [(f"p{number}", "warm") for number in range(1, 16)]
    world.send("other", 4000)
    assert world.admitted(10) == [("other", "room")]


def test_a_side_call_leaves_the_main_context_warm_and_owned(full):
    full.serve("agent", 30_000)
    full.serve("agent", 500, text="title")
    decisions = full.decide()
    assert decisions.marks == [] and {"agent", "agent 1"} <= {hint.program for hint in decisions.hints}
    full.send("agent", 30_100)
    assert full.entered == [("agent", "warm")]


@pytest.mark.parametrize(("reported", "is_warm"), [((4900, 4900), True), ((500, 4900), True), ((500, 500), False)])
def test_the_engine_is_believed_when_it_keeps_finding_little(full, reported, is_warm):
    full.serve("a", 5000)
    for cached_tokens in reported:
        full.loop.finish(full.send("a", 5000), Outcome(cached_tokens=cached_tokens))
    full.entered.clear()
    full.send("a", 5100)
    assert full.entered == [("a", "warm")] * is_warm
    note = describe(full.tracker.programs["a"], full.loop, full.clock.now)["note"]
    assert note is None if is_warm else "finds 10% of them cached" in note


@pytest.mark.parametrize("settings", [{}, {"max_wait_s": 60}])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_client_that_gives_up_and_retries_is_served_when_a_patient_one_would_be(settings, is_named):
    world = World(**settings)
    world.run("busy", HBM + DRAM)
    turn = world.send("try0", 5000, text="same")
    for now in range(1, 61):
        world.decide(now)
        if now % 7 == 0 and not world.entered:
            world.loop.finish(turn, None)
            turn = world.send("try0" if is_named else f"try{now}", 5000, text="same")
    assert turn.admitted_at == 60 and turn.arrived_at == 56


def test_one_failed_reading_releases_nobody_and_a_long_silence_opens_the_gate(full):
    for number in range(4):
        full.send(f"cold{number}", 1000)
    full.decide()
    full.loop.on_failed_reading(is_lasting=False)
    full.clock.run_until(14)
    assert full.entered == []
    full.clock.run_until(16)
    assert [grounds for _, grounds in full.entered] == ["open"] * 4


def test_each_data_parallel_rank_has_its_own_room():
    world = World()
    units = []
    for rank, busy_tokens in enumerate((HBM + DRAM, 100)):
        world.serve(f"on {rank}", 5000, cached=100)
        world.run(f"busy{rank}", busy_tokens)
        units.append([world.units.pop(), Unit("busy", None, busy_tokens, ("hbm",), (f"busy{rank}",), True)])
        world.send(f"on {rank}", 5100)
    world.ranks = lambda: [replace(world.rank(), rank=rank, units=own) for rank, own in enumerate(units)]
    assert world.admitted() == [("on 1", "room")] and world.obstacles() == {"on 0": "no_room"}


@pytest.mark.parametrize("steps", [("dismiss", "pass"), ("pass", "dismiss")])
def test_a_turn_is_admitted_or_dismissed_and_never_both(full, steps):
    full.decide()
    verdicts, turn = [], full.arrive("cold", 5000)
    full.loop.submit(turn, verdicts.append)
    actions = {"dismiss": lambda: full.loop.dismiss_held("aborted"), "pass": lambda: full.decide(60)}
    for step in steps:
        actions[step]()
    assert verdicts == ["admitted" if steps[0] == "pass" else "aborted"]
    assert (turn in full.tracker.in_engine) == (steps[0] == "pass")
    full.loop.finish(turn, None)
    assert len(full.tracker.in_engine) == 1 and not full.tracker.held


def test_load_grows_in_step_with_demand_and_passes_one_when_the_target_cannot_be_met(full):
    ratios = []
    for number in range(61):
        if number % 20 == 0:
            full.decide()
            ratios.append(full.loop.load())
        full.send(f"cold{number}", 10_000)
    assert ratios[0].ratio < 1 < ratios[1].ratio and ratios[0].expected_wait_s == 0
    assert ratios[3].ratio - ratios[2].ratio == pytest.approx(ratios[2].ratio - ratios[1].ratio, rel=0.05)
    assert ratios[3].expected_wait_s > ratios[2].expected_wait_s > 60


@pytest.mark.parametrize(("max_contexts", "obstacles"), [(None, {}), (20, {}), (4, {"new": "no_room"})])
def test_a_pool_of_windows_or_states_can_be_full_before_memory_is(max_contexts, obstacles):
    world = World()
    world.reported["max_contexts"] = max_contexts
    world.run("busy", 100)
    for name in "abc":
        world.serve(name, 1000)
    world.send("new", 100)
    world.decide()
    assert world.obstacles() == obstacles
