"""A plan, as `--json` prints it. Counts and sizes are of the whole machine, and costs of one replica."""

from msgspec import Struct

from aginfer.protocol import SupportLevel, Tier


class Point(Struct, kw_only=True):
    agents: int
    output_tokens_per_s: float
    late_share: float
    rebuild_share: float
    wait_max_s: float
    is_wait_unfinished: bool
    disk_written_gb_per_day: float


class Setup(Struct, kw_only=True):
    name: str
    label: str
    flags: list[str]
    why_not: str | None = None
    """If it is set, nothing was simulated."""
    agents: int | None = None
    is_lower_bound: bool = False
    """Time ran out before the search had ended."""
    at_capacity: Point | None = None
    in_overload: Point | None = None
    curve: list[Point] = []


class Machine(Struct, kw_only=True):
    gpu: str
    gpus: int
    tp_size: int
    kv_copies: int
    weights_gb: float
    params_b: float
    active_params_b: float


class Costs(Struct, kw_only=True):
    """The names are those of the flags of `aginfer simulate`."""

    prefill_source: str
    prefill_base_s: float
    prefill_token_s: float
    prefill_square_s: float
    prefill_context_s: float
    decode_source: str
    decode_base_s: float
    decode_context_s: float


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
    """Under `command`: with aginfer, and with the disk if there is one and it does no harm."""
    agents_without_aginfer: int
    target_wait_s: float
    disk_written_gb_per_day: float | None
    """By the setup with a disk, at the most that it carries."""
    command: str | None
    level: SupportLevel
    level_reason: str
    kv_bytes_per_token: int | None
    kv_bytes_per_context: int | None
    replicas: int
    tier_tokens: dict[Tier, int]
    machine: Machine | None
    costs: Costs
    workload: Work
    setups: list[Setup]
    notes: list[str]
