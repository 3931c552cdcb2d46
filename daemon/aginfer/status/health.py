"""Whether the daemon is well, and when it should stop trying."""

import time

from aginfer.link.queue import IntentQueue
from aginfer.link.sender import Sender
from aginfer.scheduler.loop import ControlLoop
from aginfer.settings import Settings


class Health:
    def __init__(self, settings: Settings, loop: ControlLoop, queue: IntentQueue, sender: Sender) -> None:
        self._settings = settings
        self._loop = loop
        self._queue = queue
        self._sender = sender

    @property
    def engine_ready(self) -> bool:
        view = self._loop.view
        return view is not None and view.state.ready

    @property
    def oldest_age_s(self) -> float:
        now = time.monotonic()
        self._queue.expire(now)
        return self._queue.oldest_age_s(now)

    @property
    def failure_is_sustained(self) -> bool:
        """Many failures alone may be a burst, and old work alone may be one slow answer."""
        return (
            self._sender.consecutive_failures >= self._settings.sustained_escalate_fails
            and self.oldest_age_s >= self._settings.sustained_escalate_age_s
        )

    def report(self) -> dict[str, object]:
        failures, load = self._sender.consecutive_failures, self._loop.load()
        disk_fault = view.disk_fault if (view := self._loop.view) else None
        return {
            "status": "ok" if self.engine_ready and not failures and not disk_fault else "degraded",
            "level": self._loop.support.level,
            "level_reason": self._loop.support.reason,
            "disk_fault": disk_fault,
            "state": "overloaded" if load.ratio > 1 else "normal",
            "load": round(load.ratio, 3),
            "expected_wait_s": round(load.expected_wait_s, 1),
            "outbound_consecutive_failures": failures,
            "outbound_oldest_age_ms": round(self.oldest_age_s * 1000),
        }
