import pytest
from msgspec.structs import replace

from aginfer.protocol import Unit
from aginfer.scheduler.budget import Outlook, SwapBudget
from aginfer.scheduler.classes import Terms, TrafficClass
from aginfer.scheduler.model import Outcome
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shares import Shares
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
    values = full.values(1)
    assert values["person"] > 5 * values["batch"]


def test_a_turn_that_is_due_brings_in_nobody_behind_it(full):
    full.send("batch", 5000)
    full.send("person", 1000, terms=INTERACTIVE)
    assert full.admitted(2) == [("person", "deadline")] and full.obstacles() == {"batch": "no_room"}


def test_a_higher_priority_gets_the_first_place_in_a_full_engine():
    world = World()
    running = [world.run(name, 7000) for name in "ab"]
    for name in ("plain", "urgent"):
        world.serve(name, 7000)
    world.queued = 1
    world.send("plain", 7100)
    world.send("urgent", 7100, terms=Terms(priority=100))
    world.loop.finish(running[0], Outcome())
    assert world.entered == [("urgent", "warm")]


def test_a_late_turn_at_its_cap_makes_nobody_else_due_and_is_next_in_its_class(full):
    capped = Terms(TrafficClass("capped", max_running=1))
    first = full.run("first", 100, terms=capped)
    full.send("late", 5000, terms=capped)
    full.decide(100)
    full.send("other", 5000)
    full.send("small", 20, terms=capped)
    assert full.admitted() == []
    full.loop.finish(first, Outcome())
    assert [name for name, _ in full.entered][-1] == "late" and "small" in full.obstacles()


def test_warm_turns_that_rebuild_cannot_stop_the_line():
    budget, swaps = SwapBudget(PolicySettings()), 0
    for now in range(2000):
        budget.earn(now, Outlook(600, 200), 0.9, 1, was_idle=False, was_full=False)
        budget.spend_on_warm(0.9)
        if budget.allows(on_credit=False):
            budget.spend(2)
            swaps += 1
    assert 2 * swaps / 2000 == pytest.approx(PolicySettings().swap_share / 2, abs=0.03)


def test_use_that_has_faded_away_favours_nobody():
    shares, keys = Shares(0.1), [Terms(key=key) for key in "ab"]
    shares.charge(shares.account(keys[0]), 0.1)
    for step in range(1200):
        shares.review(keys, step / 10)
    assert [shares.favour(terms) for terms in keys] == [1, 1]


def test_a_keys_turns_on_one_rank_do_not_hold_up_its_turn_on_another():
    world, greedy = World(), Terms(key="b")
    busy = [[Unit(f"busy{rank}", None, 100, ("hbm",), (f"busy{rank}",), True)] for rank in range(2)]
    world.ranks = lambda: [replace(world.rank(), rank=rank, units=own) for rank, own in enumerate(busy)]
    for rank in range(2):
        world.run(f"busy{rank}", 100)
    world.policy.shares.charge(world.policy.shares.account(greedy), 60)
    for now in range(1, 10):
        world.decide(now)
        for name, rank in [(f"b{now}", 0)] + [("lone", 1)] * (now == 3):
            turn = world.send(name, 1000, terms=greedy)
            turn.context.dp_rank = rank
    assert ("lone", "room") in world.entered


def test_a_heavier_class_keeps_no_kv_of_a_program_that_is_not_expected(full):
    full.serve("gone", 5000, terms=INTERACTIVE)
    full.clock.now = 1000
    full.run("person", 100, terms=INTERACTIVE)
    full.serve("batch", 5000)
    full.decide()
    full.policy.shares.charge(full.policy.shares.account(Terms()), 10)
    values = full.values(1011)
    assert values["batch"] > values["gone"]
