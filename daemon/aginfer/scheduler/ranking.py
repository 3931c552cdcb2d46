"""What each context's KV is worth, and so who is in the working set. Hints and migrations follow the same values."""

import math
from collections.abc import Iterable

from aginfer.protocol import RankState
from aginfer.scheduler.capacity import Capacity
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.disk import write_pays
from aginfer.scheduler.gate import Gate
from aginfer.scheduler.model import Context, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shares import Shares
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.view import EngineView, memory_tokens

IN_ENGINE_VALUE = 2e6
"""The least that a context with a turn in the engine is worth."""
NEXT_VALUE = 1e6
"""The least for one whose held turn enters as soon as the engine can take it."""
_SOONEST_SHARE = 0.3
"""Of the target wait. Returns sooner than this count much alike, so among them the cheapest to rebuild goes."""
_HORIZON_DELAYS = 6
_LEAST_HORIZON = 0.1
"""Of the target wait."""


class Ranking:
    """One pass over one data-parallel rank: `count` before the gate decides, and `rank_open` after."""

    def __init__(
        self, view: EngineView, rank: RankState, costs: CostModel, shares: Shares, settings: PolicySettings, now: float
    ) -> None:
        self._view = view
        self._rank = rank
        self._costs = costs
        self._shares = shares
        self._settings = settings
        self._now = now
        self.values: dict[Context, float] = {}
        """The GPU time that a token of each saves for each second that it stays, in first tokens of a prompt."""
        self.working_set: dict[Context, float] = {}
        """Those that are open, or expected within the horizon, with the memory that each takes."""
        self.spillable: set[Context] = set()

    def count(
        self, contexts: Iterable[Context], in_engine: list[Turn], tracker: Tracker, *, has_disk: bool
    ) -> Capacity:
        view, settings, rates = self._view, self._settings, {}
        for context in contexts:
            is_member = bool(context.turns)
            if not is_member:
                rate = tracker.return_rate_per_s(context, self._now)
                horizon_s = self._horizon_s(context, len(in_engine))
                # Favour must not keep the contexts of programs that have most likely ended.
                rate *= self._favour(context) if rate * horizon_s >= 1 else self._shares.least_favour**2
                rates[context], is_member = rate, rate * horizon_s >= 1
                self.values[context] = self._value(rate, view.cached_tokens(context))
            if is_member:
                self.working_set[context] = view.footprint_tokens(context)

        room_tokens = settings.fill * memory_tokens(self._rank) - sum(self.working_set.values())
        capacity = Capacity(self._rank, room_tokens, len(self.working_set))
        if self._rank.max_contexts is not None:
            capacity.room_contexts = settings.fill * self._rank.max_contexts - sum(map(bool, self.working_set.values()))
        if has_disk and capacity.room_contexts >= 1 and self._disk_takes():
            allowance = self._rank.disk_allowance_tokens
            capacity.disk_keeps = allowance is None or allowance > (1 - settings.fill) * memory_tokens(self._rank)
            self.spillable = {context for context, rate in rates.items() if self._is_worth_spilling(context, rate)}
        prefilled_at = 0.0
        for turn in in_engine:
            capacity.enter(turn, self.working_set[turn.context] / len(turn.context.turns))
            if 2 * turn.cached_tokens < turn.prompt_tokens:
                started_at = max(prefilled_at, turn.admitted_at or 0.0)
                prefilled_at = started_at + self._costs.prefill_s(turn.cached_tokens, turn.prompt_tokens)
        capacity.backlog_s = max(0.0, prefilled_at - self._now)
        return capacity

    def rank_open(self, gate: Gate) -> None:
        """A context with several turns open takes the value of the furthest along."""
        values, cost, settings = self.values, self._costs.relative_token_cost, self._settings
        for turn, need in gate.cold.items():
            if turn.context.owner in self._view.owned_tokens:
                wait_s = max(gate.expected_at[turn], need.deadline, self._now + settings.lookahead_s) - self._now
                values[turn.context] = self._value(self._favour(turn.context) / wait_s, need.cached_tokens)
                if gate.capacity.disk_keeps and wait_s > settings.lookahead_s:
                    self.spillable.add(turn.context)
        for turn in (*gate.warm, *gate.reading):
            values[turn.context] = NEXT_VALUE * (2 - 1 / cost(turn.prompt_tokens))
            self.spillable.discard(turn.context)
        for turn in gate.capacity.turns:
            values[turn.context] = IN_ENGINE_VALUE * cost(turn.prompt_tokens)
            self.spillable.discard(turn.context)

    def make_room(self, tokens: float, spared: set[Context]) -> None:
        """Let the least valuable of the working set go to disk, however soon they are expected."""
        for context in sorted(self.working_set.keys() & self.values.keys(), key=lambda c: (self.values[c], c.owner)):
            if tokens <= 0 or self.values[context] >= IN_ENGINE_VALUE:
                return
            if context not in spared:
                self.spillable.add(context)
                tokens -= self.working_set[context]

    def affordable(self) -> set[Context]:
        """Of the spillable, those that the allowance covers: first whoever saves most GPU time for a token written."""
        if (allowance := self._rank.disk_allowance_tokens) is None:
            return self.spillable
        view, chosen = self._view, set()
        unwritten = {context: view.unwritten_tokens.get(context.owner, 0) for context in self.spillable}

        def saving(context: Context) -> tuple[float, str]:
            return self._costs.prefill_s(0, view.cached_tokens(context)) / (1 + unwritten[context]), context.owner

        # One that is not expected back saves nothing.
        for context in sorted(self.spillable & self.working_set.keys(), key=saving, reverse=True):
            if (allowance := allowance - unwritten[context]) < 0:
                break
            chosen.add(context)
        return chosen

    def _horizon_s(self, context: Context, stalled_turns: int) -> float:
        """How long its memory may stand unused, which depends on the delay that its rebuild would cause."""
        target_s, delay_s = self._settings.target_wait_s, (1 + stalled_turns) * self._costs.prefill_s(0, context.tokens)
        worthwhile_s = max(_LEAST_HORIZON * target_s, _HORIZON_DELAYS * delay_s) if delay_s else math.inf
        return min(worthwhile_s, self._settings.horizon * target_s)

    def _disk_takes(self) -> bool:
        view, rank, members = self._view, self._rank, self.working_set
        stored_tokens = sum(view.kept_tokens(context) - view.cached_tokens(context) for context in members)
        largest = max((c.turns[0].prompt_tokens if c.turns else c.tokens for c in members), default=0)
        has_room = rank.tiers["disk"].capacity_tokens - stored_tokens > (1 - self._settings.fill) * memory_tokens(rank)
        return has_room and write_pays(largest, rank, self._costs)

    def _is_worth_spilling(self, context: Context, rate: float) -> bool:
        tokens = self._view.cached_tokens(context)
        trip_s = self._costs.prefill_s(0, tokens) + tokens * self._rank.disk_read_token_s
        return rate * self._settings.spill_trips * trip_s < 1 and write_pays(tokens, self._rank, self._costs)

    def _value(self, rate: float, tokens: int) -> float:
        soonest_s = _SOONEST_SHARE * self._settings.target_wait_s
        return rate / (1 + rate * soonest_s) * self._costs.relative_token_cost(tokens)

    def _favour(self, context: Context) -> float:
        """An account draws GPU time through its places in memory. The square pulls it firmly to its share."""
        return self._shares.favour(context.terms) ** 2
