"""The engine's state, summed by context."""

from collections import defaultdict
from collections.abc import Iterable

from aginfer.protocol import EngineState, RankState, Unit
from aginfer.scheduler.model import Context


def in_memory(unit: Unit) -> bool:
    return "hbm" in unit.tiers or "dram" in unit.tiers


def memory_tokens(rank: RankState) -> int:
    return rank.tiers["hbm"].capacity_tokens + rank.tiers["dram"].capacity_tokens


def unowned_tokens(rank: RankState) -> int:
    """The memory that is free, or holds KV of no program's."""
    return memory_tokens(rank) - rank.tiers["hbm"].live_tokens - rank.tiers["dram"].live_tokens


class EngineView:
    def __init__(self, state: EngineState, read_at: float) -> None:
        """`read_at` is when the state was asked for, so whatever happened before then is in it."""
        self.state = state
        self.read_at = read_at
        self.owned_tokens: dict[str, int] = defaultdict(int)
        self.dp_ranks: dict[str, int] = {}
        """Where each owner has the most."""
        self.being_read: set[str] = set()
        self._cached_tokens: dict[str, int] = defaultdict(int)
        self.unwritten_tokens: dict[str, int] = defaultdict(int)
        self._shared: list[Unit] = []
        most_tokens: dict[str, int] = {}
        for index, rank in enumerate(state.ranks):
            here: dict[str, int] = defaultdict(int)
            for unit in rank.units:
                cached = unit.tokens if in_memory(unit) else 0
                if unit.locked and not cached:
                    self.being_read.update(unit.programs)
                if cached and len(unit.programs) > 1:
                    self._shared.append(unit)
                unwritten = 0 if "disk" in unit.tiers else cached
                for owner in unit.programs:
                    here[owner] += unit.tokens
                    self._cached_tokens[owner] += cached
                    self.unwritten_tokens[owner] += unwritten
            for owner, tokens in here.items():
                self.owned_tokens[owner] += tokens
                if tokens > most_tokens.get(owner, -1):
                    most_tokens[owner], self.dp_ranks[owner] = tokens, index

    @property
    def disk_fault(self) -> str | None:
        return next((rank.disk_fault for rank in self.state.ranks if rank.disk_fault), None)

    def cached_tokens(self, context: Context) -> int:
        """How much of it is in HBM or DRAM. A turn served since the reading is taken to be there whole."""
        return context.tokens if context.served_at >= self.read_at else self._cached_tokens.get(context.owner, 0)

    def kept_tokens(self, context: Context) -> int:
        """How much of it is in any tier."""
        return context.tokens if context.served_at >= self.read_at else self.owned_tokens.get(context.owner, 0)

    def footprints(self, contexts: Iterable[Context]) -> dict[Context, float]:
        """The memory that each holds, or soon will. A prefix that several of them share is divided among them."""
        by_owner = {context.owner: context for context in contexts}
        tokens: dict[Context, float] = {context: self._peak_tokens(context) for context in by_owner.values()}
        for unit in self._shared:
            sharers = [by_owner[owner] for owner in unit.programs if owner in by_owner]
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
