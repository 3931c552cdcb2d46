"""The numbers that define a workload."""

import math
from typing import Literal

from msgspec import Struct


class Window(Struct, frozen=True):
    """The measured part of a run, in seconds from its start. A job's has no end until the job has run."""

    start_s: float
    end_s: float


class Group(Struct, frozen=True, kw_only=True):
    """Slots that run beside the others, perhaps in another class, under another key, or for a part of the run."""

    programs: int
    traffic_class: str | None = None
    key: str | None = None
    """A name for the API key, and never the secret."""
    from_s: float = 0.0
    until_s: float | None = None
    """Then its clients leave, whatever they are waiting for."""

    def __str__(self) -> str:
        given = {"class": self.traffic_class, "key": self.key, "from": self.from_s, "until": self.until_s}
        return ",".join([str(self.programs), *(f"{name}={value}" for name, value in given.items() if value)])


class Settings(Struct, frozen=True, kw_only=True):
    """The defaults are the standard benchmark. Each field but the nominal rates has an option of the same name."""

    programs: int = 48
    ramp_s: float = 30.0
    warmup_s: float = 70.0
    window_s: float = 130.0
    seed: int = 0
    token_divisor: int = 4
    time_divisor: float = 5.0
    gap_cap_s: float = 300.0
    max_context_tokens: int = 262_000
    half: Literal["all", "even", "odd"] = "all"
    subagents: bool = False
    synthetic_tokens: int | None = None
    synthetic_turns: int | None = None
    group: tuple[Group, ...] = ()
    interval_s: float | None = None
    job_s: float | None = None
    """Makes the run a fixed job: each slot replays turns until their time on a nominal idle engine passes this."""
    nominal_prefill_tokens_per_s: float = 30_000.0
    nominal_output_tokens_per_s: float = 200.0

    @property
    def groups(self) -> tuple[Group, ...]:
        return Group(programs=self.programs), *self.group

    @property
    def window(self) -> Window:
        if self.job_s is not None:
            return Window(0.0, math.inf)
        return Window(self.warmup_s, self.warmup_s + self.window_s)

    def nominal_s(self, new_tokens: int, output_tokens: int) -> float:
        return new_tokens / self.nominal_prefill_tokens_per_s + output_tokens / self.nominal_output_tokens_per_s


STANDARD = Settings()
SYNTHETIC = Settings(
    programs=4,
    ramp_s=4.0,
    warmup_s=8.0,
    window_s=22.0,
    token_divisor=1,
    time_divisor=1.0,
    synthetic_tokens=256,
    synthetic_turns=8,
)
"""Small enough for an engine on a CPU."""
