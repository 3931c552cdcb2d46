"""The daemon, told when each program will return and when it has ended."""

from aginfer.lab.simulator.daemon import Daemon
from aginfer.scheduler.model import Context
from aginfer.scheduler.tracker import Tracker

_SOONEST_S = 0.1


class OracleTracker(Tracker):
    def __init__(self, idle_expiry_s: float, max_programs: int, target_wait_s: float) -> None:
        super().__init__(idle_expiry_s, max_programs, target_wait_s)
        self.returns_at: dict[str, float] = {}

    def return_rate_per_s(self, context: Context, now: float) -> float:
        # A parent's return is not known until its subagents end.
        if context is not context.program.main or (at := self.returns_at.get(context.program.id, -1.0)) < now:
            return super().return_rate_per_s(context, now)
        return 1 / max(at - now, _SOONEST_S)


class Oracle(Daemon):
    @property
    def _returns_at(self) -> dict[str, float]:
        assert isinstance(self.loop.tracker, OracleTracker)
        return self.loop.tracker.returns_at

    def disclose_return(self, program: str, at: float) -> None:
        self._returns_at[program] = at

    def disclose_end(self, program: str) -> None:
        self._returns_at.pop(program, None)
        self.loop.end_program(program)
