"""The seconds of the engine's work, fitted online to its own timings."""

from collections.abc import Sequence

from aginfer.protocol import RankState, Work
from aginfer.scheduler.model import Outcome, Turn

_DECAY = 0.999
_SWEEPS = 8
_SLOWER_WEIGHT = 0.03
_LEAST_TOKENS = 256
"""The time of fewer says nothing about prefill. An engine's first few take as long as its kernels do to compile."""


class _Fit:
    """Seconds as a sum of three terms, for tokens, attention and steps: least squares, with no negative weight."""

    def __init__(self) -> None:
        self.weights = [0.0, 0.0, 0.0]
        self._moments = [[0.0] * 4 for _ in range(3)]
        self._totals: dict[int, Work] = {}

    def follow(self, dp_rank: int, total: Work) -> None:
        """Learn from what a rank has done since its last report. Totals that have fallen are a new engine's."""
        last = self._totals.get(dp_rank, Work())
        last = last if last.steps <= total.steps else Work()
        self._totals[dp_rank] = total
        terms = total.tokens - last.tokens, total.attended - last.attended, total.steps - last.steps
        self.add(terms, total.seconds - last.seconds)

    def add_bound(self, terms: Sequence[float], seconds: float) -> None:
        """For a time that includes an unknown wait. The fit follows the quickest of them."""
        is_slower = seconds > sum(weight * term for weight, term in zip(self.weights, terms, strict=True)) > 0
        self.add(terms, seconds, _SLOWER_WEIGHT if is_slower else 1.0)

    def add(self, terms: Sequence[float], seconds: float, weight: float = 1.0) -> None:
        if seconds <= 0:
            return
        # The error of a timing grows with its length, and a step that compiles a kernel is very long.
        for row, term in zip(self._moments, terms, strict=True):
            share = weight * term / seconds
            row[:] = [_DECAY * old + share * other for old, other in zip(row, (*terms, seconds), strict=True)]
        weights = self.weights
        for _ in range(_SWEEPS):
            for index, row in enumerate(self._moments):
                if row[index]:
                    error = row[3] - row[0] * weights[0] - row[1] * weights[1] - row[2] * weights[2]
                    weights[index] = max(0.0, weights[index] + error / row[index])


class CostModel:
    """Everything costs nothing until the engine has done some of it."""

    def __init__(self) -> None:
        self._prefill, self._decode = _Fit(), _Fit()
        self._is_timed = False

    def observe(self, rank: RankState) -> None:
        self._is_timed |= rank.prefill.steps > 0
        if rank.prefill.tokens < _LEAST_TOKENS:
            return
        self._prefill.follow(rank.rank, rank.prefill)
        self._decode.follow(rank.rank, rank.decode)

    def observe_turn(self, turn: Turn, outcome: Outcome, now: float) -> None:
        """All there is to go by if the engine reports no timings. A hit's time is mostly queueing, so misses count."""
        cached_tokens, tokens = outcome.cached_tokens or turn.cached_tokens, turn.prompt_tokens
        first_token_s = (turn.first_token_at or now) - (turn.admitted_at or 0.0)
        if not self._is_timed and tokens - cached_tokens >= max(_LEAST_TOKENS, cached_tokens):
            self._prefill.add_bound((tokens - cached_tokens, (tokens**2 - cached_tokens**2) / 2, 1), first_token_s)

    def prefill_s(self, cached_tokens: int, tokens: int) -> float:
        """Without the fixed cost of a step, which a hit pays too."""
        token_s, pair_s, _ = self._prefill.weights
        return max(0, tokens - cached_tokens) * (token_s + pair_s * (tokens + cached_tokens) / 2)

    def rebuild_token_s(self, tokens: int) -> float:
        token_s, pair_s, _ = self._prefill.weights
        return token_s + pair_s * tokens / 2

    def relative_token_cost(self, tokens: int) -> float:
        """Of rebuilding a context whole, where the first token of a prompt costs 1."""
        token_s, pair_s, _ = self._prefill.weights
        return 1 + pair_s * tokens / 2 / token_s if token_s else 1.0

    def hit_s(self, tokens: int, output_tokens: int) -> float:
        """The GPU time that even a whole hit takes from others. They share the fixed cost of the decode steps."""
        token_s, pair_s, _ = self._decode.weights
        return self._prefill.weights[2] + output_tokens * (token_s + pair_s * tokens)
