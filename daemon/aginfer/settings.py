from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Mode = Literal["active", "observe"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The daemon's flags. `aginfer daemon --help` says what each does."""

    engine_url: str
    engine_kind: Literal["aginfer", "stock"] | None = None
    cache_tokens: int | None = None
    host: str
    port: int
    mode: Mode
    target_wait_s: float
    max_wait_s: float | None
    program_idle_s: float
    theta_lo: float
    theta_hi: float
    theta_crit: float
    migrate_freshness_ms: float
    sustained_escalate_fails: int
    sustained_escalate_age_s: float
    dump_dir: Path
    record: Path | None = None
    classes: Path | None = None
    gateway_url: str | None = field(default=None, repr=False)
    """It may hold a password."""
    allow_origins: str | None = None
    keepalive_after_s: float
    drain_s: float
    max_programs: int
    max_held: int
    max_held_mib: int
    max_upload_mib: int
    upload_timeout_s: float
    log_level: str
    token: str | None = field(repr=False)
    engine_api_key: str | None = field(repr=False)
