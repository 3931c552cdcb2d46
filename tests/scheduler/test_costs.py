import random

import pytest

from aginfer.protocol import RankState, Work
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.model import Outcome, Turn


def time_turn(costs, cached_tokens, tokens, first_token_s):
    turn = Turn(None, None, 0.0, tokens, 0, admitted_at=0.0, first_token_at=first_token_s)
    costs.observe_turn(turn, Outcome(cached_tokens=cached_tokens), first_token_s)


def feed(costs, scale, rng, readings=300):
    work = Work()
    for reading in range(readings):
        start, tokens = rng.randrange(60_000), rng.choice([200, 900, 8192])
        seconds = scale * (0.02 + tokens * (2e-5 + 3e-9 * (start + tokens / 2))) * rng.uniform(0.9, 1.1)
        work = Work(work.steps, work.tokens, work.attended, work.seconds)
        # The first step compiles its kernels.
        work.add([(start, start + tokens)], seconds + (0 if reading else 30))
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
