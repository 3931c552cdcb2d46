"""What the page says in words: whether all is well, and if not, why, and what to do next."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

import httpx
from msgspec import Struct

from aginfer.link.reader import Mismatch, StateReader
from aginfer.link.sender import Sender
from aginfer.scheduler.gate import Obstacle
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Program, TrafficClass
from aginfer.scheduler.view import EngineView
from aginfer.status.health import measured_load
from aginfer.status.history import SPANS_S, Tally
from aginfer.status.memory import usage_by_tier
from aginfer.status.metrics import Metrics
from aginfer.status.page.figures import DAY_S, HEAVY_WEAR_BYTES_PER_DAY, is_wear_limit_reached, rebuild_share
from aginfer.status.page.programs import Census, readable_name

Tone = Literal["bad", "warning", "good"]
_BUSY_AFTER_S = 3.0
_HUNG_AFTER_S = 120.0
"""The engine answers between steps, and no step takes this long."""
_RECENT_S = 60
_FAILING_SHARE = 0.1
_BROKEN_SHARE = 0.5
_Limit = Literal["memory", "gpu", "disk", "cap"]
_LIMITS: dict[Obstacle, _Limit] = {
    "no_room": "memory",
    "swap_budget": "memory",
    "hbm_locked": "gpu",
    "prefill_backlog": "gpu",
    "engine_full": "gpu",
    "disk_read": "disk",
    "class_cap": "cap",
}
"""The other obstacles say only that someone else goes first."""
_COSTLY_SHARE = 0.1
"""Of turns that are late, or of GPU time that goes to rebuilds."""
_FULL_SHARE = 0.9
_WEAR_SAMPLE_S = 240
"""A shorter burst says little about a day."""


class Notice(Struct, frozen=True):
    """Something that the page tells the operator. Text between backticks is shown as code."""

    title: str
    detail: str
    tone: Tone = "warning"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


class Status:
    """Whatever makes /health `degraded` or /ready 503 is named here."""

    def __init__(self, loop: ControlLoop, reader: StateReader, sender: Sender, metrics: Metrics) -> None:
        self._loop = loop
        self._reader = reader
        self._sender = sender
        self._metrics = metrics
        self._history = metrics.history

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
        if (load := measured_load(loop)) and load.ratio > 1:
            detail = f"Demand is {load.ratio:.2f} times what can be carried within the target wait."
            wait = f" A cold turn can expect to wait {load.expected_wait_s:.0f} s." if load.expected_wait_s >= 1 else ""
            yield Notice("Overloaded", detail + wait)
        waits_s = self._metrics.waits_s(loop.tracker.held, now)
        late = [
            f"a turn of `{each.name}` has waited {wait_s:.0f} s, against a target of {target_s:g} s"
            for each in classes
            if (wait_s := max(waits_s.get(each.name, [0]))) > (target_s := loop.policy.settings.target_s(each))
        ]
        if late:
            yield Notice("Waits are over target", f"For its first token, {'; '.join(late)}.")


def _finished_turns(tally: Tally) -> float:
    return tally.totals["served_turns"] + sum(tally.failures.values())


def _symptom(error: httpx.HTTPError | None) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"gives status {error.response.status_code}"
    return "is silent" if error is None or isinstance(error, httpx.TimeoutException) else "cannot be reached"


_CODEC = Notice(
    "Use a KV codec",
    "`--kv-codec q6` lets DRAM and the disk hold 2.5 times as much, at a small loss. Over FP8 KV, use `q4`.",
)
_ADD_DISK = Notice("Add a disk tier", "With `--disk-gb` on a fast local drive, KV is read back and not rebuilt.")
_LARGER_DISK = Notice("Give the disk tier more room", "It is full, so KV is dropped and rebuilt. Raise `--disk-gb`.")
_MORE_WEAR = Notice(
    "Allow the disk more writes",
    "It has written all that `--disk-write-gb-per-day` allows, so KV is rebuilt. Raise that, if the drive can take it.",
)
_MORE_DRAM = Notice(
    "Give the cache more DRAM", "Memory is the limit. Raise SGLang's `--hicache-size`, or add a replica."
)
_LARGER_CACHE = Notice(
    "Give the engine a larger cache",
    "Memory is the limit. Try FP8 KV or a host tier. At the `managed` level, a codec and a disk tier would help too.",
)
_BY_LIMIT: dict[_Limit, Notice] = {
    "gpu": Notice(
        "Add a replica, or run fewer agents", "Turns wait for the GPU itself. A larger cache would not help."
    ),
    "disk": Notice("Use a faster disk", "Turns wait for their KV to be read."),
    "cap": Notice("Raise `max_running`", "Turns wait because their class is at its cap in the classes file."),
}


def next_steps(loop: ControlLoop, metrics: Metrics, census: Census) -> list[Notice]:
    """They go by the last five minutes, so that they do not come and go."""
    if (view := loop.last_view) is None:
        return []
    recent = metrics.history.latest(SPANS_S[0])
    remedy = metrics.reuse.unknown(recent.totals).get("recomputed_tokens")
    unknown = [Notice("Find out whether the cache thrashes", remedy)] if remedy else []
    return [*unknown, *_for_clients(census), *_for_capacity(loop, view, recent), *_for_wear(view, recent)]


def _for_clients(census: Census) -> Iterator[Notice]:
    if census.rewriting:
        detail = f"Turn after turn, the start of the prompt changes in {_some(census.rewriting)}, so nothing is reused."
        yield Notice(
            "Fix a client that breaks its own prefix", f"{detail} Move whatever varies, such as the time, to the end."
        )
    if census.unreused:
        detail = f"The turns of {_some(census.unreused)} only append, yet the engine finds little of them cached."
        yield Notice("Check the chat template", f"{detail} It may rewrite earlier turns, as by dropping old reasoning.")


def _some(programs: list[Program]) -> str:
    name = readable_name(min(programs, key=lambda program: program.number).id).replace("`", "'")
    return f"`{name}` and {counted(len(programs) - 1, 'other program')}" if programs[1:] else f"`{name}`"


def _for_capacity(loop: ControlLoop, view: EngineView, recent: Tally) -> Iterator[Notice]:
    is_rebuilding = rebuild_share(recent, view) > _COSTLY_SHARE
    if loop.mode == "observe":
        if is_rebuilding:
            detail = "Agents evict one another's KV. `PUT /aginfer/mode` with `active` lets the gate limit that."
            yield Notice("Start scheduling", detail)
        return
    is_late = any(waits.late_turns > _COSTLY_SHARE * waits.turns for waits in recent.waits.values())
    if not (is_rebuilding or is_late or max(recent.load or 0, loop.load().ratio) > 1):
        return
    held_s: dict[_Limit, float] = defaultdict(float)
    for obstacle in recent.held_s.keys() & _LIMITS.keys():
        held_s[_LIMITS[obstacle]] += recent.held_s[obstacle]
    limit = max(held_s, key=held_s.__getitem__, default=None)
    if limit == "memory" or is_rebuilding:
        yield from _for_memory(view)
    elif limit:
        yield _BY_LIMIT[limit]
    is_for_want_of_bytes = is_rebuilding or limit in ("memory", "disk")
    if is_for_want_of_bytes and view.state.support.level == "managed" and view.state.codec == "none":
        yield _CODEC


def _for_memory(view: EngineView) -> Iterator[Notice]:
    if view.state.support.level != "managed":
        yield _LARGER_CACHE
    elif (disk := usage_by_tier(view).get("disk")) is None:
        yield _ADD_DISK
    elif is_wear_limit_reached(view):
        yield _MORE_WEAR
    else:
        yield _LARGER_DISK if disk.used_tokens > _FULL_SHARE * disk.capacity_tokens else _MORE_DRAM


def _for_wear(view: EngineView, recent: Tally) -> Iterator[Notice]:
    day_bytes = recent.per_s("disk_written_bytes") * DAY_S
    is_limited = any(rank.disk_allowance_tokens is not None for rank in view.state.ranks)
    if day_bytes > HEAVY_WEAR_BYTES_PER_DAY and recent.seconds > _WEAR_SAMPLE_S and not is_limited:
        detail = f"At this pace it writes {day_bytes / 1e12:.1f} TB a day."
        yield Notice("Limit the disk's wear", f"{detail} Set `--disk-write-gb-per-day` to the drive's rating.")
