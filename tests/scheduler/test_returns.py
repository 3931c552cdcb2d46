import pytest

from aginfer.scheduler.returns import ReturnTimes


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
