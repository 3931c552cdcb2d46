"""Whether the daemon is well, and when it should stop trying."""

import time

from aginfer.control.reader import StateReader
from aginfer.outbound.queue import IntentQueue
from aginfer.outbound.sender import Sender
from aginfer.settings import Settings


class Health:
    def __init__(self, settings: Settings, reader: StateReader, queue: IntentQueue, sender: Sender) -> None:
        self._settings = settings
        self._reader = reader
        self._queue = queue
        self._sender = sender

    @property
    def engine_ready(self) -> bool:
        view = self._reader.fresh_view(time.monotonic())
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
        failures = self._sender.consecutive_failures
        return {
            "status": "ok" if self.engine_ready and not failures else "degraded",
            "outbound_consecutive_failures": failures,
            "outbound_oldest_age_ms": round(self.oldest_age_s * 1000),
        }
