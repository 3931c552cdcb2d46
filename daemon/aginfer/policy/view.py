"""The engine's state, summed by program."""

from collections import Counter, defaultdict

from aginfer.programs.model import Program, Turn
from aginfer.protocol import EngineState, RankState, Unit

_QUEUE_REPORT_LAG_S = 0.5
"""How long an admitted request may take to reach the scheduler, and so to show in a reading."""


def in_memory(unit: Unit) -> bool:
    return "hbm" in unit.tiers or "dram" in unit.tiers


def memory_tokens(rank: RankState) -> int:
    return rank.tiers["hbm"].capacity_tokens + rank.tiers["dram"].capacity_tokens


def locked_share(rank: RankState) -> float:
    return rank.tiers["hbm"].locked_tokens / rank.tiers["hbm"].capacity_tokens


class EngineView:
    def __init__(self, state: EngineState, read_at: float) -> None:
        """`read_at` is when the state was asked for, so whatever happened before then is in it."""
        self.state = state
        self.read_at = read_at
        self.owned_tokens: dict[str, int] = defaultdict(int)
        self._cached_tokens: dict[str, int] = defaultdict(int)
        self._shared_savings: dict[str, float] = defaultdict(float)
        self._being_read: set[str] = set()
        self._homes: dict[str, RankState] = {}
        for rank in state.ranks:
            for unit in rank.units:
                cached = unit.tokens if in_memory(unit) else 0
                if unit.locked and not cached:
                    self._being_read.update(unit.programs)
                savings = cached - cached / len(unit.programs)
                for program in unit.programs:
                    self.owned_tokens[program] += unit.tokens
                    self._cached_tokens[program] += cached
                    self._shared_savings[program] += savings
                    self._homes[program] = rank
        residents = Counter(rank.rank for rank in self._homes.values())
        self._emptiest = min(state.ranks, key=lambda rank: residents[rank.rank])

    def home(self, program: Program) -> RankState:
        """The data-parallel rank that has its KV. With none it is a guess, by the rule that places new programs."""
        return self._homes.get(program.id, self._emptiest)

    def cached_tokens(self, program: Program) -> int:
        """How much of the program is in HBM or DRAM. A turn served since the reading is taken to be there whole."""
        return program.tokens if program.served_at >= self.read_at else self._cached_tokens.get(program.id, 0)

    def kept_tokens(self, program: Program) -> int:
        """How much of it is in any tier."""
        return program.tokens if program.served_at >= self.read_at else self.owned_tokens.get(program.id, 0)

    def has_seen(self, turn: Turn) -> bool:
        return turn.admitted_at is not None and self.read_at >= turn.admitted_at + _QUEUE_REPORT_LAG_S

    def is_being_read(self, program: Program) -> bool:
        return program.id in self._being_read

    def footprint_tokens(self, program: Program) -> float:
        """The memory that it holds, or soon will. A shared prefix is divided among its owners."""
        tokens = self.cached_tokens(program)
        for turn in program.turns:
            if turn.admitted_at is not None:
                tokens = max(tokens, turn.prompt_tokens)
        return max(0.0, tokens - self._shared_savings.get(program.id, 0.0))
