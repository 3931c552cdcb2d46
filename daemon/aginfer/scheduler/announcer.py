"""Turns a ranking into the hints and marks that the engine has not yet heard."""

from collections.abc import Iterable, Mapping

from aginfer.protocol import Hint, Mark

HINT_TTL_S = 60.0
_RENEW_S = 10.0
_TOLERANCE = 0.1


class Announcer:
    def __init__(self) -> None:
        self._stamp = 0
        self._hinted: dict[str, tuple[float, float]] = {}
        self._paused_at: dict[str, float] = {}

    def start_over(self, max_stamp: int, paused: Iterable[str]) -> None:
        """Take the engine's word for what it has heard, from this daemon or an earlier one."""
        self._stamp = max(self._stamp, max_stamp)
        self._hinted.clear()
        self._paused_at = dict.fromkeys(paused, float("-inf"))

    def keep_above(self, max_stamp: int) -> None:
        if max_stamp > self._stamp:
            self.start_over(max_stamp, self._paused_at)

    def forget(self, programs: Iterable[str]) -> None:
        for program in programs:
            self._hinted.pop(program, None)

    def hints(self, values: Mapping[str, float], now: float) -> list[Hint]:
        self._stamp += 1
        hints, hinted = [], {}
        for program, value in values.items():
            said = self._hinted.get(program)
            if said is None or now - said[1] > _RENEW_S or abs(value - said[0]) > _TOLERANCE * said[0]:
                hints.append(Hint(program, value, self._stamp, HINT_TTL_S))
                said = value, now
            hinted[program] = said
        self._hinted = hinted
        return hints

    def marks(self, paused: Iterable[str], ended: Iterable[str], now: float) -> list[Mark]:
        marks, paused_at = [], {}
        for program in paused:
            said_at = self._paused_at.pop(program, float("-inf"))
            if now - said_at > _RENEW_S:
                marks.append(Mark(program, "paused"))
                said_at = now
            paused_at[program] = said_at
        marks += [Mark(program, "active") for program in self._paused_at]
        self._paused_at = paused_at
        return marks + [Mark(program, "ended") for program in ended]
