"""The daemon, told when each program will return and when it has ended."""

from aginfer.programs.model import Program
from aginfer.programs.tracker import Tracker
from aginfer.simulator.daemon import Daemon

_SOONEST_S = 0.1


class OracleTracker(Tracker):
    def __init__(self, idle_expiry_s: float, max_programs: int) -> None:
        super().__init__(idle_expiry_s, max_programs)
        self.returns_at: dict[str, float] = {}

    def return_rate_per_s(self, program: Program, now: float) -> float:
        # A parent's return is not known until its subagents end.
        if (at := self.returns_at.get(program.id, -1.0)) < now:
            return super().return_rate_per_s(program, now)
        return 1 / max(at - now, _SOONEST_S)


class Oracle(Daemon):
    _tracker: OracleTracker

    def disclose_return(self, program: str, at: float) -> None:
        self._tracker.returns_at[program] = at

    def disclose_end(self, program: str) -> None:
        self._tracker.returns_at.pop(program, None)
        self._tracker.end(program, self._clock.now)
