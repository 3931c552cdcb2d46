"""The engine's state as the policy sees it: summed by context, and then for one data-parallel rank at one pass."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aginfer.protocol import EngineState, RankState, Tier, Unit
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.programs import Context, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.tracker import Tracker

_UNTIMED_REFILL_S = 6.0
"""It stands in until the engine has timed a prefill."""


def in_memory(unit: Unit) -> bool:
    return "hbm" in unit.tiers or "dram" in unit.tiers


def memory_tokens(rank: RankState) -> int:
    return rank.tiers["hbm"].capacity_tokens + rank.tiers["dram"].capacity_tokens


def unowned_tokens(rank: RankState) -> int:
    """The memory that is free, or holds KV of no context's."""
    return memory_tokens(rank) - rank.tiers["hbm"].live_tokens - rank.tiers["dram"].live_tokens


class EngineView:
    real_sizes: dict[Tier, int] | None = None
    """Those of one rank's tiers, if the state has others. An estimated cache is stretched for shared prefixes."""

    def __init__(self, state: EngineState, read_at: float) -> None:
        """`read_at` is when the state was asked for, so whatever happened before then is in it."""
        self.state = state
        self.read_at = read_at
        self.owned_tokens: dict[str, int] = defaultdict(int)
        self.dp_ranks: dict[str, int] = {}
        """Where each context has the most."""
        self.being_read: set[str] = set()
        self._cached_tokens: dict[str, int] = defaultdict(int)
        self._dram_tokens: dict[str, int] = defaultdict(int)
        """Those that are not in HBM too."""
        self.unwritten_tokens: dict[str, int] = defaultdict(int)
        self._shared: list[Unit] = []
        most_tokens: dict[str, int] = {}
        for index, rank in enumerate(state.ranks):
            here: dict[str, int] = defaultdict(int)
            for unit in rank.units:
                cached = unit.tokens if in_memory(unit) else 0
                if unit.locked and not cached:
                    self.being_read.update(unit.contexts)
                if cached and len(unit.contexts) > 1:
                    self._shared.append(unit)
                if cached and "hbm" not in unit.tiers:
                    for context_id in unit.contexts:
                        self._dram_tokens[context_id] += cached
                unwritten = 0 if "disk" in unit.tiers else cached
                for context_id in unit.contexts:
                    here[context_id] += unit.tokens
                    self._cached_tokens[context_id] += cached
                    self.unwritten_tokens[context_id] += unwritten
            for context_id, tokens in here.items():
                self.owned_tokens[context_id] += tokens
                if tokens > most_tokens.get(context_id, -1):
                    most_tokens[context_id], self.dp_ranks[context_id] = tokens, index

    @property
    def disk_fault(self) -> str | None:
        return next((rank.disk_fault for rank in self.state.ranks if rank.disk_fault), None)

    def cached_tokens(self, context: Context) -> int:
        """How much of it is in HBM or DRAM. A turn served since the reading is taken to be there whole."""
        return context.tokens if context.served_at >= self.read_at else self._cached_tokens.get(context.id, 0)

    def kept_tokens(self, context: Context) -> int:
        """How much of it is in any tier."""
        return context.tokens if context.served_at >= self.read_at else self.owned_tokens.get(context.id, 0)

    def tier_starts(self, context: Context) -> tuple[float, float]:
        """The tokens from which its KV is in DRAM, and on disk. A path leaves a tier from its end."""
        cached = self.cached_tokens(context)
        disk_from = cached if self.kept_tokens(context) > cached else math.inf
        in_dram = context.served_at < self.read_at and self._dram_tokens.get(context.id)
        return cached - in_dram if in_dram else disk_from, disk_from

    def footprints(self, contexts: Iterable[Context]) -> dict[Context, float]:
        """The memory that each holds, or soon will. A prefix that several of them share is divided among them."""
        by_id = {context.id: context for context in contexts}
        tokens: dict[Context, float] = {context: self._peak_tokens(context) for context in by_id.values()}
        for unit in self._shared:
            sharers = [by_id[context_id] for context_id in unit.contexts if context_id in by_id]
            for context in sharers:
                tokens[context] = max(0.0, tokens[context] - unit.tokens + unit.tokens / len(sharers))
        return tokens

    def _peak_tokens(self, context: Context) -> int:
        tokens = cached = self.cached_tokens(context)
        for turn in context.turns:
            if turn.admitted_at is not None:
                # What it was to find beyond its own KV is another's, and counted there.
                tokens = max(tokens, turn.prompt_tokens - max(0, turn.cached_tokens - cached))
        return tokens


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One data-parallel rank at one pass: who is in its working set, and how much memory that leaves."""

    view: EngineView
    rank: RankState
    now: float
    held: list[Turn]
    in_engine: list[Turn]
    return_rates: dict[Context, float]
    """Of the idle contexts, in hits for each second that their KV is kept."""
    working_set: dict[Context, float]
    """The contexts that are open or expected within the horizon, with the tokens of memory that each takes."""
    room_tokens: float
    """What is left for the working set."""
    least_tokens: float
    """What the shortest context counts as, where each takes a place in a pool of windows or recurrent states."""
    rebuild_token_s: float
    """For a token of the contexts that are here."""
    refill_s: float
    """The time to rebuild as much as HBM holds. It is the policy's unit of time, so no rule depends on the card."""
    horizon_s: float


def take_snapshot(
    view: EngineView,
    rank: RankState,
    contexts: Sequence[Context],
    tracker: Tracker,
    costs: CostModel,
    settings: PolicySettings,
    now: float,
) -> Snapshot:
    sizes = [context.turns[0].prompt_tokens if context.turns else context.tokens for context in contexts]
    rebuild_token_s = costs.rebuild_token_s(sum(size * size for size in sizes) // max(1, sum(sizes)))
    refill_s = rank.tiers["hbm"].capacity_tokens * rebuild_token_s or _UNTIMED_REFILL_S
    horizon_s = settings.horizon_refills * refill_s
    least_tokens = memory_tokens(rank) / rank.max_contexts if rank.max_contexts else 0.0

    rates = {context: tracker.return_rate_per_s(context, now) for context in contexts if not context.turns}
    footprints = view.footprints(context for context in contexts if context.turns or rates[context] * horizon_s >= 1)
    working_set = {context: tokens and max(tokens, least_tokens) for context, tokens in footprints.items()}
    return Snapshot(
        view=view,
        rank=rank,
        now=now,
        held=[turn for turn in tracker.held if turn.context in working_set],
        in_engine=[turn for turn in tracker.in_engine if turn.context in working_set],
        return_rates=rates,
        working_set=working_set,
        room_tokens=settings.memory_share * memory_tokens(rank) - sum(working_set.values()),
        least_tokens=least_tokens,
        rebuild_token_s=rebuild_token_s,
        refill_s=refill_s,
        horizon_s=horizon_s,
    )
