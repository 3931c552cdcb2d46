from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from aginfer.programs.classes import PLAIN_TERMS, Terms


class Prompt(Protocol):
    """All that the tracker needs of a prompt. Its counts are guesses, to be scaled, unless it is `exact`."""

    @property
    def tokens(self) -> int: ...

    @property
    def exact(self) -> bool: ...

    def repeats(self, earlier: Any) -> int:
        """How many tokens at its start are those of an earlier prompt of the same kind."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a served turn ended, as far as its reply says."""

    stop: str = ""
    tool: str = ""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(eq=False, slots=True)
class Turn:
    program: Program
    prompt: Prompt
    arrived_at: float
    prompt_tokens: int
    repeated_tokens: int
    terms: Terms = PLAIN_TERMS
    admitted_at: float | None = None
    first_token_at: float | None = None
    missing_tokens: int = 0
    """What the engine was expected to compute, when the turn was admitted."""
    at_head_s: float = 0.0
    """The time before its first token in which no other turn gave one."""
    was_queued: bool = False
    """Another turn gave its first token while this one waited in the engine."""


@dataclass(eq=False, slots=True)
class Program:
    id: str
    idle_since: float
    tokens: int = 0
    """The context of its latest served turn."""
    turns: list[Turn] = field(default_factory=list)
    served_turns: int = 0
    recent_turns: float = 0.0
    """The served turns of its latest burst. They fade while it is idle, and not while it waits."""
    prompt: Prompt | None = None
    token_scale: float | None = None
    served_at: float = float("-inf")
    ending: str | None = None
    """The kind of pause that it is in, by which return times are learned."""
    rewrites: int = 0
    """Consecutive turns that changed the start of the prompt, and so defeated the cache."""
    key_digest: str | None = None
    parent: str | None = None
    ended: bool = False

    @property
    def in_engine(self) -> bool:
        return any(turn.admitted_at is not None for turn in self.turns)

    @property
    def state(self) -> Literal["reasoning", "acting", "paused", "ended"]:
        if self.ended:
            return "ended"
        if not self.turns:
            return "acting"
        return "reasoning" if self.in_engine else "paused"
