import pytest

from aginfer.programs.prefill import PrefillCost
from aginfer.programs.returns import ReturnTimes


def taught(pauses, ongoing=()):
    times = ReturnTimes()
    for kind, idle_s, returned, count in pauses:
        for _ in range(count):
            times.observe(kind, idle_s, returned=returned)
    times.refit(ongoing)
    return times


def test_with_no_data_a_longer_pause_is_worth_less():
    rates = [ReturnTimes().hit_rate_per_s(None, idle_s) for idle_s in (1, 10, 100, 1000)]
    assert rates == sorted(set(rates), reverse=True) and rates[-1] > 0


def test_each_kind_learns_about_one_over_its_pause():
    times = taught([("read", 0.6, True, 500), ("user", 38, True, 500)])
    assert times.hit_rate_per_s("read", 0) == pytest.approx(1 / 0.6, rel=0.2)
    assert times.hit_rate_per_s("user", 1) == pytest.approx(1 / 37, rel=0.2)


def test_a_pause_of_known_length_gains_worth_towards_its_end():
    times = taught([("build", 60, True, 500)])
    assert times.hit_rate_per_s("build", 50) > 3 * times.hit_rate_per_s("build", 1)


def test_an_unseen_kind_takes_the_distribution_of_all():
    times = taught([("read", 5, True, 500)])
    assert times.hit_rate_per_s("new", 1) == pytest.approx(times.hit_rate_per_s("read", 1), rel=0.05)


@pytest.mark.parametrize("silent", [{"ongoing": [("k", 500)] * 900}, {"ended": [("k", 500, False, 900)]}])
def test_programs_that_have_not_returned_lower_the_rate(silent):
    returned = [("k", 2, True, 100)]
    with_silent = taught(returned + silent.get("ended", []), silent.get("ongoing", ()))
    assert with_silent.hit_rate_per_s("k", 0) < taught(returned).hit_rate_per_s("k", 0) / 5


def test_old_habits_fade():
    times = taught([("k", 100, True, 20_000), ("k", 0.6, True, 10_000)])
    assert times.hit_rate_per_s("k", 0) == pytest.approx(1 / 0.6, rel=0.2)


def test_the_least_recent_kind_is_forgotten():
    times = taught([("old", 0.2, True, 50), *((f"tool{number}", 30, True, 5) for number in range(64))])
    assert times.hit_rate_per_s("old", 0) == times.hit_rate_per_s("never seen", 0)


@pytest.mark.parametrize(("token_s", "square_s"), [(1e-4, 5e-10), (1e-5, 4e-9)])
def test_both_terms_of_prefill_are_learned(token_s, square_s):
    cost = PrefillCost()
    for tokens in [2000, 5000, 20_000, 60_000] * 20:
        cost.observe(0, tokens, token_s * tokens + square_s * tokens**2, was_queued=False)
    for tokens in (8000, 50_000):
        assert cost.seconds(0, tokens) == pytest.approx(token_s * tokens + square_s * tokens**2, rel=0.25)
    assert (cost.cost_per_token(13_000) > 2) == (square_s * 13_000 > token_s)


def test_hits_and_queued_turns_say_nothing_of_prefill():
    cost = PrefillCost()
    cost.observe(9900, 10_000, 50, was_queued=False)
    cost.observe(0, 10_000, 50, was_queued=True)
    assert cost.seconds(0, 10_000) == PrefillCost().seconds(0, 10_000) and cost.queued_hit_s == 0


def test_queued_hits_teach_the_pace_of_the_queue():
    cost = PrefillCost()
    for _ in range(200):
        cost.observe(9900, 10_000, 0.2, was_queued=True)
    assert cost.queued_hit_s == pytest.approx(0.2, rel=0.01)
