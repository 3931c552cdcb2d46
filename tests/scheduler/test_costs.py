import random
from operator import mul

import pytest

from aginfer.protocol import RankState, Work
from aginfer.scheduler.costs import CostModel, Fit
from aginfer.scheduler.programs import Outcome, Turn


def time_turn(costs, cached_tokens, tokens, first_token_s):
    turn = Turn(None, None, 0.0, tokens, cached_tokens, admitted_at=0.0, first_token_at=first_token_s)
    costs.observe_turn(turn, Outcome(cached_tokens=cached_tokens), first_token_s)


def feed(costs, scale, rng, readings=300, compile_s=30):
    work = Work()
    for reading in range(readings):
        start, tokens = rng.randrange(60_000), rng.choice([200, 900, 8192])
        seconds = scale * (0.02 + tokens * (2e-5 + 3e-9 * (start + tokens / 2))) * rng.uniform(0.9, 1.1)
        work = Work(work.steps, work.tokens, work.attended, work.seconds)
        # The first step compiles its kernels.
        work.add([(start, start + tokens)], seconds + (0 if reading else compile_s))
        costs.observe(RankState(0, 0, 0, {}, [], prefill=work))


@pytest.mark.parametrize("scale", [0.1, 1, 1000])
def test_the_fit_finds_any_engines_costs(scale):
    costs = CostModel()
    feed(costs, scale, random.Random(0))
    for tokens in (5000, 25_000, 100_000):
        assert costs.prefill_s(0, tokens) == pytest.approx(scale * tokens * (2e-5 + 1.5e-9 * tokens), rel=0.1)


def test_totals_that_start_again_are_a_new_engines():
    costs, rng = CostModel(), random.Random(0)
    for _ in range(2):
        feed(costs, 1, rng)
    assert costs.prefill_s(0, 25_000) == pytest.approx(1.44, rel=0.1)


def test_turns_teach_it_only_while_the_engine_reports_no_timings():
    costs = CostModel()
    time_turn(costs, 9990, 10_000, 30.0)
    assert costs.prefill_s(0, 10_000) == 0
    time_turn(costs, 0, 10_000, 2.0)
    assert costs.prefill_s(0, 10_000) == pytest.approx(2.0)
    feed(costs, 1, random.Random(0))
    before_s = costs.prefill_s(0, 10_000)
    time_turn(costs, 0, 10_000, 200.0)
    assert costs.prefill_s(0, 10_000) == before_s


def test_what_has_not_been_timed_is_unknown_and_costs_nothing():
    costs = CostModel()
    assert not costs.knows_prefill and not costs.knows_decode
    assert (costs.prefill_s(0, 9), costs.rebuild_token_s(9), costs.hit_s(9, 9)) == (0, 0, 0)
    assert costs.relative_token_cost(9) == 1
    feed(costs, 1, random.Random(0), readings=3)
    assert costs.knows_prefill and not costs.knows_decode


def test_tokens_are_never_free_however_noisy_the_timings():
    costs, work = CostModel(), Work()
    for tokens, seconds in ((300, 0.9), (9700, 0.1)):
        work = Work(work.steps + 1, work.tokens + tokens, work.attended + tokens**2 // 2, work.seconds + seconds)
        costs.observe(RankState(0, 0, 0, {}, [], prefill=work))
    assert costs.prefill_s(0, 9700) == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_weights_that_are_not_negative_fit_better(seed):
    rng, fit = random.Random(seed), Fit(3)
    timings = [([rng.uniform(1, 10**power) for power in (3, 8, 1)], rng.random()) for _ in range(6)]
    for terms, seconds in timings:
        fit.add(terms, seconds, 1.0)

    def error(weights):
        return sum((sum(map(mul, weights, terms)) - seconds) ** 2 for terms, seconds in timings)

    assert min(fit.weights) >= 0
    for _ in range(50):
        moved = [
            max(0, old + rng.gauss(0, 0.01 / 10**power)) for old, power in zip(fit.weights, (3, 8, 1), strict=True)
        ]
        assert error(moved) >= error(fit.weights)


def prefill_s(tokens):
    return tokens * (2e-5 + 4e-10 * tokens)


def learned_from_replies(seed, *, is_streamed, scale=1.0, hit_share=0.8):
    """Replies take several times as long to decode as to prefill, and most have waited a little."""
    rng, costs, now = random.Random(seed), CostModel(), 0.0
    for _ in range(600):
        tokens, output_tokens = rng.randrange(10_000, 60_000), round(rng.lognormvariate(5, 1)) + 1
        cached_tokens = tokens - 100 if rng.random() < hit_share else 1
        turn = Turn(None, None, now, tokens, tokens, admitted_at=now)
        now += scale * (prefill_s(tokens) - prefill_s(cached_tokens) + rng.expovariate(20))
        turn.first_token_at = now if is_streamed else None
        now += scale * (output_tokens - 1) * rng.uniform(0.018, 0.022)
        costs.observe_turn(turn, Outcome("", "", tokens, output_tokens, cached_tokens), now)
    return costs.prefill_s(0, 35_000)


@pytest.mark.parametrize("hit_share", [0.8, 0])
@pytest.mark.parametrize("seed", range(5))
def test_unstreamed_replies_teach_the_same_costs_as_streamed_ones(seed, hit_share):
    for is_streamed in (True, False):
        learned_s = learned_from_replies(seed, is_streamed=is_streamed, hit_share=hit_share)
        assert learned_s == pytest.approx(prefill_s(35_000), rel=0.2)


@pytest.mark.parametrize("scale", [0.001, 5, 1000])
def test_the_fit_is_the_same_at_any_scale_of_time(scale):
    usual_s = learned_from_replies(0, is_streamed=False)
    assert learned_from_replies(0, is_streamed=False, scale=scale) == pytest.approx(scale * usual_s)
    usual, scaled = CostModel(), CostModel()
    feed(usual, 1, random.Random(0))
    feed(scaled, scale, random.Random(0), compile_s=30 * scale)
    assert scaled.prefill_s(0, 25_000) == pytest.approx(scale * usual.prefill_s(0, 25_000))


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_queue_in_the_engine_is_not_learned_as_prefill(is_streamed):
    """Every turn misses, and waits behind twenty others."""
    costs = CostModel()
    for number in range(20, 300):
        turn = Turn(None, None, 0.0, 10_000, 9000, admitted_at=2.0 * (number - 20))
        turn.first_token_at = 2.0 * number if is_streamed else None
        costs.observe_turn(turn, Outcome("", "", 10_000, 2, 0), 2.0 * number)
    assert costs.prefill_s(0, 10_000) == pytest.approx(2.0, rel=0.05)
