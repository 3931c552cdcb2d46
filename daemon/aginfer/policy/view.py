"""The engine's state, summed by program."""

from collections import defaultdict

from aginfer.programs.model import Program
from aginfer.protocol import EngineState, Unit


def in_memory(unit: Unit) -> bool:
    return "hbm" in unit.tiers or "dram" in unit.tiers


class EngineView:
    def __init__(self, state: EngineState, read_at: float) -> None:
        """`read_at` is when the state was asked for, so whatever happened before then is in it."""
        self.state = state
        self.read_at = read_at
        self.owned_tokens: dict[str, int] = defaultdict(int)
        self._cached_tokens: dict[str, int] = defaultdict(int)
        self._shared_savings: dict[str, float] = defaultdict(float)
        for rank in state.ranks:
            for unit in rank.units:
                cached = unit.tokens if in_memory(unit) else 0
                savings = cached - cached / len(unit.programs)
                for program in unit.programs:
                    self.owned_tokens[program] += unit.tokens
                    self._cached_tokens[program] += cached
                    self._shared_savings[program] += savings
        hbm = [rank.tiers["hbm"] for rank in state.ranks]
        self.capacity_tokens = sum(rank.tiers[tier].capacity_tokens for rank in state.ranks for tier in ("hbm", "dram"))
        self.locked_share = sum(tier.locked_tokens for tier in hbm) / sum(tier.capacity_tokens for tier in hbm)
        self.queued = sum(rank.queued for rank in state.ranks)

    def cached_tokens(self, program: Program) -> int:
        """How much of the program is in HBM or DRAM. A turn served since the reading is taken to be there whole."""
        return program.tokens if program.served_at >= self.read_at else self._cached_tokens.get(program.id, 0)

    def footprint_tokens(self, program: Program) -> float:
        """The memory that it holds, or soon will. A shared prefix is divided among its owners."""
        tokens = self.cached_tokens(program)
        for turn in program.turns:
            if turn.admitted_at is not None:
                tokens = max(tokens, turn.prompt_tokens)
        return max(0.0, tokens - self._shared_savings.get(program.id, 0.0))
