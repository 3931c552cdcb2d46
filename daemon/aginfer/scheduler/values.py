"""What each context's KV is worth, and the hints and marks that tell the engine. It evicts the least valuable."""

from collections.abc import Iterable, Mapping

from aginfer.protocol import Hint, Mark
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.gate import Gate
from aginfer.scheduler.migrations import IN_ENGINE_VALUE, NEXT_VALUE
from aginfer.scheduler.programs import Context
from aginfer.scheduler.shares import Shares

HINT_TTL_S = 60.0
_RENEW_S = 10.0
_TOLERANCE = 0.1
"""A value that has changed by less is not sent again until its hint is due for renewal."""
_LINE_HORIZONS = 3
"""What a cold turn has left in memory is valued as if it were needed in this many horizons."""


def value_contexts(gate: Gate, costs: CostModel, shares: Shares) -> dict[Context, float]:
    """The GPU time that a token of each saves for each second that it stays, in first tokens of a prompt."""
    snapshot, cost = gate.snapshot, costs.relative_token_cost

    def value(context: Context, rate: float) -> float:
        # An account draws GPU time through its places in memory, but not through those of programs that have ended.
        boost = shares.boost(context.terms) if context in snapshot.working_set else shares.least_boost
        # Returns within a refill count much alike, so among those the cheapest to rebuild goes.
        return boost**2 * rate / (1 + rate * snapshot.refill_s) * cost(snapshot.view.cached_tokens(context))

    values = {context: value(context, rate) for context, rate in snapshot.return_rates.items()}
    for turn in gate.line:
        if turn.context.id in snapshot.view.owned_tokens:
            values[turn.context] = value(turn.context, 1 / (_LINE_HORIZONS * snapshot.horizon_s))
    for turn in (*gate.warm, *gate.reading):
        values[turn.context] = NEXT_VALUE * (2 - 1 / cost(turn.prompt_tokens))
    for turn in gate.batch:
        values[turn.context] = IN_ENGINE_VALUE * cost(turn.prompt_tokens)
    return values


class Announcer:
    """Says only what the engine has not yet heard."""

    def __init__(self) -> None:
        self._stamp = 0
        self._hinted: dict[str, tuple[float, float]] = {}
        self._paused_at: dict[str, float] = {}

    def start_over(self, max_stamp: int, paused: Iterable[str]) -> None:
        """Take the engine's word for what it has heard, from this daemon or an earlier one."""
        self._stamp = max(self._stamp, max_stamp)
        self._hinted.clear()
        self._paused_at = dict.fromkeys(paused, float("-inf"))

    def keep_above(self, max_stamp: int) -> None:
        if max_stamp > self._stamp:
            self.start_over(max_stamp, self._paused_at)

    def forget(self, context_ids: Iterable[str]) -> None:
        for context_id in context_ids:
            self._hinted.pop(context_id, None)

    def hints(self, values: Mapping[str, float], now: float) -> list[Hint]:
        self._stamp += 1
        hints, hinted = [], {}
        for context_id, value in values.items():
            said = self._hinted.get(context_id)
            if said is None or now - said[1] > _RENEW_S or abs(value - said[0]) > _TOLERANCE * said[0]:
                hints.append(Hint(context_id, value, self._stamp, HINT_TTL_S))
                said = value, now
            hinted[context_id] = said
        self._hinted = hinted
        return hints

    def marks(self, paused: Iterable[str], ended: Iterable[str], now: float) -> list[Mark]:
        marks, paused_at = [], {}
        for context_id in paused:
            said_at = self._paused_at.pop(context_id, float("-inf"))
            if now - said_at > _RENEW_S:
                marks.append(Mark(context_id, "paused"))
                said_at = now
            paused_at[context_id] = said_at
        marks += [Mark(context_id, "active") for context_id in self._paused_at]
        self._paused_at = paused_at
        return marks + [Mark(context_id, "ended") for context_id in ended]
