"""When idle programs come back, learned as they do."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

_EDGES = [0.0, *(2 ** (step / 2) for step in range(-6, 26))]
"""In seconds."""
_WIDTHS = [high - low for low, high in pairwise(_EDGES)]
_BINS = len(_WIDTHS)
_PRIOR_HAZARD = 0.12
"""Before anything is seen, each bin is as likely to end a pause as the last: a heavy tail, as agents have."""
_PRIOR_WEIGHT = 4.0
_MEMORY = 4000
_MAX_KINDS = 64
_FINAL_SHARE = 0.02
_FINAL_AFTER_S = 60.0


class _Pauses:
    """Counts by length: pauses that ended in a return, and those last seen unfinished."""

    def __init__(self) -> None:
        self.returned = [0.0] * _BINS
        self.abandoned = [0.0] * _BINS
        self.ongoing = [0.0] * _BINS
        self._count = 0

    def add(self, index: int, returned: bool) -> None:
        (self.returned if returned else self.abandoned)[index] += 1
        self._count += 1
        if self._count > _MEMORY:
            self._count //= 2
            self.returned = [count / 2 for count in self.returned]
            self.abandoned = [count / 2 for count in self.abandoned]

    def hazards(self, prior: list[float]) -> list[float]:
        """The chance that a pause that reaches a bin ends in it, by the life-table method."""
        hazards, longer = [0.0] * _BINS, 0.0
        for index in reversed(range(_BINS)):
            returned, unfinished = self.returned[index], self.abandoned[index] + self.ongoing[index]
            at_risk = longer + returned + unfinished / 2
            hazards[index] = (returned + _PRIOR_WEIGHT * prior[index]) / (at_risk + _PRIOR_WEIGHT)
            longer += returned + unfinished
        return hazards


class ReturnTimes:
    """One distribution for each kind of pause. A rare kind leans on the distribution of all."""

    def __init__(self) -> None:
        self._all = _Pauses()
        self._kinds: dict[str | None, _Pauses] = {}
        self._overall = [_PRIOR_HAZARD] * _BINS
        self._hazards: dict[str | None, list[float]] = {}
        self._rates: dict[tuple[str | None, int], float] = {}

    def observe(self, kind: str, idle_s: float, *, returned: bool) -> None:
        self._all.add(self._bin(idle_s), returned)
        pauses = self._kinds[kind] = self._kinds.pop(kind) if kind in self._kinds else _Pauses()
        pauses.add(self._bin(idle_s), returned)
        if len(self._kinds) > _MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]

    def refit(self, ongoing: Iterable[tuple[str, float]]) -> None:
        """Pauses still going on count too. Without them, only the short ones would have been seen."""
        for pauses in (self._all, *self._kinds.values()):
            pauses.ongoing = [0.0] * _BINS
        for kind, idle_s in ongoing:
            index = self._bin(idle_s)
            self._all.ongoing[index] += 1
            if kind not in self._kinds and len(self._kinds) < _MAX_KINDS:
                self._kinds[kind] = _Pauses()
            if kind in self._kinds:
                self._kinds[kind].ongoing[index] += 1
        self._overall = self._all.hazards([_PRIOR_HAZARD] * _BINS)
        self._hazards.clear()
        self._rates.clear()

    def hit_rate_per_s(self, kind: str | None, idle_s: float) -> float:
        """Returns for each second that the program's KV is kept, if it is kept for the best length of time."""
        key = kind, self._bin(idle_s)
        if key not in self._rates:
            if kind not in self._hazards:
                self._hazards[kind] = self._kinds[kind].hazards(self._overall) if kind in self._kinds else self._overall
            self._rates[key] = _best_rate(self._hazards[kind], key[1])
        return self._rates[key]

    def is_final(self, kind: str | None, idle_s: float) -> bool:
        """Whether a pause has lasted a minute, and is of a kind that hardly any has come back from."""
        if idle_s < _FINAL_AFTER_S or (pauses := self._kinds.get(kind)) is None:
            return False
        unfinished = sum(pauses.abandoned) + sum(pauses.ongoing)
        return sum(pauses.returned) + 1 < _FINAL_SHARE * unfinished

    def _bin(self, idle_s: float) -> int:
        return min(bisect_right(_EDGES, max(idle_s, 0.0)), _BINS) - 1


def _best_rate(hazards: list[float], start: int) -> float:
    best, away, kept = 0.0, 1.0, 0.0
    for index in range(start, _BINS):
        kept += away * (1 - hazards[index] / 2) * _WIDTHS[index]
        away *= 1 - hazards[index]
        best = max(best, (1 - away) / kept)
    return best
