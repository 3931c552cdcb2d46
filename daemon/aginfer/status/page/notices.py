"""Whether all is well, in words, and if not, what is wrong."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, get_args

import httpx
from msgspec import Struct

from aginfer.link.reader import Mismatch, StateReader
from aginfer.link.sender import Sender
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import TrafficClass
from aginfer.status.health import measured_load
from aginfer.status.history import Tally
from aginfer.status.metrics import Metrics
from aginfer.status.page.figures import is_overloaded

Tone = Literal["bad", "warning", "good"]
_BUSY_AFTER_S = 3.0
_HUNG_AFTER_S = 120.0
"""The engine answers between steps, and no step takes this long."""
_RECENT_TURNS = 20
_FAILING_SHARE = 0.1
_BROKEN_SHARE = 0.5
MOST_NAMED = 3
"""Classes in one notice."""


class Notice(Struct, frozen=True):
    """Something that the page tells the operator. Text between backticks is shown as code."""

    title: str
    detail: str
    tone: Tone = "warning"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


class Status:
    """Whatever makes /health `degraded` is named here."""

    def __init__(
        self,
        loop: ControlLoop,
        reader: StateReader,
        sender: Sender,
        metrics: Metrics,
        classes_fault: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._classes_fault = classes_fault
        self._loop = loop
        self._reader = reader
        self._sender = sender
        self._metrics = metrics
        self._history = metrics.history

    def notices(self, classes: Iterable[TrafficClass], now: float) -> list[Notice]:
        """The worst first. There is always one."""
        link = self._of_the_engine(now) or self._of_the_orders()
        faults = link, *self._of_the_turns(), self._of_the_disk(), self._of_the_classes_file()
        found = filter(None, (*faults, *self._of_the_line(classes, now)))
        return sorted(found, key=lambda notice: get_args(Tone).index(notice.tone)) or [self._all_is_well()]

    def _all_is_well(self) -> Notice:
        if self._loop.mode == "observe":
            return Notice("Observing", "The engine answers. Turns are relayed, and nothing is held or moved.", "good")
        has_batch = any(turn.terms.traffic_class.is_batch for turn in self._loop.tracker.held)
        waits = "only batch work waits for long" if has_batch else "no turn is waiting past its target"
        return Notice("Healthy", f"The engine answers, and {waits}.", "good")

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

    def _of_the_turns(self) -> Iterator[Notice]:
        """By the latest turns. So failures end when others are served, or with the outage that caused them."""
        tally = Tally()
        for slot in self._history.steady_slots():
            if _ended_turns(tally) < _RECENT_TURNS:
                tally.add(Tally(totals=slot.totals, failures=slot.failures))
        failed, left, ended = sum(tally.failures.values()), tally.totals["abandoned_turns"], _ended_turns(tally)
        if failed > _FAILING_SHARE * ended:
            cause = max(tally.failures, key=tally.failures.__getitem__)
            detail = f"{failed:,.0f} of the latest {counted(ended, 'turn')} failed"
            tone: Tone = "bad" if failed >= _BROKEN_SHARE * ended else "warning"
            yield Notice("Turns are failing", f"{detail}{', most often' * (len(tally.failures) > 1)}: {cause}.", tone)
        # Clients that stop for good, as when a benchmark ends, leave nobody behind.
        if left > _FAILING_SHARE * ended and (self._loop.tracker.held or self._loop.tracker.in_engine):
            detail = f"In {left:,.0f} of the latest {counted(ended, 'turn')}, the client left before any reply."
            yield Notice("Clients are giving up", f"{detail} Their timeouts may be shorter than their waits.")

    def _of_the_disk(self) -> Notice | None:
        if not (fault := self._loop.view and self._loop.view.disk_fault):
            return None
        return Notice(
            "The disk tier is out of use", f"The engine says: {fault}. Until it is back, KV on it is rebuilt."
        )

    def _of_the_classes_file(self) -> Notice | None:
        if not (fault := self._classes_fault()):
            return None
        return Notice("The classes file cannot be used", f"{fault}. The old classes stay until it is mended.")

    def _of_the_line(self, classes: Iterable[TrafficClass], now: float) -> Iterator[Notice]:
        loop = self._loop
        if (load := measured_load(loop)) and is_overloaded(loop, load.ratio):
            detail = f"Demand is {load.ratio:.2f} times what can be carried within the target wait."
            wait = f" A cold turn can expect to wait {load.expected_wait_s:.0f} s." if load.expected_wait_s >= 1 else ""
            yield Notice("Overloaded", detail + wait)
        waits_s = self._metrics.waits_s(loop.tracker.held, now)
        late = [
            (
                wait_s - target_s,
                f"a turn of `{each.name}` has waited {wait_s:.0f} s, against a target of {target_s:g} s",
            )
            for each in classes
            if not each.is_batch
            and (wait_s := max(waits_s.get(each.name, [0]))) > (target_s := loop.policy.settings.target_s(each))
        ]
        if late:
            named = "; ".join(text for _, text in heapq.nlargest(MOST_NAMED, late))
            more = len(late[MOST_NAMED:])
            others = f" Turns of {more:,} more {'class' if more == 1 else 'classes'} are late too." * bool(more)
            yield Notice("Waits are over target", f"For its first token, {named}.{others}")


def _ended_turns(tally: Tally) -> float:
    return tally.totals["served_turns"] + tally.totals["abandoned_turns"] + sum(tally.failures.values())


def _symptom(error: httpx.HTTPError | None) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"gives status {error.response.status_code}"
    return "is silent" if error is None or isinstance(error, httpx.TimeoutException) else "cannot be reached"
