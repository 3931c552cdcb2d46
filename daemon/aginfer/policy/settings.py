from dataclasses import dataclass

from aginfer.protocol import DEFAULT_THRESHOLDS, Thresholds


@dataclass
class PolicySettings:
    max_wait_s: float = 240.0
    thresholds: Thresholds = DEFAULT_THRESHOLDS
    fill: float = 0.93
    """The share of HBM and DRAM that the gate hands out. The rest absorbs growth, and KV in transit."""
    yield_after: float = 0.5
    """An idle program yields its place to a held one if it is not expected for this share of `max_wait_s`."""
    warm_share: float = 0.8
    """A turn is warm if this much of what it repeats is cached, and that is at least half of its prompt."""
    small_turn_tokens: int = 2048
    """A turn that misses no more than this, and no more than 1% of memory, is not worth holding."""
    prefill_backlog_s: float = 0.5
    """Cold turns stop entering while the engine has this much prefill to do, since warm ones queue behind them."""
