"""The control loop: on any event, decide, then act."""

import asyncio
import contextlib
import time
from typing import Literal

from aginfer.control.reader import StateReader
from aginfer.outbound.queue import IntentQueue
from aginfer.outbound.sender import Sender
from aginfer.policy.gate import Admission, Obstacle
from aginfer.policy.policy import Policy
from aginfer.policy.view import EngineView
from aginfer.programs.model import Outcome, Turn
from aginfer.programs.tracker import Tracker
from aginfer.protocol import Thresholds
from aginfer.settings import Mode
from aginfer.telemetry.metrics import Metrics

Verdict = Literal["admitted", "draining", "aborted"]

_LONGEST_SLEEP_S = 0.5
_GATHER_S = 0.02
"""An event that can release no turn waits this long for its pass, which then delays no relay and serves many."""
_HEAD_START_S = 0.005
"""Sending an order takes longer than relaying a turn, so the turns that a pass admits go first."""
_REST_FACTOR = 9
"""The loop rests this many times as long as a pass took, so that relaying keeps nine tenths of the core."""


class ControlLoop:
    def __init__(
        self,
        tracker: Tracker,
        policy: Policy,
        reader: StateReader,
        queue: IntentQueue,
        sender: Sender,
        metrics: Metrics,
    ) -> None:
        self._policy = policy
        self._reader = reader
        self._queue = queue
        self._sender = sender
        self._metrics = metrics
        self._wake = asyncio.Event()
        self._gathering: asyncio.TimerHandle | None = None
        self._waiters: dict[Turn, asyncio.Future[Verdict]] = {}
        self.tracker = tracker
        self.mode: Mode = "active"
        self.obstacle: Obstacle | None = None

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if self._gathering:
                self._gathering.cancel()
                self._gathering = None
            started = time.monotonic()
            next_deadline = self._pass(started)
            took_s = time.monotonic() - started
            self._metrics.policy_pass_seconds.observe(took_s)
            await asyncio.sleep(took_s * _REST_FACTOR)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_LONGEST_SLEEP_S, next_deadline - time.monotonic())):
                    await self._wake.wait()

    def _pass(self, now: float) -> float:
        self.tracker.review(now)
        view = self._view(now)
        decisions = self._policy.decide(view, self.tracker, self.tracker.take_ended(), now)
        for admission in decisions.gate.admissions:
            self._admit(admission, now)
        self.obstacle = decisions.gate.obstacle
        if self.mode == "active":
            self._queue.put_marks(decisions.marks, now)
            self._queue.put_hints(decisions.hints, now)
            if view is not None:
                self._queue.put_migrations(view.state.epoch, decisions.migrations, now)
            asyncio.get_running_loop().call_later(_HEAD_START_S, self._sender.wake)
        return decisions.gate.next_deadline

    def _view(self, now: float) -> EngineView | None:
        """What the policy decides from. None opens the gate."""
        return self._reader.fresh_view(now) if self.mode == "active" else None

    def wake(self) -> None:
        self._wake.set()

    def _wake_soon(self) -> None:
        self._gathering = self._gathering or asyncio.get_running_loop().call_later(_GATHER_S, self.wake)

    # Events from the engine and the operator

    def on_view(self, view: EngineView, is_new_contact: bool) -> None:
        self.tracker.reconcile(view.owned_tokens, time.monotonic())
        if is_new_contact:
            self.set_thresholds(self.thresholds)
        self.wake()

    @property
    def thresholds(self) -> Thresholds:
        return self._policy.settings.thresholds

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self._policy.settings.thresholds = thresholds
        self._queue.put_thresholds(thresholds, time.monotonic())
        self._sender.wake()

    def end_program(self, program_id: str) -> bool:
        self.wake()
        return self.tracker.end(program_id, time.monotonic())

    def dismiss_held(self, verdict: Verdict) -> int:
        waiters = [waiter for waiter in self._waiters.values() if not waiter.done()]
        for waiter in waiters:
            waiter.set_result(verdict)
        return len(waiters)

    # The life of a turn

    def try_admit(self, turn: Turn) -> bool:
        now = time.monotonic()
        if admission := self._policy.on_arrival(turn, self._view(now)):
            self._admit(admission, now)
            self._wake_soon()
        else:
            self.wake()
        return admission is not None

    async def hold(self, turn: Turn) -> Verdict:
        self._waiters[turn] = asyncio.get_running_loop().create_future()
        try:
            return await self._waiters[turn]
        finally:
            del self._waiters[turn]

    def first_token(self, turn: Turn) -> None:
        self.tracker.first_token(turn, time.monotonic())
        if self._waiters:
            self.wake()

    def finish(self, turn: Turn, outcome: Outcome | None) -> None:
        self.tracker.finish(turn, outcome, time.monotonic())
        if self._waiters:
            self.wake()
        else:
            self._wake_soon()

    def _admit(self, admission: Admission, now: float) -> None:
        turn = admission.turn
        waiter = self._waiters.get(turn)
        if waiter and waiter.done():
            # It was dismissed or its client left, and its handler has yet to close the accounts.
            return
        self.tracker.admit(turn, admission.missing_tokens, now)
        self._metrics.gate_wait_seconds.labels(admission.grounds).observe(now - turn.arrived_at)
        if waiter:
            waiter.set_result("admitted")
