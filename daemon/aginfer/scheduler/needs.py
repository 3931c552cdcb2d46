"""What a turn that has not entered would ask of the engine. Working it out takes constant time."""

from dataclasses import dataclass

from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.disk import Disk
from aginfer.scheduler.programs import Turn
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.view import Snapshot


@dataclass(eq=False, slots=True)
class Need:
    turn: Turn
    cached_tokens: int
    """Those of its prompt that are in HBM or DRAM, or are being prefilled."""
    hit_tokens: int
    """Those of them that the engine is expected to use."""
    room_tokens: float
    """The memory that it would add to the working set."""
    stored_tokens: int
    """Those that would be read from disk."""
    read_s: float
    prefill_s: float
    """Of what is neither in memory nor on disk."""
    rebuild_s: float
    """The part of that which the engine has done before."""

    @property
    def is_miss(self) -> bool:
        return 2 * self.hit_tokens < self.turn.prompt_tokens


def need_of(turn: Turn, snapshot: Snapshot, tracker: Tracker, costs: CostModel, disk: Disk) -> Need:
    context, tokens, repeated = turn.context, turn.prompt_tokens, turn.repeated_tokens
    own = snapshot.view.cached_tokens(context)
    cached = min(repeated, own)
    if 2 * cached < tokens:
        cached = max(cached, _lent_tokens(turn, snapshot, tracker))
    hit = round(cached * context.reuse)
    stored = disk.readable_tokens(turn, hit, snapshot)
    return Need(
        turn,
        cached,
        hit,
        tokens - cached if own else max(tokens - cached, snapshot.least_tokens),
        stored,
        stored * snapshot.rank.disk_read_token_s,
        costs.prefill_s(hit + stored, tokens),
        costs.prefill_s(hit + stored, repeated),
    )


def _lent_tokens(turn: Turn, snapshot: Snapshot, tracker: Tracker) -> int:
    """Those that another context has in this rank's memory, or is bringing there."""
    if (lent := tracker.prefixes.lender(turn)) is None or lent[0].dp_rank != turn.context.dp_rank:
        return 0
    lender, shared = lent
    is_in_engine = any(other.admitted_at is not None for other in lender.turns)
    return shared if is_in_engine else min(shared, snapshot.view.cached_tokens(lender))
