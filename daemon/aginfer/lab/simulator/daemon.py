"""The daemon's own control loop, with its proxy, state reader and sender in virtual time."""

from collections.abc import Collection
from functools import partial
from typing import Literal

from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.fronts import Front
from aginfer.lab.simulator.request import Request
from aginfer.scheduler.gate import Admission
from aginfer.scheduler.loop import ControlLoop, Verdict
from aginfer.scheduler.placement import Placement
from aginfer.scheduler.policy import Decisions, Policy
from aginfer.scheduler.programs import Context, Outcome, Turn
from aginfer.scheduler.settings import READ_INTERVAL_S
from aginfer.scheduler.shadow import CacheSize
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.view import EngineView

Lever = Literal["gate", "hints", "migrations", "pacing"]
_SOONEST_S = 0.1


class Daemon(Front):
    def __init__(self, clock: Clock, engine: Engine, policy: Policy, delay_s: float, off: Collection[Lever]) -> None:
        super().__init__(engine)
        self._clock = clock
        self._delay_s = delay_s
        self._off = off
        self._turns: dict[Request, Turn] = {}
        self.loop = ControlLoop(policy, clock, self)
        self.placement = Placement(self.loop)
        self._ask_for_state()

    def send(self, request: Request) -> None:
        loop = self.loop
        self._turns[request] = turn = loop.tracker.arrive(
            request.program, request.prompt, self._clock.now, request.terms
        )
        turn.program.parent, request.context = request.parent, turn.context.id
        turn.max_output_tokens = request.record.output_tokens
        if request.is_streamed:
            request.on_first_token = partial(loop.first_token, turn)
        request.before_done(partial(self._finish, request))
        if "gate" in self._off:
            loop.tracker.admit(turn, turn.repeated_tokens, self._clock.now)
            self._engine.submit(request)
        elif self.placement.refuses(turn):
            self._on_verdict(request, "moved")
        else:
            loop.submit(turn, partial(self._on_verdict, request))

    def _on_verdict(self, request: Request, verdict: Verdict) -> None:
        if verdict == "admitted":
            self._engine.submit(request)
            return
        self.loop.end_program(request.program)
        self.loop.finish(self._turns.pop(request), None)
        request.on_refused()

    def leave(self, request: Request) -> None:
        super().leave(request)
        self.loop.finish(self._turns.pop(request), None)

    def _finish(self, request: Request) -> None:
        record = request.record
        outcome = Outcome(request.stop, request.tool, record.prompt_tokens, record.output_tokens, record.cached_tokens)
        self.loop.finish(self._turns.pop(request), outcome)

    def on_admission(self, admission: Admission) -> None:
        pass

    def on_pass(self, decisions: Decisions, view: EngineView | None, took_s: float) -> None:
        if decisions.marks or decisions.migrations or decisions.hints:
            self._clock.call_later(self._delay_s, lambda: self._engine.between_steps(partial(self._apply, decisions)))

    def _apply(self, decisions: Decisions) -> None:
        plugin = self._engine.plugin
        if "hints" not in self._off:
            plugin.put_marks(decisions.marks)
            plugin.put_hints(decisions.hints)
        if "migrations" not in self._off:
            plugin.migrate(decisions.migrations)

    def _ask_for_state(self) -> None:
        self._engine.between_steps(partial(self._read_state, self._clock.now))

    def _read_state(self, asked_at: float) -> None:
        self._clock.call_later(self._delay_s, partial(self.loop.on_view, EngineView(self._engine.state(), asked_at)))
        self._clock.call_later(READ_INTERVAL_S, self._ask_for_state)


class Gated(Daemon):
    """Before an engine with no plugin. It knows the cache's size, the engine's totals and its own requests."""

    def __init__(self, clock: Clock, engine: Engine, policy: Policy, size: CacheSize) -> None:
        super().__init__(clock, engine, policy, 0.0, ("hints", "migrations"))
        self.loop.shadow.start_over(size)
        self._read_shadow()

    def _ask_for_state(self) -> None:
        """There is nobody to ask."""

    def _read_shadow(self) -> None:
        state = self.loop.shadow.state()
        state.ranks[0].prefill, state.ranks[0].decode = self._engine.totals()
        self.loop.on_view(EngineView(state, self._clock.now))
        self._clock.call_later(READ_INTERVAL_S, self._read_shadow)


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
    """It is told when each program will return and when it has ended."""

    @property
    def _returns_at(self) -> dict[str, float]:
        assert isinstance(self.loop.tracker, OracleTracker)
        return self.loop.tracker.returns_at

    def disclose_return(self, program: str, at: float) -> None:
        self._returns_at[program] = at

    def disclose_end(self, program: str) -> None:
        self._returns_at.pop(program, None)
        self.loop.end_program(program)
