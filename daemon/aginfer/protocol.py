"""The wire types between daemon and engine. Of the daemon, the engine imports these, `rules` and `levels`."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

PROTOCOL = 1
SGLANG_VERSION = "1.0.1"
PROGRAM_HEADER = "x-aginfer-program"
CACHE_SALT_HEADER = "x-aginfer-cache-salt"
"""Keeps a key's KV apart on the routes whose bodies take no `cache_salt`."""
TOKEN_HEADER = "x-aginfer-token"
TOKEN_VARIABLE = "AGINFER_TOKEN"
EXIT_CONFIG = 78
"""The exit status for a fault that no restart can cure (EX_CONFIG in sysexits.h)."""

CODEC_VARIABLE = "AGINFER_KV_CODEC"
WEAR_VARIABLE = "AGINFER_DISK_WRITE_GB_PER_DAY"
FURTHER_DISKS_VARIABLE = "AGINFER_FURTHER_DISK_DIRS"
"""A JSON list of the disk tier's folders, beyond the one that SGLang's own variable names."""
CODEC_BITS = {"q8": 8, "q6": 6, "q4": 4}
"""The lossy codecs."""
CODECS = "auto", "none", "exact", *CODEC_BITS
"""`auto` is the exact codec wherever that can be had, and otherwise none."""
EXACT_SAVED_BITS = 3.71875
"""Of each number: half its exponent, less what the bases and the escapes take."""

SIDE_MARK = " "
"""The engine knows a program's further contexts by its id, this and a number. No id contains it."""
PAUSE_TTL_S = 30.0
"""How long the engine honours a `paused` mark that nobody renews."""

Endpoint = Literal["program_paused", "migrate", "hints", "thresholds"]
ENDPOINTS: tuple[Endpoint, ...] = ("program_paused", "migrate", "hints", "thresholds")
"""The routes that take orders, in the order of sending."""

Tier = Literal["hbm", "dram", "disk"]
MarkState = Literal["paused", "active", "ended"]
Refusal = Literal["unknown", "stale", "locked", "not_leaf", "tier_full", "no_such_tier", "too_short", "copy_failed"]

SupportLevel = Literal["gated", "hinted", "managed"]
SUPPORT_LEVELS: tuple[SupportLevel, ...] = ("gated", "hinted", "managed")
"""Lowest first."""


class Support(Struct, frozen=True):
    """How much the daemon may do for an engine, and why no more."""

    level: SupportLevel = "managed"
    reason: str = ""
    isolates_keys: bool = False
    """Whether the routes that take no `cache_salt` keep keys apart: by the salt's header, or by having no cache."""
    sharing_ranks: int = 1
    """The tensor-parallel ranks that share one copy of the host tier's KV."""
    codec: str = "none"
    """The one in use, so never `auto`."""
    host_gain: float = 1.0
    """How many times stock SGLang's tokens the same host memory holds, by one copy and the codec together."""

    def __str__(self) -> str:
        return f"{self.level}: {self.reason}" if self.reason else self.level


class TierUsage(Struct):
    capacity_tokens: int
    used_tokens: int
    locked_tokens: int
    unowned_tokens: int

    @property
    def live_tokens(self) -> int:
        """Tokens that are owned or locked: what thresholds measure."""
        return self.used_tokens - self.unowned_tokens

    @property
    def pressure(self) -> float:
        return self.live_tokens / self.capacity_tokens


class Unit(Struct):
    """A run of owned tokens with the same contexts and tiers, named by a hash of the prefix up to its end."""

    hash: str
    parent: str | None
    tokens: int
    tiers: tuple[Tier, ...]
    contexts: tuple[str, ...] = field(name="programs")
    locked: bool


class Work(Struct):
    """Totals over the engine's steps of one kind, since it started."""

    steps: int = 0
    tokens: int = 0
    attended: int = 0
    """Pairs of a computed token and one that it attends to."""
    seconds: float = 0.0

    def add(self, spans: Iterable[tuple[int, int]], seconds: float, steps: int = 1) -> None:
        """Each span is the tokens of one request before and after."""
        self.steps += steps
        self.seconds += seconds
        for start, end in spans:
            self.tokens += end - start
            self.attended += (end * end - start * start) // 2


class RankState(Struct):
    """One data-parallel rank. Units come parents first, and a request is `queued` until its prefill ends."""

    rank: int
    running: int
    queued: int
    tiers: dict[Tier, TierUsage]
    units: list[Unit]
    prompt_tokens: int = 0
    """Of all the requests that have finished since the engine started."""
    hit_tokens: dict[Tier, int] = {}
    """Those of `prompt_tokens` that each tier supplied."""
    disk_read_token_s: float = 0.0
    disk_write_token_s: float = 0.0
    """What recent reads and writes took, or 0 if there were too few."""
    prefill: Work = field(default_factory=Work)
    decode: Work = field(default_factory=Work)
    max_contexts: int | None = None
    """How many have room for their windows or recurrent states, in a model that has either."""
    disk_fault: str | None = None
    """Why the disk is out of use for now."""
    disk_written_bytes: int = 0
    disk_bytes_per_token: int = 0
    """What a token takes on disk, over all of its tensor-parallel ranks."""
    disk_allowance_tokens: int | None = None
    """What may be written now, if wear is limited."""
    disk_limit_bytes_per_day: float | None = None
    """What this data-parallel rank may write in a day, or None if wear is not limited."""
    max_running: int | None = None
    """The most requests that it decodes at once."""
    draft_tokens: int = 0
    """Those that speculative decoding has accepted. `decode` counts only one token for each request in a step."""


class EngineState(Struct):
    protocol: int
    epoch: str
    page_size: int
    bytes_per_token: int
    max_stamp: int
    paused: list[str]
    ranks: list[RankState]
    ready: bool = True
    stopping: bool = False
    """It has had SIGTERM, and exits as soon as it has no request."""
    support: Support = Support()
    codec: str = "none"
    """As in `support`."""


class Migration(Struct, frozen=True, kw_only=True):
    rank: int = 0
    hash: str
    tokens: int
    add_tiers: tuple[Tier, ...] = ()
    remove_tiers: tuple[Tier, ...] = ()

    def __post_init__(self) -> None:
        if set(self.add_tiers) & set(self.remove_tiers):
            raise ValueError("a tier cannot be both added and removed")


class MigrateRequest(Struct):
    batch_id: str | int
    epoch: str
    actions: list[Migration]


class Skipped(Struct):
    hash: str
    reason: Refusal


class MigrateReply(Struct):
    applied: list[str]
    skipped: list[Skipped]


class Hint(Struct, frozen=True):
    context: str = field(name="program")
    value: float
    stamp: Annotated[int, Meta(ge=0)]
    ttl_s: Annotated[float, Meta(gt=0)]

    def __post_init__(self) -> None:
        if not math.isfinite(self.value):
            raise ValueError("value must be finite")


class HintsRequest(Struct):
    hints: list[Hint]


class Mark(Struct, frozen=True):
    context: str = field(name="pid")
    state: MarkState


class MarksRequest(Struct):
    marks: list[Mark] = field(name="programs")


class Thresholds(Struct, frozen=True):
    """Shares of a tier that are owned or locked."""

    theta_lo: float
    theta_hi: float
    theta_crit: float

    def __post_init__(self) -> None:
        if not 0 < self.theta_lo < self.theta_hi <= self.theta_crit <= 1:
            raise ValueError("thresholds must satisfy 0 < theta_lo < theta_hi <= theta_crit <= 1")


DEFAULT_THRESHOLDS = Thresholds(0.80, 0.90, 0.97)
Level = Literal["ok", "high", "critical"]


class ThresholdEvent(Struct, tag_field="kind", tag="threshold"):
    rank: int = 0
    tier: Tier = "hbm"
    level: Level = "high"
    pressure: float = 0.0


class ApplyFailedEvent(Struct, tag_field="kind", tag="apply_failed"):
    batch_id: str | int = ""
    rank: int = 0
    hash: str = ""
    reason: Refusal = "copy_failed"


Event = ThresholdEvent | ApplyFailedEvent


def codec_gain(codec: str, kv_bits: int = 16, value_tile: int = 128) -> float:
    """How many times the tokens the same bytes hold, in pages of 64. The exact codec takes bfloat16 and float32."""
    if codec in CODEC_BITS:
        # A page has two bounds for each key channel, and for each token's tile of value channels.
        return max(1.0, kv_bits / (CODEC_BITS[codec] + kv_bits * (1 / 64 + 1 / value_tile)))
    return kv_bits / (kv_bits - EXACT_SAVED_BITS) if codec != "none" and kv_bits >= 16 else 1.0


def program_of_context(context: str) -> str:
    return context.partition(SIDE_MARK)[0]
