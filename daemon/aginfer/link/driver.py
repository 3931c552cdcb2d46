"""Runs the control loop on asyncio, and hands its orders to the outbound queue."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from aginfer.link.queue import IntentQueue
from aginfer.link.sender import Sender
from aginfer.protocol import Thresholds
from aginfer.scheduler.gate import Admission
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.policy import Decisions, Policy
from aginfer.scheduler.view import EngineView

_HEAD_START_S = 0.005
"""Sending an order takes longer than relaying a turn, so the turns that a pass admits go first."""


class PassMeter(Protocol):
    def count_pass(self, took_s: float) -> None: ...

    def count_admission(self, admission: Admission, now: float) -> None: ...


class Driver:
    def __init__(self, policy: Policy, queue: IntentQueue, sender: Sender, metrics: PassMeter) -> None:
        self._queue = queue
        self._sender = sender
        self._metrics = metrics
        self._due: asyncio.Queue[Callable[[], object]] = asyncio.Queue()
        self.loop = ControlLoop(policy, self, self)

    async def run(self) -> None:
        """Passes run in this task, so that one that raises ends the daemon."""
        self.loop.wake()
        while True:
            (await self._due.get())()

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self.loop.policy.settings.thresholds = thresholds
        if self.loop.takes_orders:
            self._queue.put_thresholds(thresholds, self.time())
            self._sender.wake()

    def on_contact(self) -> None:
        self.set_thresholds(self.loop.policy.settings.thresholds)

    # The loop's clock

    def time(self) -> float:
        return time.monotonic()

    def call_later(self, delay_s: float, action: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_later(delay_s, self._due.put_nowait, action)

    # Its effects

    def on_pass(self, decisions: Decisions, view: EngineView | None, took_s: float) -> None:
        self._metrics.count_pass(took_s)
        if self.loop.view and not self.loop.takes_orders:
            self._sender.stand_down()
        elif self.loop.mode == "active" and self.loop.takes_orders:
            now = self.time()
            self._queue.put_marks(decisions.marks, now)
            self._queue.put_hints(decisions.hints, now)
            if view is not None:
                migrations = decisions.migrations
                # Such a reading can show demoted units as locked and still in HBM, and the plan then picks others too.
                if view.read_at < self._sender.demoted_at:
                    migrations = [each for each in migrations if "hbm" not in each.remove_tiers]
                self._queue.put_migrations(view.state.epoch, migrations, now)
            self.call_later(_HEAD_START_S, self._sender.wake)

    def on_admission(self, admission: Admission) -> None:
        self._metrics.count_admission(admission, self.time())
