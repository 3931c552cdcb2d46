"""A plan, as `--json` prints it. Counts and sizes are of all the machines, and costs of one scheduler.

A field with a default may be absent from a plan that an earlier release wrote.
"""

from typing import Literal

from msgspec import Struct

from aginfer.protocol import SupportLevel, Tier
from aginfer.scheduler.costs import Costs

Limit = Literal["cache", "speed", "waits"]


class Point(Struct, kw_only=True):
    agents: int
    output_tokens_per_s: float
    agent_tokens_per_s: float | None = None
    turn_s: float | None = None
    late_share: float
    rebuild_share: float
    wait_max_s: float
    is_wait_unfinished: bool
    disk_written_gb_per_day: float


class Setup(Struct, kw_only=True):
    name: str
    label: str
    group: str = ""
    """Setups of one group have the same KV dtype and parallelism."""
    flags: list[str]
    command: str | None = None
    why_not: str | None = None
    """If it is set, nothing was simulated."""
    agents: int | None = None
    is_lower_bound: bool = False
    """No larger load was tried."""
    limited_by: Limit | None = None
    tier_tokens: dict[Tier, int] = {}
    at_capacity: Point | None = None
    in_overload: Point | None = None
    curve: list[Point] = []

    @property
    def is_stock(self) -> bool:
        return "sglang" in self.name


class Machine(Struct, kw_only=True):
    gpu: str
    gpus: int
    nodes: int = 1
    tp_size: int
    attn_dp_size: int = 1
    kv_copies: int
    weights_gb: float
    weights_source: str = "counted"
    params_b: float
    active_params_b: float


class SourcedCosts(Costs, frozen=True, kw_only=True, omit_defaults=True):
    prefill_source: str
    decode_source: str


class Work(Struct, kw_only=True):
    source: str
    programs: int
    longest_context_tokens: int
    mean_context_tokens: int
    mean_output_tokens: int
    mean_gap_s: float


class Plan(Struct, kw_only=True):
    format: str = "aginfer-plan"
    version: int = 1
    estimated: bool = True
    model: str | None
    agents: int
    """Under `command`: with aginfer, and with the disk if there is one and it adds agents."""
    agents_without_aginfer: int
    """Under `stock_command`, with the same KV dtype."""
    advice: Literal["aginfer", "stock"] = "aginfer"
    target_wait_s: float
    min_tokens_per_s: float | None = None
    disk_written_gb_per_day: float | None
    """By the setup with a disk, at the most that it carries."""
    command: str | None
    stock_command: str | None = None
    level: SupportLevel
    level_reason: str
    kv_bytes_per_token: int | None
    kv_bytes_per_context: int | None
    replicas: int
    """Schedulers, of which data-parallel attention has several for each copy of the model."""
    tier_tokens: dict[Tier, int]
    machine: Machine | None
    costs: SourcedCosts
    workload: Work
    setups: list[Setup]
    notes: list[str]
