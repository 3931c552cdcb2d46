from dataclasses import dataclass

from aginfer.protocol import DEFAULT_THRESHOLDS, Thresholds


@dataclass
class PolicySettings:
    max_wait_s: float = 240.0
    thresholds: Thresholds = DEFAULT_THRESHOLDS
    overrun: float = 0.1
    """A held turn is due if its first token would otherwise be later than `max_wait_s` by this share of it."""
    fill: float = 0.87
    """The share of HBM and DRAM that the gate hands out. The rest absorbs growth, and loads, which occupy both."""
    yield_after_s: float = 120.0
    """An idle program yields its place to a held one if it is not expected for this long."""
    slack_yield_after_s: float = 15.0
    """The same while the engine is short of work, when a rebuild takes time from few others."""
    slack_locked_share: float = 0.5
    """The engine is short of work while running requests lock less of HBM than this."""
    warm_share: float = 0.8
    """A turn is warm if this much of what it repeats is cached, and that is at least half of its prompt."""
    small_turn_tokens: int = 8192
    """A turn is not worth holding if it costs no more than a new prompt of this size, or of 1% of memory."""
    prefill_backlog_s: float = 3.0
    """Cold turns stop entering while the engine has this much prefill to do, since warm ones queue behind them."""
    queue_turns: int = 6
    """Due turns and fetches wait while this many are in the engine's queue, or on their way from disk."""
    rush_hold_share: float = 0.25
    """A rush holds warm turns too once its oldest turn has waited this share of `max_wait_s`."""
    front_turns: int = 64
    """Of the held turns with no KV, a pass looks only at those among this many of the oldest."""

    # With a disk that pays

    spill_after_s: float = 6.0
    spill_after_reads: float = 5.0
    """An idle program may go to disk if it is not expected for that long, and this many times its read's length."""
    dram_fill: float = 0.6
    """It goes when DRAM is fuller than this. The rest takes what arrives during a write, and the copies of HBM."""
    write_backlog_s: float = 4.0
    """No more is ordered while the disk has this much to write, since that locks DRAM and holds up the reads."""
    rotation_share: float = 0.25
    """In this last share of a turn's wait, warm programs are stopped to make its room, each for as long at most."""
    build_lead: float = 0.15
    """In place of `overrun`, for a turn that must be computed: it is due this share of `max_wait_s` early."""
    patience: float = 0.05
    patience_per_turn: float = 0.1
    """A warm turn waits behind a rush for that share of `max_wait_s`, and this for each of its recent turns."""
    fetch_turns: int = 3
    """The reads under way at once."""
    read_ahead_turns: int = 12
    """When the engine's queue is longer than this, those in this many first places are read from disk in it."""
