"""What happened over the last five minutes, hour and day, in a fixed number of slots."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar, get_args

from aginfer.protocol import Tier
from aginfer.scheduler.gate import Obstacle

SPANS_S = 300, 3600, 86_400
SLOTS = 100
"""In each span."""
RATE_S = 15
"""A turn's tokens and rebuild are counted when it ends, so a rate over less time than this is mostly noise."""
_MOST_TURNS = 1000

Total = Literal[
    "served_turns",
    "abandoned_turns",  # Their clients left before any reply.
    "uncounted_turns",  # Served, with no usage in the reply.
    "output_tokens",
    "decoded_tokens",
    "unsized_turns",  # Served, and neither the reply nor the engine's totals give the prompt's size.
    "prompt_tokens",
    "cached_tokens",
    "repeated_tokens",
    "untold_tokens",  # Repeated, and nothing says whether they were cached.
    "recomputed_tokens",
    "engine_prompt_tokens",  # Of all its clients.
    "disk_written_bytes",
    "allowance_spent_s",  # While the limit on wear held writes back.
    "rebuild_s",
    "load_s",
    "measured_s",  # While there was a load to measure.
]
_RATES: tuple[Total, ...] = "output_tokens", "decoded_tokens", "rebuild_s", "disk_written_bytes"
Layer = Literal["locked", "owned", "promised", "unowned", "capacity"]
Cause = Obstacle | Literal["in_engine"]
"""Why a turn has had no token yet."""
CAUSES: tuple[Cause, ...] = *get_args(Obstacle), "in_engine"
_Key = TypeVar("_Key")


class ServedTurn(NamedTuple):
    finished_at: float
    open_s: float
    paused_s: float | None
    """Since its context's previous turn, if there was one."""
    tokens: int
    reusable_tokens: int
    """Those that a cache with no limit would have had."""


@dataclass(slots=True)
class Waits:
    """Of one class. A wait is to the first token, or to the gate's opening for a reply that is not streamed."""

    turns: int = 0
    late_turns: int = 0
    longest_s: float = 0.0
    """Turns that are still waiting count here, and only here."""
    admissions: int = 0
    gate_s: float = 0.0
    streams: int = 0
    first_token_s: float = 0.0

    def add(self, other: "Waits") -> None:
        self.turns += other.turns
        self.late_turns += other.late_turns
        self.admissions += other.admissions
        self.gate_s += other.gate_s
        self.longest_s = max(self.longest_s, other.longest_s)
        self.streams += other.streams
        self.first_token_s += other.first_token_s


def _sums() -> defaultdict[_Key, float]:
    return defaultdict(float)


@dataclass(slots=True)
class Tally:
    """A stretch of time. A level, such as the load, is kept as its integral, so that tallies can be added."""

    seconds: float = 0.0
    totals: defaultdict[Total, float] = field(default_factory=_sums)
    failures: defaultdict[str, float] = field(default_factory=_sums)
    waited_s: defaultdict[tuple[str, Cause], float] = field(default_factory=_sums)
    """By class."""
    peaks: defaultdict[Total, float] = field(default_factory=_sums)
    """The most that a total has gained in a second: over `RATE_S`, or at one sample for a level."""
    hit_tokens: defaultdict[Tier, float] = field(default_factory=_sums)
    token_s: defaultdict[tuple[Tier, Layer], float] = field(default_factory=_sums)
    waits: defaultdict[str, Waits] = field(default_factory=lambda: defaultdict(Waits))

    @classmethod
    def of(cls, parts: Iterable["Tally"]) -> "Tally":
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: "Tally") -> None:
        self.seconds += other.seconds
        _add(self.totals, other.totals)
        _add(self.failures, other.failures)
        _add(self.waited_s, other.waited_s)
        _add(self.hit_tokens, other.hit_tokens)
        _add(self.token_s, other.token_s)
        for total, peak in other.peaks.items():
            self.peaks[total] = max(self.peaks[total], peak)
        for name, waits in other.waits.items():
            self.waits[name].add(waits)

    def per_s(self, total: Total) -> float:
        return self.totals[total] / self.seconds if self.seconds else 0.0

    @property
    def load(self) -> float | None:
        return self.totals["load_s"] / self.totals["measured_s"] if self.totals["measured_s"] else None


def _add(sums: defaultdict[_Key, float], others: dict[_Key, float]) -> None:
    for key, value in others.items():
        sums[key] += value


class History:
    def __init__(self) -> None:
        self.open = Tally()
        """Events go here, until `close` files them."""
        self.age_s = 0.0
        self.steady_since_s = 0.0
        """The age at which the engine was last seen unable to serve, or the mode was changed."""
        self.slots: dict[int, deque[Tally]] = {span_s: deque(maxlen=SLOTS) for span_s in SPANS_S}
        """The oldest first."""
        self.turns: deque[ServedTurn] = deque(maxlen=_MOST_TURNS)

    def close(self, seconds: float) -> None:
        closed, self.open = self.open, Tally()
        closed.seconds = seconds
        self.age_s += seconds
        for span_s, slots in self.slots.items():
            if not slots or slots[-1].seconds + seconds / 2 > span_s / SLOTS:
                slots.append(Tally())
            slots[-1].add(closed)
        self._note_peaks()

    def _note_peaks(self) -> None:
        """A long slot's mean hides its peak, so every span is told of the rates as the shortest has them."""
        latest = self.latest_slots(RATE_S)
        seconds = max(RATE_S, sum(slot.seconds for slot in latest))
        for total in _RATES:
            rate = sum(slot.totals[total] for slot in latest) / seconds
            for slots in self.slots.values():
                slots[-1].peaks[total] = max(slots[-1].peaks[total], rate)

    @property
    def steady_s(self) -> float:
        return self.age_s - self.steady_since_s

    def latest_slots(self, seconds: float) -> list[Tally]:
        """The newest first. They are whole, so they may cover a little more, but at most the shortest span."""
        found, covered_s = [], 0.0
        for slot in reversed(self.slots[SPANS_S[0]]):
            if covered_s >= seconds:
                break
            found.append(slot)
            covered_s += slot.seconds
        return found

    def steady_slots(self) -> list[Tally]:
        """The newest first. What an outage or another mode caused says nothing of the present."""
        slots = self.latest_slots(self.steady_s)
        is_straddled = sum(slot.seconds for slot in slots) > self.steady_s + 1e-6
        return slots[:-1] if is_straddled else slots
