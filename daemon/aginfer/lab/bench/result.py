"""The result file."""

from pathlib import Path
from typing import Literal

import msgspec

from aginfer.lab.bench.costs import IdleCosts
from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.summary import Summary
from aginfer.lab.bench.workload import Workload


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
    idle_costs: IdleCosts | None
    summary: Summary

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class _WithCosts(msgspec.Struct):
    idle_costs: IdleCosts


def read_idle_costs(path: Path) -> IdleCosts:
    return msgspec.json.decode(path.read_text("utf-8-sig"), type=_WithCosts).idle_costs
