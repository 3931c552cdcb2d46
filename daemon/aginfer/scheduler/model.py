from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from aginfer.scheduler.classes import PLAIN_TERMS, Terms
from aginfer.scheduler.trail import Trail

_LANDMARKS = sorted({round(2 ** (step / 4)) for step in range(128)})


def landmarks(blocks: int) -> list[int]:
    """The lengths at which prompts are looked up, in whatever blocks they are made of. There are four an octave."""
    return _LANDMARKS[: bisect_right(_LANDMARKS, blocks)]


class Prompt(Protocol):
    """All that the tracker needs of a prompt. Its counts are guesses, to be scaled, unless it is `exact`."""

    @property
    def tokens(self) -> int: ...

    @property
    def exact(self) -> bool: ...

    @property
    def digest(self) -> Hashable:
        """Equal for equal prompts."""

    def marks(self) -> list[int]:
        """A hash of each prefix that ends at one of the `landmarks`, shortest first."""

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
    context: Context = field(repr=False)
    prompt: Prompt
    arrived_at: float
    prompt_tokens: int
    repeated_tokens: int
    """Those of its context's previous prompt."""
    terms: Terms = PLAIN_TERMS
    queued_at: float = 0.0
    """Its place in line, which a retry takes over from the turn that was given up."""
    marks: list[int] = field(default_factory=list, repr=False)
    admitted_at: float | None = None
    first_token_at: float | None = None
    cached_tokens: int = 0
    """What the engine was expected to find, when the turn was admitted."""
    max_output_tokens: int | None = None
    """The limit that its request gives."""
    expected_output_tokens: int = 0
    dp_rank: int | None = None
    """Where it runs, if the engine has several data-parallel ranks. Its client may choose, or else the gate does."""

    @property
    def program(self) -> Program:
        return self.context.program


@dataclass(eq=False, slots=True)
class Context:
    """One conversation of a program's, each turn of which extends the last. It is what has KV, and what is ranked."""

    program: Program = field(repr=False)
    owner: str
    """Its name in the engine."""
    idle_since: float
    tokens: int = 0
    prompt: Prompt | None = None
    """That of its latest served turn."""
    terms: Terms = PLAIN_TERMS
    turns: list[Turn] = field(default_factory=list)
    served_turns: int = 0
    served_at: float = float("-inf")
    pause: str | None = None
    """The kind of pause that it is in, by which return times are learned."""
    dp_rank: int | None = None
    """Where its KV was last seen."""
    hit_shares: tuple[float, float] = (1.0, 1.0)
    """What the engine found of what it was expected to, in the latest two turns that tell."""

    @property
    def reuse(self) -> float:
        """The share of a repeated prompt that the engine reuses. One miss may be an eviction, but two are a habit."""
        return share if (share := max(self.hit_shares)) < 0.5 else 1.0


@dataclass(eq=False, slots=True)
class Program:
    id: str
    idle_since: float
    contexts: list[Context] = field(default_factory=list)
    """The main one first. The others are titles, summaries, checks, parallel calls and histories that it has left."""
    turns: list[Turn] = field(default_factory=list)
    served_turns: int = 0
    token_scale: float | None = None
    rewrites: int = 0
    """Consecutive turns that changed the start of the prompt, and so defeated the cache."""
    key_digest: str | None = None
    parent: str | None = None
    ended: bool = False
    number: int = 0
    """In the order that programs were first seen."""
    trail: Trail = field(default_factory=Trail, repr=False)

    @property
    def main(self) -> Context:
        return self.contexts[0]

    @property
    def tokens(self) -> int:
        return self.main.tokens

    @property
    def prompt(self) -> Prompt | None:
        return self.main.prompt

    @property
    def in_engine(self) -> bool:
        return any(turn.admitted_at is not None for turn in self.turns)

    @property
    def first_held(self) -> Turn | None:
        return next((turn for turn in self.turns if turn.admitted_at is None), None)

    @property
    def state(self) -> Literal["reasoning", "acting", "paused", "ended"]:
        if self.ended:
            return "ended"
        if not self.turns:
            return "acting"
        return "reasoning" if self.in_engine else "paused"
