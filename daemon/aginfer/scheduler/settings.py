import math
from dataclasses import dataclass

from aginfer.protocol import DEFAULT_THRESHOLDS, Thresholds
from aginfer.scheduler.classes import TrafficClass
from aginfer.scheduler.model import Turn

DEFAULT_TARGET_WAIT_S = 60.0


@dataclass
class PolicySettings:
    target_wait_s: float = DEFAULT_TARGET_WAIT_S
    max_wait_s: float | None = None
    thresholds: Thresholds = DEFAULT_THRESHOLDS

    # Tuning. Each is a share or a multiple, so none depends on the model or the card.

    fill: float = 0.87
    """The share of HBM and DRAM for the working set. The rest is for growth, and for loads, which occupy both."""
    horizon: float = 3.0
    """An idle context that is not expected back within this many target waits leaves the working set."""
    swap_share: float = 0.36
    """The share of the GPU's time that goes to swaps in deep overload, unless the residents could use all of it."""
    burst: float = 0.75
    """The most swap time that can be saved up, in target waits."""
    engine_fill: float = 1.3
    """The engine is handed turns up to this many times its HBM. More would only queue there, in no fair order."""
    lookahead: float = 0.05
    """How much work the disk is given at a time, in target waits."""
    dram_fill: float = 0.6
    """Above this share of DRAM, KV goes to disk, so that reads have room to land."""
    spill_trips: float = 5.0
    """A context may go to disk if it is not expected for this many times its read and rebuild."""

    @property
    def lookahead_s(self) -> float:
        return self.lookahead * self.target_wait_s

    def target_s(self, traffic_class: TrafficClass) -> float:
        return self.target_wait_s if traffic_class.target_wait_s is None else traffic_class.target_wait_s

    def deadline(self, turn: Turn) -> float:
        """When it should have left the gate."""
        return min(turn.queued_at + self.target_s(turn.terms.traffic_class), self.limit(turn))

    def limit(self, turn: Turn) -> float:
        """When it must."""
        return math.inf if self.max_wait_s is None else turn.queued_at + self.max_wait_s
