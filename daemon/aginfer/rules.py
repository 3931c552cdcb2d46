"""The rules that the plugin follows between orders. They stand here so that the simulator runs the same lines."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from aginfer.protocol import PAUSE_TTL_S, Hint, Mark

SHORTEST_READ_TOKENS = 256
"""SGLang declines to read less from disk."""
UNLIMITED = "unlimited"
"""In place of a number, it lifts the limit on a disk's wear."""

_ROOMY_HBM_SHARE = 0.5
_GATHER_STEPS = 32
_GATHER_SHARE = 0.85
"""Of the batch, what is left when gathering ends. Loads take room in both tiers, so larger ones push others out."""
_COPY_STEPS = 8
_HIDES_ITS_LOAD_TOKENS = 1024
"""Attending to a cached token from this many new ones takes about as long as loading it, however long the context."""

T = TypeVar("T")


class Priority(NamedTuple):
    """What the daemon has said of a context."""

    paused: bool
    value: float


Worth = tuple[int, float]
UNHINTED: Worth = (0, 0.0)


def worth(priority: Priority | None, *, is_queued: bool) -> Worth:
    """The eviction order, lowest first: the idle, the paused, then those with a request in the engine's queue."""
    if priority is None:
        return UNHINTED
    return 2 if is_queued else int(priority.paused), priority.value


class HintBook:
    """Hints and pause marks, with their stamps and expiry. Each change returns the contexts that it may have moved."""

    def __init__(self) -> None:
        self._hints: dict[str, tuple[Hint, float]] = {}
        self._paused_until: dict[str, float] = {}
        self.max_stamp = 0

    @property
    def paused(self) -> list[str]:
        return list(self._paused_until)

    def priority(self, context: str) -> Priority | None:
        paused, entry = context in self._paused_until, self._hints.get(context)
        return Priority(paused, entry[0].value if entry else 0.0) if paused or entry else None

    def put_hints(self, hints: list[Hint], now: float) -> list[str]:
        changed = []
        for hint in hints:
            self.max_stamp = max(self.max_stamp, hint.stamp)
            entry = self._hints.get(hint.context)
            if entry is None or hint.stamp >= entry[0].stamp:
                self._hints[hint.context] = hint, now + hint.ttl_s
                changed.append(hint.context)
        return changed

    def put_marks(self, marks: list[Mark], now: float) -> list[str]:
        for mark in marks:
            if mark.state == "paused":
                self._paused_until[mark.context] = now + PAUSE_TTL_S
            else:
                self._paused_until.pop(mark.context, None)
            if mark.state == "ended":
                self._hints.pop(mark.context, None)
        return [mark.context for mark in marks]

    def expire(self, now: float) -> list[str]:
        hints = [context for context, (_, until) in self._hints.items() if until <= now]
        marks = [context for context, until in self._paused_until.items() if until <= now]
        for context in hints:
            del self._hints[context]
        for context in marks:
            del self._paused_until[context]
        return hints + marks

    def update(self, priorities: dict[str, Priority], contexts: list[str]) -> None:
        for context in contexts:
            if (priority := self.priority(context)) is None:
                priorities.pop(context, None)
            else:
                priorities[context] = priority


def writes_behind(free_hbm_tokens: int, hbm_tokens: int) -> bool:
    """Whether an ended turn is copied to DRAM at once. With much of HBM free, no eviction is near."""
    return free_hbm_tokens <= _ROOMY_HBM_SHARE * hbm_tokens


def next_prefill(queue: Iterable[tuple[T, int, int]], room_tokens: int, chunk_tokens: int) -> Iterator[T]:
    """The requests whose KV is loaded from DRAM now, beside decoding: those that the next prefill has room for.

    Each comes with the tokens of HBM that it would take, and those that it would compute. A prefill waits for these
    loads, so no others start, and it cannot be put off for long. One with much to compute loads within its own prefill,
    where the copy costs nothing.
    """
    for request, hbm_tokens, new_tokens in queue:
        if hbm_tokens > room_tokens or chunk_tokens <= 0:
            return
        room_tokens -= hbm_tokens
        chunk_tokens -= new_tokens
        if new_tokens < _HIDES_ITS_LOAD_TOKENS:
            yield request


class DecodePacer:
    """When a prefill gives way to decoding. It counts steps and reads no clock, so all ranks defer alike."""

    def __init__(self) -> None:
        self._steps_since_prefill = _GATHER_STEPS
        self._steps_behind_copies = 0
        self._gather_until = 0.0
        self._gathers = False

    def on_prefill(self, *, left_some_out: bool) -> None:
        """`left_some_out`: a request stayed in the queue for want of HBM."""
        self._steps_since_prefill = self._steps_behind_copies = 0
        self._gathers = left_some_out

    def defers(self, decoding: int, *, is_copying: bool, is_loading: bool = False) -> bool:
        """Asked once a step, with the number of requests that could decode in it."""
        if not decoding:
            return False
        self._steps_since_prefill += 1
        # Each chunk is followed by a token for every reply, so a long prefill stalls none for longer than a chunk.
        if self._steps_since_prefill == 1:
            self._gather_until = decoding * _GATHER_SHARE
            return True
        # A prefill has a fixed cost. When HBM is the limit, room for several is let free up and they share it.
        if self._gathers and self._steps_since_prefill <= _GATHER_STEPS and decoding > self._gather_until:
            return True
        # Begun now, the prefill would hold the GPU for as long as its load takes.
        if is_loading:
            return True
        # A copy to DRAM locks the KV that the prefill would evict.
        self._steps_behind_copies += is_copying
        return is_copying and self._steps_behind_copies <= _COPY_STEPS


class WriteAllowance:
    """What a disk may still be written. It is earned evenly, and a restart gains little by starting anew."""

    _MOST_S = 3600.0
    """How much may be saved up: enough for a long context, and little beside a day's limit."""
    _FIRST_S = 60.0

    def __init__(self, bytes_per_day: float, now: float) -> None:
        self._bytes_per_s = bytes_per_day / 86_400
        self._bytes, self._at = self._FIRST_S * self._bytes_per_s, now

    def left_bytes(self, now: float) -> float:
        return min(self._MOST_S * self._bytes_per_s, self._bytes + (now - self._at) * self._bytes_per_s)

    def spend(self, size_bytes: float, now: float) -> bool:
        if (left := self.left_bytes(now)) < size_bytes:
            return False
        self._bytes, self._at = left - size_bytes, now
        return True


class DiskPace:
    """How a rank's two figures for its disk are measured."""

    _LEAST_PAGES = 16
    """Fewer would measure the fixed cost of a call, and the engine writes a page or two after every turn."""
    _HALF_LIFE_TOKENS = 100_000
    _HALF_LIFE_S = 60.0
    """With no transfers the figure fades, or one slow spell would keep the daemon from ever trying the disk again."""
    _FORGET_S = 300.0
    """By then it has faded so far that it would pass for a fast disk's."""

    def __init__(self) -> None:
        self._recent_s = self._recent_tokens = self._ended_at = 0.0

    def observe(self, tokens: int, pages: int, asked_at: float, now: float) -> None:
        if pages < self._LEAST_PAGES:
            return
        # Transfers take turns, so the time spent behind the one before does not count.
        started_at = max(asked_at, self._ended_at)
        weight = math.pow(0.5, tokens / self._HALF_LIFE_TOKENS + (started_at - self._ended_at) / self._HALF_LIFE_S)
        self._recent_s = self._recent_s * weight + now - started_at
        self._recent_tokens = self._recent_tokens * weight + tokens
        self._ended_at = now

    def token_s(self, now: float) -> float:
        """0 means unknown."""
        age_s = now - self._ended_at
        if not self._recent_tokens or age_s > self._FORGET_S:
            return 0.0
        return self._recent_s / self._recent_tokens * math.pow(0.5, age_s / self._HALF_LIFE_S)
