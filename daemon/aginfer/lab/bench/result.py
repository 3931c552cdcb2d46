"""The result file. A figure that a later release added has a default, so that older results still open."""

from pathlib import Path
from typing import Literal

import msgspec

from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.workload import Workload
from aginfer.scheduler.costs import Costs


class Slowdown(msgspec.Struct):
    """The slowdowns of a group of programs, and the range of their context sizes."""

    programs: int
    min_context_tokens: int
    max_context_tokens: int
    p50: float
    p95: float
    worst: float


class Summary(msgspec.Struct, kw_only=True):
    """A figure is None when nothing in the run measures it."""

    window_s: float
    turns: int
    turns_per_min: float
    output_tokens_per_s: float
    new_prompt_tokens_per_s: float | None = None
    pace_mean: float | None = None
    pace_p10: float | None = None
    hit_rate: float | None
    wait_p50_s: float | None
    wait_p90_s: float | None
    wait_max_s: float | None
    waits_over_60_s: int
    still_waiting: int
    turn_max_s: float | None
    stall_max_s: float | None
    failed_requests: int
    failures: dict[str, int]
    slowdown: Slowdown | None
    slowdown_by_quartile: list[Slowdown | None]
    output_tokens_per_s_by_interval: list[float] = []
    groups: "list[GroupSummary]" = []
    time_per_output_token_p90_s: float | None = None
    """A turn's whole time, its wait included, over its output tokens."""
    job_done_s: float | None = None
    """When a job's last slot ended. A job in which a turn failed or never ended was not done."""
    job_mean_done_s: float | None = None
    disk_written_gb_per_day: float | None = None
    """Only the simulator knows it."""


class GroupSummary(msgspec.Struct):
    group: str
    gpu_share: float | None
    summary: Summary


class WorkloadInfo(msgspec.Struct):
    source: str
    loop: Literal["open", "closed"]
    programs: int
    """How many the run could draw from."""

    @classmethod
    def of(cls, workload: Workload) -> "WorkloadInfo":
        return cls(workload.source, "open" if workload.open_loop else "closed", len(workload.programs))


class Result(msgspec.Struct, kw_only=True):
    format: str = "aginfer-bench"
    version: int = 1
    command: str
    label: str | None
    hardware: str | None
    url: str
    model: str
    salt: str
    workload: WorkloadInfo
    settings: Settings
    idle_costs: Costs | None
    summary: Summary

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class _WithCosts(msgspec.Struct):
    idle_costs: Costs


def read_idle_costs(path: Path) -> Costs:
    return msgspec.json.decode(path.read_text("utf-8-sig"), type=_WithCosts).idle_costs
