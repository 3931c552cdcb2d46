"""What the operator has asked for, and the few numbers that the rules go by."""

import math
from dataclasses import dataclass

from aginfer.protocol import DEFAULT_THRESHOLDS, Thresholds
from aginfer.scheduler.programs import TrafficClass, Turn

DEFAULT_TARGET_WAIT_S = 60.0
READ_INTERVAL_S = 0.25
"""Between readings of the engine's state, each of which brings a pass."""


@dataclass
class PolicySettings:
    target_wait_s: float = DEFAULT_TARGET_WAIT_S
    max_wait_s: float | None = None
    thresholds: Thresholds = DEFAULT_THRESHOLDS
    heaviest_weight: float = 0.0
    """Of all the classes."""

    # Tuning. `benchmarks/judge.py` turns each rule off through these, to show what it adds.

    warm_share: float = 0.8
    """A warm turn has this much of what it repeats in memory."""
    small_share: float = 0.01
    """Of memory. A prompt that brings no more displaces too little to wait in line."""
    fed_fill: float = 1.3
    """Below this fill, the batch leaves the GPU time to spare."""
    full_fill: float = 1.3
    """At this fill the engine has a queue that keeps it busy. More would only wait there, in no fair order."""
    light_fill: float = 0.8
    """The same for a class that is not the heaviest. It leaves no queue in the engine for that one to wait behind."""
    memory_share: float = 0.87
    """Of HBM and DRAM, for the working set. The rest is for growth, and for loads, which occupy both."""
    line_share: float = 0.12
    """The most GPU time that a busy engine gives up to meet the target wait."""
    prefill_lead_s: float = READ_INTERVAL_S
    """A cold turn may enter when the prefill before it has this long to go, since the next pass would be too late."""
    horizon_refills: float = 10.0
    """An idle context is in the working set while it is expected back within this many refills of HBM."""
    disk_lead_s: float = 12 * READ_INTERVAL_S
    """How much work the disk is given at a time."""
    disk_share: float = 0.7
    """Of the disk, for the working set. The rest keeps second copies, which spare writes, and what may have ended."""
    dram_share: float = 0.6
    """Above this share of DRAM, KV goes to disk, so that reads have room to land."""

    def target_s(self, traffic_class: TrafficClass) -> float:
        return self.target_wait_s if traffic_class.target_wait_s is None else traffic_class.target_wait_s

    def deadline(self, turn: Turn) -> float:
        """When it must enter, whatever that costs."""
        return math.inf if self.max_wait_s is None else turn.queued_at + self.max_wait_s
