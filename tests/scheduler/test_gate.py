import pytest

from aginfer.scheduler.gate import Budget
from aginfer.scheduler.programs import Outcome, Terms, TrafficClass
from aginfer.status.programs import note_on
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
    full.decide()
    full.send("a", tokens, text)
    assert full.entered == [("a", "warm")] * is_warm


def test_a_turn_served_since_the_reading_is_warm(full):
    full.decide()
    full.serve("a", 5000, tier=None)
    full.loop.submit(full.arrive("a", 5100), lambda verdict: None)
    assert full.entered == [("a", "warm")]


def test_a_cold_turn_enters_on_arrival_if_there_is_room_or_the_budget_owes_nothing():
    roomy, crowded = World(), World().crowd(owed_s=0)
    roomy.run("busy", 1000)
    for world, grounds in ((roomy, "room"), (crowded, "budget")):
        world.send("cold", 2000)
        assert world.entered == [("cold", grounds)]


def test_each_held_turn_has_its_own_reason(full):
    for number in range(3):
        full.send(f"cold{number}", 1000)
    assert full.admitted() == [] and list(full.obstacles().values()) == ["no_room", "in_line", "in_line"]
    full.policy.settings.target_wait_s = 1
    assert full.admitted(1) == [] and full.obstacles()["cold0"] == "swap_budget"


def test_one_cold_prefill_runs_at_a_time_and_warm_turns_pass_it():
    world = World()
    world.serve("warm", 1000)
    for name in ("first", "second"):
        world.send(name, 5000)
    world.send("warm", 1100)
    assert world.admitted(0.5) == [("first", "idle"), ("warm", "warm")]
    assert world.obstacles() == {"second": "prefill_backlog"} and world.admitted(1.1) == [("second", "room")]


@pytest.mark.parametrize(
    ("fill", "target_s", "share"),
    [(1.25, 10, 0.12), (1.25, 1000, 0.075), (0.4, 1000, 0.69), (1.2, 10, 0.12)],
    ids=["the most for a target", "what a long one needs", "what the batch leaves", "the larger of the two"],
)
def test_the_share_of_the_gpu_that_the_line_gets(fill, target_s, share):
    world = World(target_wait_s=target_s).crowd(owed_s=0)
    world.locked_tokens, (busy,) = 0, world.tracker.in_engine
    busy.prompt_tokens = round(fill * HBM)
    world.units[0].tokens = HBM + DRAM
    prefill_s = world.policy.costs.prefill_s(0, 400)
    for number in range(1000):
        world.send(f"cold{number}", 400)
    world.entered.clear()
    assert len(world.play(40)) * prefill_s / 40 == pytest.approx(share, rel=0.12)


def test_a_prefill_that_was_priced_too_high_holds_the_line_only_until_the_costs_are_mended(monkeypatch):
    world = World()
    with monkeypatch.context() as wrong:
        wrong.setattr(world.policy.costs, "prefill_s", lambda cached, tokens: 0.01 * (tokens - cached))
        for name in ("first", "second"):
            world.send(name, 3000)
        assert world.admitted(5) == [("first", "idle")]
    assert world.admitted() == [("second", "room")]


def test_a_lone_turn_is_served_soon_after_its_target_however_much_is_owed():
    world = World(target_wait_s=20).crowd(owed_s=100)
    owed_s = -world.policy.gates[0].budget.balance_s
    world.send("cold", 400)
    assert world.play(20) == [] and world.play(owed_s / 0.12) == ["cold"]


def owed_after_warm_turns(*found_tokens):
    world = World()
    world.run("busy", 100)
    world.play(20)
    before_s = world.policy.gates[0].budget.balance_s
    for number, cached_tokens in enumerate(found_tokens):
        world.serve(f"warm{number}", 2000)
        world.loop.finish(world.send(f"warm{number}", 2100), Outcome(cached_tokens=cached_tokens))
    return before_s - world.policy.gates[0].budget.balance_s


def test_a_miss_that_was_taken_for_a_hit_is_paid_from_the_budget():
    rebuild_s = World().policy.costs.prefill_s(0, 2000)
    assert owed_after_warm_turns(2000, 0, 0) == pytest.approx(2 * rebuild_s, rel=0.1)


@pytest.mark.parametrize("found", [(1700,) * 3, (2000, None, None), (0, 0, 0)], ids=["near", "no usage", "no hits"])
def test_replies_that_show_no_miss_cost_the_budget_nothing(found):
    assert owed_after_warm_turns(*found) == owed_after_warm_turns(2000, 2000, 2000)


def test_warm_turns_that_rebuild_leave_the_line_half_of_the_budget():
    budget, served = Budget(), 0
    for _ in range(2000):
        budget.earn(0.2, 6)
        budget.spend_on_warm(0.9)
        if budget.allows(on_credit=False):
            budget.spend(2)
            served += 1
    assert 2 * served / 2000 == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("resenders", [1, 3])
def test_prompts_that_the_engine_refuses_cost_the_line_nothing(resenders):
    def served(resenders):
        world = World(target_wait_s=1).crowd()
        bad = [world.send(f"bad{number}", 50_000) for number in range(resenders)]
        for number in range(100):
            world.send(f"cold{number}", 1000)
        for _ in range(240):
            world.play(0.25)
            while refused := [turn for turn in bad if turn in world.tracker.in_engine]:
                world.loop.finish(refused[0], None)
                bad[bad.index(refused[0])] = world.send(refused[0].program.id, 50_000)
        return sum(name.startswith("cold") for name, _ in world.entered)

    assert served(resenders) == pytest.approx(served(0), abs=1) and served(0) > 20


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
    world.decide()
    world.send("warm", 5100)
    assert world.obstacles() == {"warm": "engine_full"}
    world.loop.finish(running[0], Outcome())
    assert world.entered == [("warm", "warm")]


def test_the_place_that_a_full_engine_frees_goes_to_the_oldest_turn_warm_or_cold():
    world = World()
    running = [world.run(name, 7000) for name in "ab"]
    for name in ("before", "after"):
        world.serve(name, 500)
    for name, tokens in (("before", 7000), ("cold", 7000), ("after", 7000)):
        world.clock.now += 1
        world.send(name, 510 if name != "cold" else tokens)
    world.loop.finish(running[0], Outcome())
    assert [name for name, _ in world.entered] == ["before", "cold"] and world.obstacles() == {"after": "engine_full"}


@pytest.mark.parametrize(
    ("limit", "replies", "entering"),
    [(900, [], 15), (900, [900], 15), (900, [4], 28), (900, [76] * 20, 60), (None, [], 4), (None, [76] * 99, 60)],
)
def test_the_fill_counts_the_replies_that_are_expected(limit, replies, entering):
    world = World()
    world.locked_tokens = 0
    world.decide()
    for tokens in replies:
        world.loop.finish(world.send("earlier", 24, max_output_tokens=limit), Outcome(output_tokens=tokens))
    for number in range(60):
        world.send(f"p{number}", 24, max_output_tokens=limit)
    assert len(world.tracker.in_engine) == entering


def test_the_fill_counts_what_only_the_engine_knows_of():
    world = World()
    world.run("outgrown", 24)
    world.locked_tokens = HBM
    world.decide()
    for number in range(30):
        world.send(f"p{number}", 200)
    assert len(world.entered) == 15


def test_the_fill_counts_places_where_the_engine_has_few():
    world = World()
    world.reported["max_running"] = 10
    world.decide()
    for number in range(30):
        world.send(f"p{number}", 24)
    assert len(world.entered) == 13


def test_a_lighter_class_leaves_no_queue_in_the_engine_for_a_heavier_to_wait_behind():
    world, interactive = World(), TrafficClass("interactive", 2, weight=10)
    world.locked_tokens = 0
    world.loop.set_classes([TrafficClass(), interactive])
    world.decide()
    for number in range(60):
        world.send(f"p{number}", 24, max_output_tokens=900)
    assert len(world.entered) * 924 < HBM
    world.send("person", 24, terms=Terms(interactive))
    assert world.entered[-1] == ("person", "warm")


def test_an_idle_engine_gets_one_turn_even_with_no_room():
    world = World()
    world.serve("resident", HBM + DRAM)
    world.send("first", 9000)
    world.send("second", 5000)
    assert world.admitted() == [("first", "idle")]


def test_a_turn_that_fits_does_not_pass_an_older_one_that_does_not():
    world = World().crowd()
    world.units[0].tokens = 12_000
    for name, tokens in (("large", 9000), ("small", 1000)):
        world.send(name, tokens)
    assert world.admitted() == [] and world.play(80) == ["large", "small"]


def test_nothing_cold_enters_above_theta_crit_until_it_is_late():
    world = World()
    world.run("busy", 100)
    world.locked_tokens = 9800
    world.decide()
    world.send("cold", 1000)
    assert world.admitted() == [] and world.obstacles() == {"cold": "hbm_locked"}
    assert [name for name, _ in world.admitted(60)] == ["cold"]


@pytest.mark.parametrize(("idle_s", "grounds"), [(1, "budget"), (5, "budget"), (1000, "room")])
def test_an_idle_program_leaves_the_working_set_when_it_is_no_longer_expected(idle_s, grounds):
    world = World()
    world.serve("idle", 25_000)
    world.run("busy", 1000)
    world.clock.now = idle_s
    world.send("cold", 5000)
    assert world.admitted() == [("cold", grounds)]


def test_programs_with_one_prompt_wait_for_no_room_of_their_own():
    world = World()
    world.locked_tokens = 0
    world.run("busy", 1000)
    for number in range(16):
        world.send(f"p{number}", 8000 + number, text="shared")
    assert world.admitted() == [("p0", "room")] + [(f"p{number}", "warm") for number in range(1, 16)]
    world.send("other", 2000)
    assert world.admitted(10) == [("other", "room")]


def test_a_side_call_leaves_the_main_context_warm_and_owned(full):
    full.serve("agent", 30_000)
    full.serve("agent", 500, text="title")
    decisions = full.decide()
    assert decisions.marks == [] and {"agent", "agent 1"} <= {hint.context for hint in decisions.hints}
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
    note = note_on(full.tracker.programs["a"])
    assert note is None if is_warm else "finds 10% of them cached" in note


@pytest.mark.parametrize("is_named", [True, False])
def test_a_client_that_gives_up_and_retries_is_served_when_a_patient_one_would_be(is_named):
    def admitted_at(patience_s):
        world = World().crowd(owed_s=100)
        turn = world.send("try0", 5000, text="same")
        world.clock.now += 0.1
        for number in range(5):
            world.send(f"later{number}", 1000)
        while turn.admitted_at is None:
            world.play(1)
            if turn.admitted_at is None and world.clock.now - turn.arrived_at >= patience_s:
                world.loop.finish(turn, None)
                turn = world.send("try0" if is_named else f"try{world.clock.now}", 5000, text="same")
                world.decide()
        return turn.admitted_at

    assert 14 < admitted_at(7) == pytest.approx(admitted_at(1000), abs=0.5)


@pytest.mark.parametrize(("max_contexts", "grounds"), [(None, "warm"), (20, "room"), (4, "budget")])
def test_a_pool_of_windows_or_states_can_be_full_before_memory_is(max_contexts, grounds):
    world = World()
    world.reported["max_contexts"] = max_contexts
    world.run("busy", 100)
    for name in "abc":
        world.serve(name, 1000)
    world.send("new", 100)
    assert world.admitted() == [("new", grounds)]


def test_a_class_that_is_at_its_cap_at_every_pass_still_pays_off_the_budgets_debt():
    world, capped = World().crowd(owed_s=0.5), TrafficClass("capped", max_running=1)
    world.loop.set_classes([TrafficClass(), capped])
    world.run("more", HBM)
    world.run("running", 100, terms=Terms(capped))
    world.send("cold", 5000, terms=Terms(capped))
    world.play(120)
    assert world.obstacles() == {"cold": "class_cap"} and 0 <= world.policy.gates[0].budget.balance_s < 0.05


def test_an_empty_engine_reads_the_head_from_disk_though_the_budget_owes():
    world = World()
    world.disk_tokens, world.disk_read_token_s, world.disk_write_token_s = 200_000, 1e-5, 1e-5
    world.serve("stored", 8000, tier="disk")
    (busy,) = world.crowd(owed_s=4).tracker.in_engine
    world.send("stored", 8100)
    assert world.obstacles() == {"stored": "no_room"}
    world.loop.finish(busy, Outcome())
    assert world.obstacles() == {"stored": "disk_read"}


def test_the_length_of_replies_is_learned_from_streams_that_give_no_usage():
    world = World()
    for number in range(50):
        turn = world.run("agent", 200 + number)
        turn.events = 100
        world.loop.finish(turn, Outcome())
    assert world.send("agent", 300, max_output_tokens=None).expected_output_tokens < 300
