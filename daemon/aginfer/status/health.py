"""Whether the daemon is well, what it does not know, and when it should stop trying."""

import time
from collections.abc import Callable

from aginfer.link.queue import IntentQueue
from aginfer.link.sender import Sender
from aginfer.scheduler.load import Load
from aginfer.scheduler.loop import ControlLoop
from aginfer.settings import Settings
from aginfer.status.reuse import UNTIMED, Reuse

_NO_ENGINE = "The engine does not answer."


def measured_load(loop: ControlLoop) -> Load | None:
    return loop.load() if loop.mode == "active" and loop.view else None


def level_fields(loop: ControlLoop) -> dict[str, str | None]:
    if loop.last_view is None:
        return {"level": None, "level_reason": None}
    return {"level": loop.support.level, "level_reason": loop.support.reason}


def unknown_figures(loop: ControlLoop, reuse: Reuse) -> dict[str, str]:
    """Each with why, or with what would make it known."""
    reuse.settle(loop)
    unknown = reuse.unknown(reuse.recent)
    if loop.last_view is None:
        unknown["level"] = _NO_ENGINE
    if loop.view is None:
        unknown["load"] = _NO_ENGINE
    elif loop.mode != "active":
        unknown["load"] = "It is not measured while observing. `PUT /aginfer/mode` with `active` starts that."
    if not loop.policy.costs.knows_prefill:
        unknown["gpu_seconds"] = UNTIMED
    return unknown


class Health:
    def __init__(
        self,
        settings: Settings,
        loop: ControlLoop,
        queue: IntentQueue,
        sender: Sender,
        reuse: Reuse,
        classes_fault: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._settings = settings
        self._loop = loop
        self._queue = queue
        self._sender = sender
        self._reuse = reuse
        self._classes_fault = classes_fault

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
        failures, load = self._sender.consecutive_failures, measured_load(self._loop)
        disk_fault = view.disk_fault if (view := self._loop.view) else None
        classes_fault = self._classes_fault()
        return {
            "status": "ok" if self.engine_ready and not (failures or disk_fault or classes_fault) else "degraded",
            **level_fields(self._loop),
            "disk_fault": disk_fault,
            "classes_fault": classes_fault,
            "state": "unknown" if load is None else "overloaded" if load.ratio > 1 else "normal",
            "load": load and round(load.ratio, 3),
            "expected_wait_s": load and round(load.expected_wait_s, 1),
            "outbound_consecutive_failures": failures,
            "outbound_oldest_age_ms": round(self.oldest_age_s * 1000),
            "unknown": unknown_figures(self._loop, self._reuse),
        }
