"""The control loop and the state reader in virtual time, around the real tracker and policy."""

import math
from collections.abc import Collection
from functools import partial
from typing import Literal

from aginfer.policy.gate import Admission
from aginfer.policy.policy import Decisions, Policy
from aginfer.policy.view import EngineView
from aginfer.programs.model import Outcome, Turn
from aginfer.programs.tracker import Tracker
from aginfer.simulator.clock import Clock
from aginfer.simulator.engine import Engine
from aginfer.simulator.front import Front
from aginfer.simulator.request import Request

Lever = Literal["gate", "hints", "migrations", "pacing"]

_READ_INTERVAL_S = 0.25
_LONGEST_SLEEP_S = 0.5


class Daemon(Front):
    def __init__(
        self, clock: Clock, engine: Engine, tracker: Tracker, policy: Policy, delay_s: float, off: Collection[Lever]
    ) -> None:
        super().__init__(engine)
        self._clock = clock
        self._tracker = tracker
        self._policy = policy
        self._delay_s = delay_s
        self._off = off
        self._view: EngineView | None = None
        self._held: dict[Turn, Request] = {}
        self._next_pass_at = math.inf
        self._ask_for_state()

    def send(self, request: Request) -> None:
        turn = self._tracker.arrive(request.program, request.prompt, self._clock.now)
        turn.program.parent = request.parent
        self._held[turn] = request
        request.on_first_token = partial(self._first_token, turn)
        request.before_done(partial(self._finish, turn, request))
        if admission := self._policy.on_arrival(turn, None if "gate" in self._off else self._view):
            self._admit(admission)
        self._wake(self._delay_s)

    def _admit(self, admission: Admission) -> None:
        self._tracker.admit(admission.turn, admission.missing_tokens, self._clock.now)
        self._engine.submit(self._held.pop(admission.turn))

    def _first_token(self, turn: Turn) -> None:
        self._tracker.first_token(turn, self._clock.now)
        if self._held:
            self._wake(self._delay_s)

    def _finish(self, turn: Turn, request: Request) -> None:
        record = request.record
        outcome = Outcome(request.stop, request.tool, record.prompt_tokens, record.output_tokens, record.cached_tokens)
        self._tracker.finish(turn, outcome, self._clock.now)
        self._wake(self._delay_s)

    def _wake(self, delay_s: float) -> None:
        if (at := self._clock.now + delay_s) < self._next_pass_at:
            self._next_pass_at = at
            self._clock.after(delay_s, partial(self._pass, at))

    def _pass(self, due_at: float) -> None:
        if due_at != self._next_pass_at:
            return
        now, self._next_pass_at = self._clock.now, math.inf
        self._tracker.review(now)
        decisions = self._policy.decide(self._view, self._tracker, self._tracker.take_ended(), now)
        for admission in decisions.gate.admissions:
            self._admit(admission)
        if decisions.marks or decisions.migrations or decisions.hints:
            self._clock.after(self._delay_s, lambda: self._engine.between_steps(partial(self._apply, decisions)))
        self._wake(max(1e-3, min(_LONGEST_SLEEP_S, decisions.gate.next_deadline - now)))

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
        self._view = EngineView(self._engine.state(), asked_at)
        self._tracker.reconcile(self._view.owned_tokens, self._clock.now)
        self._wake(self._delay_s)
        self._clock.after(_READ_INTERVAL_S, self._ask_for_state)
