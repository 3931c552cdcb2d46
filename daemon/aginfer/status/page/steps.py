"""What to do next. Each step answers a cause that was seen to cost output, or to make turns late."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from aginfer.protocol import CODEC_BITS, codec_gain
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Program, TrafficClass
from aginfer.scheduler.view import EngineView
from aginfer.status.history import CAUSES, Cause, Tally, Waits
from aginfer.status.memory import usage_by_tier
from aginfer.status.metrics import Metrics
from aginfer.status.page.estimates import Estimates
from aginfer.status.page.figures import (
    DAY_S,
    is_overloaded,
    is_wear_limit_reached,
    rebuild_share,
    wear_limit_bytes_per_day,
)
from aginfer.status.page.notices import MOST_NAMED, Notice, counted
from aginfer.status.page.programs import Census, readable_name

_Limit = Literal["memory", "gpu", "engine", "disk", "cap", "share", "keys"]
_LIMITS: dict[Cause, _Limit] = {
    "no_room": "memory",
    "swap_budget": "memory",
    "hbm_locked": "gpu",
    "prefill_backlog": "gpu",
    "engine_full": "gpu",
    "in_engine": "engine",
    "disk_read": "disk",
    "class_cap": "cap",
    "fair_share": "share",
}
"""The other causes pass by themselves."""
_COSTLY_SHARE = 0.1
"""Of a class's turns that are late, or of output that is lost."""
_HEAVY_WEAR_BYTES_PER_DAY = 2e12
"""What a 2 TB drive takes, if it is rated for one write a day."""
_WEAR_SAMPLE_S = 240
"""A shorter burst says little about a day."""

_BY_LIMIT: dict[_Limit, tuple[str, str]] = {
    "gpu": ("Add a replica, or run fewer agents", "wait for the GPU itself. A larger cache would help little."),
    "engine": (
        "Allow a longer wait, or use a faster engine",
        "pass the gate, and are late by the engine's own queue and prefill. Their `target_wait_s` may be out of reach.",
    ),
    "disk": ("Use a faster disk", "wait for their KV to be read. Repeat `--disk-dir` to use several drives."),
    "cap": ("Raise `max_running`", "are late because of their cap in the classes file."),
    "share": (
        "Raise the class's `weight`, or add a replica",
        "are late because their misses are spaced out, to leave GPU time for other classes and keys.",
    ),
    "keys": ("Add a replica", "are late because several keys compete, and the misses of each are spaced out."),
}


class Advice:
    """It goes by the last five minutes, so that steps do not come and go, but by nothing before the last outage."""

    def __init__(
        self,
        loop: ControlLoop,
        metrics: Metrics,
        recent: Tally,
        classes: Iterable[TrafficClass],
        estimates: Estimates | None,
        now: float,
    ) -> None:
        """`recent` is the sum of the history's steady slots."""
        self._loop = loop
        self._unknown = metrics.reuse.unknown(recent.totals)
        self._steady_s = metrics.history.steady_s
        self._recent = recent
        self._waits_s = metrics.waits_s(loop.tracker.held, now)
        self._estimates = estimates
        self._limits: dict[_Limit, list[str]] = defaultdict(list)
        """Each with the classes that suffer from it."""
        is_over = is_overloaded(loop, max(self._recent.load or 0.0, loop.load().ratio))
        for each in classes:
            if not each.is_batch and (limit := self._limit_of(each, is_over)):
                self._limits[limit].append(each.name)

    def _limit_of(self, traffic_class: TrafficClass, is_over: bool) -> _Limit | None:
        waited_s: dict[_Limit, float] = defaultdict(float)
        for cause in filter(_LIMITS.__contains__, CAUSES):
            if seconds := self._recent.waited_s.get((traffic_class.name, cause)):
                waited_s["gpu" if is_over and cause == "in_engine" else _LIMITS[cause]] += seconds
        limit = max(waited_s, key=waited_s.__getitem__, default=None)
        # A class's own cap or share is as the operator wanted it, for as long as the class is on time.
        if not (self._is_late(traffic_class) or (is_over and limit not in ("cap", "share"))):
            return None
        # A weight counts only against another class.
        return "keys" if limit == "share" and len(self._recent.waits) == 1 else limit

    def _is_late(self, traffic_class: TrafficClass) -> bool:
        waits = self._recent.waits.get(traffic_class.name, Waits())
        target_s = self._loop.policy.settings.target_s(traffic_class)
        is_late_now = max(self._waits_s.get(traffic_class.name, [0.0])) > target_s
        # Until a target has passed since an outage, every late turn has waited through that.
        return (is_late_now or waits.late_turns > _COSTLY_SHARE * waits.turns) and self._steady_s > target_s

    @property
    def _rebuilds_cost_output(self) -> bool:
        if self._estimates:
            return self._estimates.memory_gain > 1 + _COSTLY_SHARE
        is_in_trouble = bool(self._limits) or self._loop.mode == "observe"
        return is_in_trouble and rebuild_share(self._recent, self._loop.view) > _COSTLY_SHARE

    @property
    def _is_short_of_memory(self) -> bool:
        return "memory" in self._limits or self._rebuilds_cost_output

    def blames_template(self, census: Census) -> bool:
        """While KV is evicted, a few programs miss twice by chance. A template defeats most of them."""
        is_crowded = any(_LIMITS.get(cause) in ("memory", "gpu") for _, cause in self._recent.waited_s)
        return not (is_crowded or self._is_short_of_memory) or 2 * len(census.unreused) > census.active_programs

    def steps(self, census: Census) -> list[Notice]:
        """None while the engine cannot serve: the status says what to do, and nothing else can be judged."""
        if (view := self._loop.view) is None or not view.state.ready:
            return []
        remedy = self._unknown.get("recomputed_tokens")
        unknown = [Notice("Find out whether the cache thrashes", remedy)] if remedy else []
        for_capacity = self._for_capacity(view) if self._loop.mode == "active" else self._for_an_observer()
        return [*_for_a_fault(view), *unknown, *self._for_clients(census), *for_capacity, *self._for_wear(view)]

    def _for_clients(self, census: Census) -> Iterator[Notice]:
        if census.rewriting:
            detail = f"Turn after turn, the start of the prompt changes in {_some(census.rewriting)}"
            remedy = "so nothing is reused. Move whatever varies, such as the time, to the end."
            yield Notice("Fix a client that breaks its own prefix", f"{detail}, {remedy}")
        if census.unreused and self.blames_template(census):
            detail = f"The turns of {_some(census.unreused)} only append, yet the engine finds little of them cached."
            remedy = "It may rewrite earlier turns, as by dropping old reasoning."
            yield Notice("Check the chat template", f"{detail} {remedy}")

    def _for_an_observer(self) -> Iterator[Notice]:
        would_help = self._estimates.gain > 1 + _COSTLY_SHARE if self._estimates else self._rebuilds_cost_output
        if would_help:
            detail = "Agents evict one another's KV. `PUT /aginfer/mode` with `active` lets the gate limit that."
            yield Notice("Start scheduling", detail)

    def _for_capacity(self, view: EngineView) -> Iterator[Notice]:
        limits = dict(self._limits)
        # A GPU that is busy with rebuilds is a want of memory.
        of_the_gpu = limits.pop("gpu", []) if self._is_short_of_memory else []
        if self._is_short_of_memory and not view.disk_fault:
            yield from self._for_memory(view, limits.get("memory", []) + of_the_gpu)
        for limit, (title, detail) in _BY_LIMIT.items():
            if limit in limits:
                yield Notice(title, f"Turns of {_listed(limits[limit])} {detail}")

    def _for_memory(self, view: EngineView, class_names: list[str]) -> Iterator[Notice]:
        cause = f"Turns of {_listed(class_names)} wait for memory." if class_names else "Memory is the limit."
        if self._estimates and self._rebuilds_cost_output:
            cause += f" With no rebuilds, output would be about {self._estimates.memory_gain:.1f} times as much."
        title, remedy = self._more_memory(view)
        yield Notice(title, f"{cause} {remedy}")
        yield from _for_the_codec(view)

    def _more_memory(self, view: EngineView) -> tuple[str, str]:
        if view.state.support.level != "managed":
            return "Give the engine a larger cache", "Try FP8 KV or a larger host tier, or add a replica."
        if (disk := usage_by_tier(view).get("disk")) is None:
            return "Add a disk tier", "With `--disk-gb` on a fast local drive, KV is read back and not rebuilt."
        if is_wear_limit_reached(view, self._recent):
            more_bytes = self._recent.per_s("recomputed_tokens") * view.state.ranks[0].disk_bytes_per_token * DAY_S
            limit = f"The disk is at its limit of {_sized(wear_limit_bytes_per_day(view) or 0)} a day."
            buys = f" Up to {_sized(more_bytes)} a day more would replace the rebuilds with reads." * bool(more_bytes)
            remedy = "Raise `--disk-write-gb-per-day`, if the drive can take it."
            return "Allow the disk more writes", f"{limit}{buys} {remedy}"
        # The gate takes a disk for crowded well before it is full.
        if disk.pressure > self._loop.policy.settings.disk_share / 2:
            return "Give the disk tier more room", "It is too small for these agents. Raise `--disk-gb`."
        return "Give the cache more DRAM", "Raise SGLang's `--hicache-size`, or add a replica."

    def _for_wear(self, view: EngineView) -> Iterator[Notice]:
        day_bytes, is_limited = self._recent.per_s("disk_written_bytes") * DAY_S, wear_limit_bytes_per_day(view)
        if day_bytes > _HEAVY_WEAR_BYTES_PER_DAY and self._recent.seconds > _WEAR_SAMPLE_S and is_limited is None:
            detail = f"At this pace it writes {_sized(day_bytes)} a day."
            yield Notice("Limit the disk's wear", f"{detail} Set `--disk-write-gb-per-day` to the drive's rating.")


def _for_a_fault(view: EngineView) -> Iterator[Notice]:
    if view.disk_fault:
        detail = "Check that the folder of `--disk-dir` can be written, and that its drive has room and answers."
        yield Notice("Mend the disk tier", f"{detail} The engine then takes it up again by itself.")


def _for_the_codec(view: EngineView) -> Iterator[Notice]:
    support = view.state.support
    if support.codec == "exact":
        gain = codec_gain("q6") / codec_gain("exact")
        detail = f"`--kv-codec q6` holds {gain:.1f} times as much as the exact codec, and changes numbers a little."
        yield Notice("Consider a lossy codec", detail)
    elif support.codec not in CODEC_BITS:
        exact = f"By default, `aginfer engine` holds {codec_gain('exact'):.1f} times the 16-bit KV in the same DRAM"
        lossy = f"Over FP8 KV, `--kv-codec q4` holds {codec_gain('q4', 8):.1f} times as much, at a small loss."
        yield Notice("Use a KV codec", f"This engine has none. {exact}, with no number changed. {lossy}")


def _some(programs: list[Program]) -> str:
    name = readable_name(min(programs, key=lambda program: program.number).id).replace("`", "'")
    return f"`{name}` and {counted(len(programs) - 1, 'other program')}" if programs[1:] else f"`{name}`"


def _listed(class_names: list[str]) -> str:
    *names, last = (f"`{name}`" for name in class_names[:MOST_NAMED])
    if more := len(class_names[MOST_NAMED:]):
        names, last = [*names, last], f"{more:,} more"
    return f"the classes {', '.join(names)} and {last}" if names else f"the class {last}"


def _sized(size_bytes: float) -> str:
    size_gb = size_bytes / 1e9
    return f"{size_gb / 1000:,.1f} TB" if round(size_gb) >= 1000 else f"{size_gb:.3g} GB"
