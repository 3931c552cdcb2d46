"""What the engine's work costs in seconds: the one form that costs take, and how they are fitted to timings."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import combinations
from operator import mul
from typing import Annotated

from msgspec import Meta, Struct

from aginfer.protocol import RankState, Work
from aginfer.scheduler.programs import Outcome, Turn

Seconds = Annotated[float, Meta(ge=0)]
SHORTEST_S = 1e-4
"""No step is quicker. It keeps a reading of zero from being divided by."""

_PREFILL_MEMORY_STEPS = 1000
_DECODE_MEMORY_STEPS = 20_000
_MEMORY_TURNS = 100
_SLOWER_WEIGHT = 0.03
_LEAST_TOKENS = 256
"""The time of fewer says nothing about prefill. An engine's first few take as long as its kernels do to compile."""


class Costs(Struct, frozen=True, kw_only=True):
    """The names are stored in results, and are the flags of `aginfer simulate`."""

    prefill_base_s: Seconds
    """Of a step."""
    prefill_token_s: Seconds
    prefill_square_s: Seconds
    """Times n² - c², to prefill from c tokens to n."""
    prefill_context_s: Seconds = 0.0
    """Of every prompt token, cached or not."""
    decode_base_s: Seconds
    """Of a step."""
    decode_context_s: Seconds
    """Of each token of context in the step's batch."""
    probed_tokens: int | None = None
    """The largest prompt that was measured, if these were. Beyond it they extrapolate."""

    def compute_s(self, cached_tokens: int, tokens: int) -> float:
        """What a miss adds to a hit."""
        token_s = self.prefill_token_s + self.prefill_square_s * (tokens + cached_tokens)
        return max(0, tokens - cached_tokens) * token_s

    def first_token_s(self, prompt_tokens: int, cached_tokens: int) -> float:
        """From a request to its first token, on an idle engine."""
        hit_s = self.prefill_base_s + self.prefill_context_s * prompt_tokens
        return hit_s + self.compute_s(cached_tokens, prompt_tokens)

    def decode_step_s(self, batch_tokens: float) -> float:
        return self.decode_base_s + self.decode_context_s * batch_tokens

    def turn_s(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> float:
        decode_s = max(0, output_tokens - 1) * self.decode_step_s(prompt_tokens + output_tokens / 2)
        return max(SHORTEST_S, self.first_token_s(prompt_tokens, cached_tokens) + decode_s)


def prefill_terms(cached_tokens: int, tokens: int) -> tuple[float, float, float]:
    """What `prefill_token_s`, `prefill_square_s` and `prefill_base_s` are paid for."""
    return tokens - cached_tokens, tokens**2 - cached_tokens**2, 1.0


class Fit:
    """Seconds as a weighted sum of terms: least squares, with no negative weight. Any unit of time gives the same fit.

    Where the timings cannot tell terms apart, the first of them takes the cost.
    """

    def __init__(self, width: int) -> None:
        self.weights = [0.0] * width
        self._moments = [[0.0] * (width + 1) for _ in range(width)]
        """The normal equations, with the seconds in the last column."""
        self._subsets = [used for size in range(width) for used in combinations(range(width), size + 1)]
        self._used = self._subsets[0]

    def seconds(self, terms: Sequence[float]) -> float:
        return _dot(self.weights, terms)

    def add(self, terms: Sequence[float], seconds: float, weight: float, decay: float = 1.0) -> None:
        """`weight` is one over the variance of the timing. Those of all earlier timings are multiplied by `decay`."""
        for row, term in zip(self._moments, terms, strict=True):
            row[:] = [decay * old + weight * term * other for old, other in zip(row, (*terms, seconds), strict=True)]
        # The terms that served last time nearly always serve again, and there are few enough to try every subset.
        for used in (self._used, *self._subsets):
            if (weights := self.solve(used)) and self._is_best(weights):
                self.weights, self._used = weights, used
                return

    def solve(self, used: Sequence[int]) -> list[float] | None:
        """The best weights for some terms alone, or None if one is negative or the terms are not independent."""
        system = [[self._moments[row][column] for column in (*used, -1)] for row in used]
        for index, term in enumerate(used):
            if (pivot := system[index][index]) <= 1e-10 * self._moments[term][term]:
                return None
            unit = [value / pivot for value in system[index]]
            system = [[value - row[index] * part for value, part in zip(row, unit, strict=True)] for row in system]
            system[index] = unit
        weights = [0.0] * len(self.weights)
        for term, row in zip(used, system, strict=True):
            weights[term] = row[-1]
        return weights if min(weights) >= 0 else None

    def _is_best(self, weights: Sequence[float]) -> bool:
        """Whether no term that was left out would lessen the error."""
        return all(_dot(weights, row) >= row[-1] * (1 - 1e-9) for row in self._moments)


class _Steps:
    """A fit to the totals that an engine keeps of one kind of step."""

    def __init__(self, memory_steps: int) -> None:
        self.fit = Fit(3)
        self._memory_steps = memory_steps
        self._totals: dict[int, Work] = {}

    def follow(self, dp_rank: int, total: Work) -> bool:
        """Learn from what a rank has done since its last report, if anything. Totals that fell are a new engine's."""
        last = self._totals.get(dp_rank, Work())
        last = last if last.steps <= total.steps else Work()
        self._totals[dp_rank] = total
        steps, seconds = total.steps - last.steps, total.seconds - last.seconds
        if seconds <= 0:
            return False
        terms = total.tokens - last.tokens, 2 * (total.attended - last.attended), steps
        # The error of a timing grows with its length, and a step that compiles a kernel is very long.
        self.fit.add(terms, seconds, 1 / seconds, math.exp(-steps / self._memory_steps))
        return True


class _Replies:
    """A fit to the times of turns that missed, for an engine that does not time its steps.

    Each time includes an unknown wait, so the fit follows the quickest. Where every turn has waited, that is still too
    slow, but then the clock bounds it: the engine cannot have spent more time on prefill than has passed.
    """

    def __init__(self) -> None:
        self._fit = Fit(4)
        """The last term is for tokens that were decoded within the time, while no hit has shown what those take."""
        self._paces_s: deque[float] = deque(maxlen=32)
        self._done = [0.0, 0.0, 0.0]
        self._elapsed_s = self._latest_at = 0.0

    def add_hit(self, seconds: float, output_tokens: int) -> None:
        self._paces_s.append(seconds / output_tokens)

    @property
    def pace_s(self) -> float | None:
        """Of a reply, for each token. Hits wait too, so one of the quickest gives it."""
        return sorted(self._paces_s)[len(self._paces_s) // 8] if self._paces_s else None

    def add_miss(self, terms: Sequence[float], seconds: float, decoded_tokens: int) -> None:
        prefill_s = seconds
        if pace_s := self.pace_s:
            prefill_s, decoded_tokens = seconds - decoded_tokens * pace_s, 0
        if prefill_s > 0:
            terms = *terms, decoded_tokens
            weight = _SLOWER_WEIGHT if prefill_s > self._fit.seconds(terms) > 0 else 1.0
            # The more of a time was decoding, the less it says of prefill.
            self._fit.add(terms, prefill_s, weight * prefill_s / seconds**2, 1 - 1 / _PREFILL_MEMORY_STEPS)

    def add_elapsed(self, terms: Sequence[float], started_at: float, now: float) -> None:
        decay, since = 1 - 1 / _MEMORY_TURNS, self._latest_at if self._elapsed_s else started_at
        self._done = [decay * done + term for done, term in zip(self._done, terms, strict=True)]
        self._elapsed_s, self._latest_at = decay * self._elapsed_s + now - since, now

    def weights(self, dp_ranks: int) -> Sequence[float]:
        """A fit that overruns the clock is one of waits, whose shape says nothing. Then all tokens cost the same."""
        weights, most_s = _prefill_weights(self._fit), dp_ranks * self._elapsed_s
        return (most_s / self._done[0], 0.0, 0.0) if _dot(weights, self._done) > most_s else weights


class CostModel:
    """The costs of a running engine, as it shows them. Whatever is not known yet costs nothing."""

    def __init__(self) -> None:
        self._prefills, self._decodes = _Steps(_PREFILL_MEMORY_STEPS), _Steps(_DECODE_MEMORY_STEPS)
        self._replies = _Replies()
        self._is_timed = False
        self.reports_hits = False
        """An engine that never reports a hit may have been told not to."""
        self._dp_ranks = 1
        self._token_s = self._square_s = self._base_s = 0.0

    @property
    def knows_prefill(self) -> bool:
        return bool(self._token_s or self._square_s)

    @property
    def knows_decode(self) -> bool:
        return any(self._decodes.fit.weights)

    @property
    def reply_pace_s(self) -> float | None:
        """All that an engine that does not time its steps shows of decoding."""
        return self._replies.pace_s

    def costs(self, context_tokens: float) -> Costs:
        """`Costs` has no term for each request in a decode step, so that is spread over a context of this size."""
        request_s, square_s, step_s = self._decodes.fit.weights
        return Costs(
            prefill_base_s=self._base_s,
            prefill_token_s=self._token_s,
            prefill_square_s=self._square_s,
            decode_base_s=step_s,
            decode_context_s=2 * square_s + request_s / context_tokens,
        )

    def observe(self, rank: RankState) -> None:
        self._is_timed |= rank.prefill.steps > 0
        self._dp_ranks = max(self._dp_ranks, rank.rank + 1)
        if rank.prefill.tokens < _LEAST_TOKENS:
            return
        self._decodes.follow(rank.rank, rank.decode)
        if self._prefills.follow(rank.rank, rank.prefill):
            self._token_s, self._square_s, self._base_s = _prefill_weights(self._prefills.fit)

    def observe_turn(self, turn: Turn, outcome: Outcome, now: float) -> None:
        self.reports_hits |= bool(outcome.cached_tokens)
        if self._is_timed or turn.admitted_at is None:
            return
        tokens, cached_tokens = outcome.prompt_tokens or turn.prompt_tokens, self.found_tokens(turn, outcome)
        terms, seconds = prefill_terms(cached_tokens, tokens), now - turn.admitted_at
        if tokens - cached_tokens < max(_LEAST_TOKENS, cached_tokens):
            if outcome.output_tokens:
                self._replies.add_hit(seconds, outcome.output_tokens)
            return
        if turn.first_token_at is not None:
            self._replies.add_miss(terms, turn.first_token_at - turn.admitted_at, 0)
        elif outcome.output_tokens:
            self._replies.add_miss(terms, seconds, outcome.output_tokens - 1)
        self._replies.add_elapsed(terms, turn.admitted_at, now)
        self._token_s, self._square_s, self._base_s = self._replies.weights(self._dp_ranks)

    def found_tokens(self, turn: Turn, outcome: Outcome | None) -> int:
        """By its reply, or else as the gate expected."""
        reported = outcome.cached_tokens if outcome else None
        return reported if reported is not None and (reported or self.reports_hits) else turn.cached_tokens

    def prefill_s(self, cached_tokens: int, tokens: int) -> float:
        """Without the fixed cost of a step, which a hit pays too."""
        return max(0, tokens - cached_tokens) * (self._token_s + self._square_s * (tokens + cached_tokens))

    def rebuild_token_s(self, tokens: int) -> float:
        return self._token_s + self._square_s * tokens

    def relative_token_cost(self, tokens: int) -> float:
        """Of rebuilding a context whole, where the first token of a prompt costs 1."""
        return 1 + self._square_s * tokens / self._token_s if self._token_s else 1.0

    def hit_s(self, tokens: int, output_tokens: int) -> float:
        """The GPU time that even a whole hit takes from others. They share the fixed cost of the decode steps."""
        request_s, square_s, _ = self._decodes.fit.weights
        return self._base_s + output_tokens * (request_s + 2 * square_s * tokens)

    def gpu_s(self, turn: Turn, outcome: Outcome | None, now: float) -> float | None:
        """A finished turn's own work, and its share of its decode steps. So all turns sum to the engine's busy time."""
        if turn.admitted_at is None or (spent_s := now - turn.admitted_at) <= 0:
            return 0.0
        steps = max(0, turn.output_tokens(outcome) - 1)
        step_s = self._decodes.fit.weights[2] if self.knows_decode else self.reply_pace_s
        if not self.knows_prefill or (steps and step_s is None):
            return None
        tokens = (outcome and outcome.prompt_tokens) or turn.prompt_tokens
        prefill_s = self.prefill_s(self.found_tokens(turn, outcome), tokens)
        prefill_s = min(prefill_s, (turn.first_token_at or now) - turn.admitted_at)
        share = min(1.0, self._dp_ranks * turn.shared_s / spent_s)
        return min(spent_s, prefill_s + self.hit_s(tokens, steps) + steps * (step_s or 0.0) * share)


def _dot(weights: Sequence[float], terms: Sequence[float]) -> float:
    return math.fsum(map(mul, weights, terms))


def _prefill_weights(fit: Fit) -> Sequence[float]:
    """Noise can put all the time down to steps. Tokens are never free, so then they take it all."""
    return (fit.weights if any(fit.weights[:2]) else fit.solve([0]) or fit.weights)[:3]
