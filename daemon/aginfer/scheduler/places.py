"""The places in line of turns whose clients gave up, kept for their retries."""

from collections.abc import Hashable

from aginfer.scheduler.model import Turn


class Places:
    def __init__(self, keep_s: float, limit: int) -> None:
        self._keep_s = keep_s
        self._limit = limit
        self._kept: dict[Hashable, tuple[float, float]] = {}

    def keep(self, turn: Turn, now: float) -> None:
        self._kept.pop(_name(turn), None)
        self._kept[_name(turn)] = turn.queued_at, now + self._keep_s
        if len(self._kept) > self._limit:
            del self._kept[next(iter(self._kept))]

    def take(self, turn: Turn) -> float:
        queued_at, until = self._kept.pop(_name(turn), (turn.arrived_at, turn.arrived_at))
        return queued_at if turn.arrived_at <= until else turn.arrived_at


def _name(turn: Turn) -> Hashable:
    """Not by its program, since a retry that names none is given a new one."""
    return turn.terms.key, turn.prompt.digest
