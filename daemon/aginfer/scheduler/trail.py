"""How a program's latest turns went, for the operator. No decision rests on it."""

from array import array
from collections.abc import Iterator

_MOST_TURNS = 32
_FIELDS = 4


class Trail:
    """Packed, since there may be one for each of ten thousand programs."""

    __slots__ = "_turns", "failure", "failures"

    def __init__(self) -> None:
        self._turns = array("d")
        self.failures = 0
        """How many of the latest turns failed in a row."""
        self.failure: str | None = None

    def add(self, arrived_at: float, admitted_at: float | None, finished_at: float, failure: str | None) -> None:
        self._turns.extend(
            (arrived_at, finished_at if admitted_at is None else admitted_at, finished_at, bool(failure))
        )
        del self._turns[: -_MOST_TURNS * _FIELDS]
        self.failures, self.failure = self.failures + 1 if failure else 0, failure

    def __len__(self) -> int:
        return len(self._turns) // _FIELDS

    def __iter__(self) -> Iterator[tuple[float, float, float, bool]]:
        """When each arrived, left the gate and finished, and whether it failed."""
        for start in range(0, len(self._turns), _FIELDS):
            arrived_at, left_gate_at, finished_at, has_failed = self._turns[start : start + _FIELDS]
            yield arrived_at, left_gate_at, finished_at, bool(has_failed)
