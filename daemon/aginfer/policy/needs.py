"""What a turn that has not entered would ask of the engine. All of it takes constant time."""

from dataclasses import dataclass

from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView, memory_tokens
from aginfer.programs.model import Turn
from aginfer.programs.prefill import relative_work
from aginfer.protocol import RankState

SHORTEST_READ_TOKENS = 256
"""SGLang declines to read less."""


@dataclass(frozen=True, slots=True)
class Needs:
    missing_tokens: int
    """Those of its prompt that are not in HBM or DRAM."""
    stored_tokens: int
    """Those of the missing that are on disk."""
    is_warm: bool
    deadline: float

    @property
    def computed_tokens(self) -> int:
        return self.missing_tokens - self.stored_tokens


def small_turn_tokens(rank: RankState, settings: PolicySettings) -> int:
    return min(settings.small_turn_tokens, memory_tokens(rank) // 100)


def needs_of(turn: Turn, view: EngineView, settings: PolicySettings) -> Needs:
    program, tokens = turn.program, turn.prompt_tokens
    cached = min(turn.repeated_tokens, view.cached_tokens(program))
    stored = min(turn.repeated_tokens, view.kept_tokens(program)) - cached
    small_tokens = small_turn_tokens(view.home(program), settings)
    is_warm = cached >= max(settings.warm_share * turn.repeated_tokens, tokens / 2)
    is_warm = is_warm or relative_work(cached, tokens) <= relative_work(0, small_tokens)
    stored = stored if stored >= SHORTEST_READ_TOKENS else 0
    return Needs(tokens - cached, stored, is_warm, turn.arrived_at + settings.max_wait_s)
