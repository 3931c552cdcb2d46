"""What the scheduler speaks of: a program has contexts, a context has turns, and a turn is served on terms."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

BATCH_TARGET_S = 600.0
"""Nobody sits out so long a wait, and the SDKs give up on a request after it."""
_TRAIL_TURNS = 32
_TRAIL_FIELDS = 4
_LANDMARKS = sorted({round(2 ** (step / 4)) for step in range(128)})


@dataclass(frozen=True, slots=True)
class TrafficClass:
    """Who a turn is from, as far as scheduling cares."""

    name: str = "default"
    target_wait_s: float | None = None
    """None stands for --target-wait-s."""
    weight: float = 1.0
    """Its share of the GPU when classes compete. The lightest class's waits stretch first."""
    max_running: int | None = None
    """With this many of its turns in the engine, the next is held."""
    max_held: int | None = None
    """With this many held, the next that would be is refused."""

    @property
    def is_batch(self) -> bool:
        """Its job is meant to keep a full line, so that is nothing to warn of."""
        return (self.target_wait_s or 0) >= BATCH_TARGET_S


@dataclass(frozen=True, slots=True)
class Terms:
    """What a request is served on."""

    traffic_class: TrafficClass = TrafficClass()
    key: str = ""
    """Stands for the API key. Within a class, keys share the GPU evenly."""
    priority: int = 0
    """Among one key's turns, the higher goes first."""


PLAIN_TERMS = Terms()


class Trail:
    """How a program's latest turns went, for the operator. No decision rests on it.

    It is packed, since there may be one for each of ten thousand programs.
    """

    __slots__ = "_turns", "failure", "failures"

    def __init__(self) -> None:
        self._turns = array("d")
        self.failures = 0
        """How many of the latest turns failed in a row."""
        self.failure: str | None = None

    def add(self, arrived_at: float, admitted_at: float | None, finished_at: float, failure: str | None) -> None:
        self._turns.extend(
            (arrived_at, finished_at if admitted_at is None else admitted_at, finished_at, bool(failure))
        )
        del self._turns[: -_TRAIL_TURNS * _TRAIL_FIELDS]
        self.failures, self.failure = self.failures + 1 if failure else 0, failure

    def __len__(self) -> int:
        return len(self._turns) // _TRAIL_FIELDS

    def __iter__(self) -> Iterator[tuple[float, float, float, bool]]:
        """When each arrived, left the gate and finished, and whether it failed."""
        for start in range(0, len(self._turns), _TRAIL_FIELDS):
            arrived_at, left_gate_at, finished_at, has_failed = self._turns[start : start + _TRAIL_FIELDS]
            yield arrived_at, left_gate_at, finished_at, bool(has_failed)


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
    events: int = 0
    """Of its stream, once that has ended. There is about one for each token."""

    # For the operator. No decision rests on these.

    paused_s: float | None = None
    """How long its context had been idle, if it had been served before."""
    held_for: str | None = None
    held_since: float = 0.0
    held_s: dict[str, float] = field(default_factory=dict)
    """By reason, up to `held_since`."""
    grounds: str | None = None
    dram_from: float | None = None
    disk_from: float = math.inf
    """The tokens of its prompt from which its KV lay in DRAM, and on disk. The first is None if that was not known."""
    shared_s: float = 0.0
    """Once it has finished, its time in the engine, with each moment divided among all the turns that were there."""
    gpu_s: float | None = None
    """Once it has finished, and if the cost model can tell."""

    @property
    def program(self) -> Program:
        return self.context.program

    def output_tokens(self, outcome: Outcome | None) -> int:
        """A stream may give no usage, or be stopped before it does."""
        return (outcome and outcome.output_tokens) or self.events

    def hold_for(self, reason: str | None, now: float) -> None:
        """From now on, or with None, no longer."""
        self.held_s, self.held_for, self.held_since = self.held_s_at(now), reason, now

    def held_s_at(self, now: float) -> dict[str, float]:
        if self.held_for is None:
            return self.held_s
        return self.held_s | {self.held_for: self.held_s.get(self.held_for, 0.0) + now - self.held_since}


@dataclass(eq=False, slots=True)
class Context:
    """One conversation of a program's, each turn of which extends the last. It is what has KV, and what is ranked."""

    program: Program = field(repr=False)
    id: str
    """All that the engine knows it by. The first of a program has the program's own id."""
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
