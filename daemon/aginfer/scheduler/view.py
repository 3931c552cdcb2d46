"""The engine's state, summed by context."""

import zlib
from collections import defaultdict

from aginfer.protocol import EngineState, RankState, Unit
from aginfer.scheduler.model import Context


def in_memory(unit: Unit) -> bool:
    return "hbm" in unit.tiers or "dram" in unit.tiers


def memory_tokens(rank: RankState) -> int:
    return rank.tiers["hbm"].capacity_tokens + rank.tiers["dram"].capacity_tokens


class EngineView:
    def __init__(self, state: EngineState, read_at: float) -> None:
        """`read_at` is when the state was asked for, so whatever happened before then is in it."""
        self.state = state
        self.read_at = read_at
        self.owned_tokens: dict[str, int] = defaultdict(int)
        self.dp_ranks: dict[str, int] = {}
        self.being_read: set[str] = set()
        self._cached_tokens: dict[str, int] = defaultdict(int)
        self.unwritten_tokens: dict[str, int] = defaultdict(int)
        self._shared_savings: dict[str, float] = defaultdict(float)
        for index, rank in enumerate(state.ranks):
            for unit in rank.units:
                cached = unit.tokens if in_memory(unit) else 0
                if unit.locked and not cached:
                    self.being_read.update(unit.programs)
                savings = cached - cached / len(unit.programs)
                unwritten = 0 if "disk" in unit.tiers else cached
                for owner in unit.programs:
                    self.owned_tokens[owner] += unit.tokens
                    self._cached_tokens[owner] += cached
                    self.unwritten_tokens[owner] += unwritten
                    self._shared_savings[owner] += savings
                    self.dp_ranks[owner] = index

    @property
    def disk_fault(self) -> str | None:
        return next((rank.disk_fault for rank in self.state.ranks if rank.disk_fault), None)

    def home(self, context: Context) -> int:
        """The index of the data-parallel rank that has its KV, or last had. Those not yet placed are spread evenly."""
        if (ranks := len(self.state.ranks)) == 1:
            return 0
        if context.dp_rank is not None:
            return context.dp_rank % ranks
        placed = context.program.main.dp_rank
        return (zlib.crc32(context.program.id.encode()) if placed is None else placed) % ranks

    def cached_tokens(self, context: Context) -> int:
        """How much of it is in HBM or DRAM. A turn served since the reading is taken to be there whole."""
        return context.tokens if context.served_at >= self.read_at else self._cached_tokens.get(context.owner, 0)

    def kept_tokens(self, context: Context) -> int:
        """How much of it is in any tier."""
        return context.tokens if context.served_at >= self.read_at else self.owned_tokens.get(context.owner, 0)

    def footprint_tokens(self, context: Context) -> float:
        """The memory that it holds, or soon will. A shared prefix is divided among its owners."""
        tokens = cached = self.cached_tokens(context)
        for turn in context.turns:
            if turn.admitted_at is not None:
                # What it was to find beyond its own KV is another's, and counted there.
                tokens = max(
                    tokens, turn.prompt_tokens - max(0, turn.cached_tokens - max(cached, turn.repeated_tokens))
                )
        return max(0.0, tokens - self._shared_savings.get(context.owner, 0.0))
