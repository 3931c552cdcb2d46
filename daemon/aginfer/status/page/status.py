"""Whether all is well, and if not, why. Whatever makes /health `degraded` or /ready 503 is named here."""

from collections.abc import Iterable, Iterator
from typing import get_args

import httpx

from aginfer.link.reader import Mismatch, StateReader
from aginfer.link.sender import Sender
from aginfer.scheduler.classes import TrafficClass
from aginfer.scheduler.loop import ControlLoop
from aginfer.status.page.notice import Notice, Tone, counted
from aginfer.status.page.sampler import waits_by_class
from aginfer.telemetry.history import SPANS_S, History, Tally
from aginfer.telemetry.metrics import is_late

_BUSY_AFTER_S = 3.0
_HUNG_AFTER_S = 120.0
"""The engine answers between steps, and no step takes this long."""
_RECENT_S = 60
_FAILING_SHARE = 0.1
_BROKEN_SHARE = 0.5


class Status:
    def __init__(self, loop: ControlLoop, reader: StateReader, sender: Sender, history: History) -> None:
        self._loop = loop
        self._reader = reader
        self._sender = sender
        self._history = history

    def notices(self, classes: Iterable[TrafficClass], now: float) -> list[Notice]:
        """The worst first. There is always one."""
        link = self._of_the_engine(now) or self._of_the_orders()
        found = filter(None, (link, self._of_the_turns(), self._of_the_disk(), *self._of_the_line(classes, now)))
        return sorted(found, key=lambda notice: get_args(Tone).index(notice.tone)) or [self._all_is_well()]

    def _all_is_well(self) -> Notice:
        if self._loop.mode == "observe":
            return Notice("Observing", "The engine answers. Turns are relayed, and nothing is held or moved.", "good")
        return Notice("Healthy", "The engine answers, and no turn is waiting past its target.", "good")

    def _of_the_engine(self, now: float) -> Notice | None:
        loop, error = self._loop, self._reader.error
        if isinstance(error, Mismatch):
            return Notice("The daemon cannot work with this engine", f"The engine {error}.", "bad")
        if (last := loop.last_view) is None:
            detail = "It has not answered yet. Loading a model can take minutes: its log says how far it is."
            return Notice("Waiting for the engine", f"{detail} If it is up, check `--engine-url`.")
        silent_s, turns = now - last.read_at, len(loop.tracker.in_engine)
        # A connection that is taken and then not answered is how a long step looks from here.
        is_listening = error is None or isinstance(error, httpx.ReadTimeout)
        if is_listening and turns and _BUSY_AFTER_S < silent_s < _HUNG_AFTER_S:
            detail = f"The engine has {counted(turns, 'turn')} to work on, and last reported {silent_s:.0f} s ago."
            meanwhile = "" if loop.view else " Until it does, turns are relayed unscheduled and `/ready` gives 503."
            return Notice("Busy", f"{detail} It reports between steps, and a prefill step can be slow.{meanwhile}")
        if loop.view is None:
            detail = f"It {_symptom(error)}, and last reported {silent_s:.0f} s ago. Turns are relayed unscheduled."
            return Notice("The engine is not answering", f"{detail} Read its log, or run `aginfer doctor`.", "bad")
        if not last.state.ready:
            detail = "It says that it cannot serve, so `/ready` gives 503. It may be warming up, paused or stopping."
            return Notice("The engine is not ready", detail, "bad")
        return None

    def _of_the_orders(self) -> Notice | None:
        if not (failures := self._sender.consecutive_failures):
            return None
        latest = self._sender.recent_errors[-1]
        detail = f"{counted(failures, 'failure')} in a row, the latest on `{latest['endpoint']}`: {latest['error']}."
        return Notice("The engine is not taking orders", f"{detail} If this goes on, the daemon exits.")

    def _of_the_turns(self) -> Notice | None:
        """Failures do not lapse just because their clients have stopped trying."""
        tally = self._history.latest(_RECENT_S)
        if not _finished_turns(tally):
            tally = self._history.latest(SPANS_S[0])
        failed, finished = sum(tally.failures.values()), _finished_turns(tally)
        if failed <= _FAILING_SHARE * finished:
            return None
        cause = max(tally.failures, key=tally.failures.__getitem__)
        detail = f"{failed:,.0f} of {counted(finished, 'turn')} failed in the last {tally.seconds:.0f} s"
        tone: Tone = "bad" if failed >= _BROKEN_SHARE * finished else "warning"
        return Notice("Turns are failing", f"{detail}{', most often' * (len(tally.failures) > 1)}: {cause}.", tone)

    def _of_the_disk(self) -> Notice | None:
        if not (fault := self._loop.view and self._loop.view.disk_fault):
            return None
        return Notice(
            "The disk tier is out of use", f"The engine says: {fault}. Until it is back, KV on it is rebuilt."
        )

    def _of_the_line(self, classes: Iterable[TrafficClass], now: float) -> Iterator[Notice]:
        loop = self._loop
        if (load := loop.load()).ratio > 1:
            detail = f"Demand is {load.ratio:.2f} times what can be carried within the target wait."
            wait = f" A cold turn can expect to wait {load.expected_wait_s:.0f} s." if load.expected_wait_s >= 1 else ""
            yield Notice("Overloaded", detail + wait)
        waits_s = waits_by_class(loop.tracker.held, now)
        late = [
            f"a turn of `{each.name}` has waited {wait_s:.0f} s, against a target of {target_s:g} s"
            for each in classes
            if is_late(wait_s := max(waits_s.get(each.name, [0])), target_s := loop.policy.settings.target_s(each))
        ]
        if late:
            yield Notice("Waits are over target", f"At the gate, {'; '.join(late)}.")


def _finished_turns(tally: Tally) -> float:
    return tally.totals["served_turns"] + sum(tally.failures.values())


def _symptom(error: httpx.HTTPError | None) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"gives status {error.response.status_code}"
    return "is silent" if error is None or isinstance(error, httpx.TimeoutException) else "cannot be reached"
