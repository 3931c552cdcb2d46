import pytest

from aginfer.scheduler.programs import Outcome, Terms, TrafficClass
from aginfer.scheduler.shares import Shares
from policy_world import World

INTERACTIVE = Terms(TrafficClass("interactive", target_wait_s=2, weight=10))


def test_a_higher_priority_is_first_in_line(full):
    for name, priority in (("first", 0), ("second", 0), ("urgent", 100)):
        full.send(name, 5000, terms=Terms(priority=priority))
    assert full.play(90) == ["urgent", "first", "second"]


def test_a_stream_of_higher_priorities_starves_nobody(full):
    for number in range(5):
        full.send(f"low{number}", 1000)
    for number in range(150):
        full.send(f"high{number}", 1000, terms=Terms(priority=1))
    order = full.play(80)
    assert order[0] == "high0" and [name for name in order if "low" in name] == [f"low{n}" for n in range(5)]
    assert order[order.index("low0") + 1].startswith("high")


@pytest.mark.parametrize(("terms", "share"), [(Terms(key="b"), 1 / 2), (Terms(TrafficClass("gold", weight=3)), 3 / 4)])
def test_accounts_share_the_line_by_weight_however_many_turns_each_sends(full, terms, share):
    for number in range(200):
        full.send(f"a{number}", 1000)
    for number in range(60):
        full.send(f"b{number}", 1000, terms=terms)
    order = full.play(55)
    assert sum(name[0] == "b" for name in order) / len(order) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(("terms", "borrows"), [(INTERACTIVE, True), (Terms(TrafficClass("peer", 2)), False)])
def test_only_a_heavier_class_that_is_late_may_overdraw_the_budget(full, terms, borrows):
    full.send("batch", 1000)
    full.send("person", 1000, terms=terms)
    assert full.play(1) == [] and ("person" in full.play(1.25)) == borrows


def test_a_class_at_its_cap_waits_for_its_own_turns_and_holds_up_nobody():
    world, capped = World(), Terms(TrafficClass("capped", max_running=1))
    world.decide()
    first = world.send("first", 100, terms=capped)
    world.send("warm", 100, terms=capped)
    world.send("cold", 1000, terms=capped)
    world.send("other", 1000)
    assert [name for name, _ in world.admitted(100)] == ["first", "other"]
    assert world.obstacles() == {"warm": "class_cap", "cold": "class_cap"}
    world.loop.finish(first, Outcome())
    assert len(world.entered) == 1


def test_the_kv_of_an_account_that_is_behind_is_worth_more(full):
    for name, terms in (("person", INTERACTIVE), ("batch", Terms())):
        full.serve(name, 5000, terms=terms)
        full.policy.shares.charge(terms, 10)
    values = full.values(1)
    assert values["person"] > 5 * values["batch"]


def test_a_higher_priority_gets_the_first_place_in_a_full_engine():
    world = World()
    running = [world.run(name, 7000) for name in "ab"]
    for name in ("plain", "urgent"):
        world.serve(name, 7000)
    world.send("plain", 7100)
    world.send("urgent", 7100, terms=Terms(priority=100))
    world.loop.finish(running[0], Outcome())
    assert world.entered == [("urgent", "warm")]


def test_a_turn_at_its_cap_is_next_in_its_class():
    world, capped = World(), Terms(TrafficClass("capped", max_running=1))
    first = world.run("first", 100, terms=capped)
    world.send("early", 5000, terms=capped)
    world.decide(100)
    world.send("small", 20, terms=capped)
    world.loop.finish(first, Outcome())
    assert [name for name, _ in world.entered] == ["early"] and world.obstacles() == {"small": "class_cap"}


def test_use_that_has_faded_away_boosts_nobody():
    shares, keys = Shares(), [Terms(key=key) for key in "ab"]
    shares.charge(keys[0], 0.1)
    for step in range(1200):
        shares.review(keys, 0.1, step / 10)
    assert [shares.boost(terms) for terms in keys] == [1, 1]


def test_an_account_that_shares_the_gpu_rests_between_its_misses_and_holds_up_nobody():
    world, greedy = World(), Terms(key="b")
    world.locked_tokens = 0
    world.run("busy", 100)
    for name in ("first", "second"):
        world.send(name, 4000, terms=greedy)
    world.send("other", 500)
    assert [name for name, _ in world.admitted(1)] == ["first", "other"]
    assert world.obstacles() == {"second": "fair_share"} and world.admitted(2) == [("second", "room")]


def test_a_heavier_class_keeps_no_kv_of_a_program_that_is_not_expected(full):
    full.serve("gone", 5000, terms=INTERACTIVE)
    full.clock.now = 1000
    full.run("person", 100, terms=INTERACTIVE)
    full.serve("batch", 5000)
    full.decide()
    full.policy.shares.charge(Terms(), 10)
    values = full.values(1003)
    assert values["batch"] > values["gone"]


def test_a_heavy_class_that_keeps_the_engine_full_starves_no_lighter_one_and_is_not_held_up_by_it():
    world, heavy = World(), Terms(TrafficClass("heavy", weight=2))
    world.loop.set_classes([heavy.traffic_class])
    world.locked_tokens = 0
    world.decide()
    for number in range(16):
        world.send(f"agent{number}", 200, terms=heavy, max_output_tokens=900)
    waiting = [world.send("cold", 2000), world.send("small", 50), world.send("heavy cold", 2000, terms=heavy)]
    for _ in range(80):
        world.decide(world.clock.now + 0.25)
        oldest = next(iter(world.tracker.in_engine))
        world.loop.finish(oldest, Outcome())
        if oldest not in waiting:
            world.send(oldest.program.id, 200, terms=heavy, max_output_tokens=900)
    assert all(turn.admitted_at is not None for turn in waiting)


@pytest.mark.parametrize("is_busy", [False, True])
def test_prompts_that_the_engine_refuses_leave_their_key_no_rest_to_make_up(is_busy):
    world, key = World(), Terms(key="b")
    world.locked_tokens = 0
    world.policy.shares.charge(Terms(), 10)
    if is_busy:
        world.run("busy", 100)
    for number in range(200):
        world.loop.finish(world.send(f"bad{number}", 8000, terms=key), None)
    world.run("other", 100)
    assert world.send("good", 2000, terms=key).admitted_at is not None


def test_a_turn_that_its_cap_holds_takes_no_spare_time_from_the_others():
    world, capped = World(), Terms(TrafficClass("capped", max_running=1))
    world.locked_tokens = 0
    for name in "ab":
        world.send(name, 100, terms=capped)
    world.decide()
    assert world.obstacles() == {"b": "class_cap"} and world.policy.gates[0].spare_share > 0.9
