import pytest

from aginfer.programs.classes import Terms, TrafficClass
from aginfer.programs.model import Outcome
from policy_world import World

INTERACTIVE = Terms(TrafficClass("interactive", target_wait_s=2, weight=10))


def drain(world, seconds, start=1):
    for now in range(start, start + seconds):
        world.decide(now)
    return [name for name, _ in world.entered]


def test_a_higher_priority_gets_the_first_room_that_comes():
    world = World()
    world.run("small", 100)
    busy = world.run("busy", 25_000)
    for name, priority in (("first", 0), ("second", 0), ("urgent", 100)):
        world.send(name, 20_000, terms=Terms(priority=priority))
    assert world.admitted() == []
    world.loop.finish(busy, None)
    assert world.admitted() == [("urgent", "room")]


def test_a_stream_of_higher_priorities_starves_nobody(full):
    for number in range(5):
        full.send(f"low{number}", 20_000)
    for number in range(300):
        full.send(f"high{number}", 20_000, terms=Terms(priority=1))
    order = drain(full, 300)
    assert order[0] == "high0" and [name for name in order if "low" in name] == [f"low{n}" for n in range(5)]
    assert order[order.index("low0") + 1].startswith("high")


@pytest.mark.parametrize(("terms", "share"), [(Terms(key="b"), 1 / 2), (Terms(TrafficClass("gold", weight=3)), 3 / 4)])
def test_accounts_share_the_swaps_by_weight_however_many_turns_each_sends(full, terms, share):
    for number in range(200):
        full.send(f"a{number}", 10_000)
    for number in range(60):
        full.send(f"b{number}", 10_000, terms=terms)
    order = drain(full, 250)
    assert sum(name[0] == "b" for name in order) / len(order) == pytest.approx(share, abs=0.03)


def test_a_heavier_class_does_not_wait_for_the_budget_that_a_lighter_has_spent(full):
    for number in range(200):
        full.send(f"batch{number}", 30_000)
    now = 400
    drain(full, now - 1)
    while next(iter(full.obstacles().values())) != "swap_budget":
        full.decide(now := now + 1)
    full.entered.clear()
    full.send("person", 10_000, terms=INTERACTIVE)
    assert full.admitted() == [("person", "deadline")]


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


def test_a_prefix_is_not_lent_to_another_key(full):
    full.serve("a", 5000, text="shared")
    full.decide()
    full.send("stranger", 5100, text="shared", terms=Terms(key="other"))
    full.send("b", 5100, text="shared")
    assert full.admitted() == [("b", "warm")]


def test_the_kv_of_an_account_that_is_behind_is_worth_more(full):
    for name, terms in (("person", INTERACTIVE), ("batch", Terms())):
        full.serve(name, 5000, terms=terms)
        full.policy.shares.charge(full.policy.shares.account(terms), 10)
    values = full.values(10)
    assert values["person"] > 10 * values["batch"]


def test_a_turn_that_is_due_brings_in_nobody_behind_it(full):
    full.send("batch", 5000)
    full.send("person", 1000, terms=INTERACTIVE)
    assert full.admitted(2) == [("person", "deadline")] and full.obstacles() == {"batch": "no_room"}
