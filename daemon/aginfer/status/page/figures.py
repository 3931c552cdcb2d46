"""The page's figures over one span of the history, each with a series that has a point for every slot."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import get_args

from aginfer.protocol import Tier
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.view import EngineView
from aginfer.status.health import measured_load
from aginfer.status.history import CAUSES, RATE_S, SLOTS, SPANS_S, Cause, History, Layer, Tally, Total
from aginfer.status.memory import hits_by_rank, is_allowance_spent, layers_by_tier, usage_by_tier
from aginfer.status.metrics import Metrics
from aginfer.status.reuse import recomputed_share
from aginfer.status.slices import sliced

DAY_S = 86_400
_BINDING_SHARE = 0.1
_SLICE = 1000
"""Figures of one class in one slot that are gone through before the event loop gets a turn."""

_Figure = dict[str, object]


async def summed(slots: Sequence[Tally]) -> Tally:
    """There may be a thousand classes in every slot, so the work is done in slices."""
    whole = Tally()
    async for slot in sliced(slots, _SLICE, lambda slot: len(slot.waits)):
        whole.add(slot)
    return whole


def detailed_span_s(history: History, span_s: int) -> int:
    """A young daemon's whole history is in a shorter span too, and in more detail."""
    return min([span_s, *(each for each in SPANS_S if history.age_s <= each)])


def is_overloaded(loop: ControlLoop, ratio: float | None) -> bool:
    """A batch fills the line on purpose, so while one does, only the other classes' waits tell of trouble."""
    return (ratio or 0.0) > 1 and not any(turn.terms.traffic_class.is_batch for turn in loop.tracker.held)


def top_cause(tally: Tally, class_name: str) -> Cause | None:
    """That of most of a class's waiting."""
    waited_s = {cause: tally.waited_s.get((class_name, cause), 0.0) for cause in CAUSES}
    return max(waited_s, key=waited_s.__getitem__) if any(waited_s.values()) else None


def wear_limit_bytes_per_day(view: EngineView) -> float | None:
    limits = [limit for rank in view.state.ranks if (limit := rank.disk_limit_bytes_per_day) is not None]
    return sum(limits) if limits else None


def rebuild_share(tally: Tally, view: EngineView | None) -> float:
    return min(1.0, tally.per_s("rebuild_s") / (len(view.state.ranks) if view else 1))


def is_wear_limit_reached(view: EngineView, tally: Tally) -> bool:
    """The allowance is saved up and then spent at once, so one reading can miss a limit that binds."""
    return is_allowance_spent(view) or tally.per_s("allowance_spent_s") > _BINDING_SHARE


class Figures:
    def __init__(self, loop: ControlLoop, metrics: Metrics, span_s: int, slots: list[Tally], whole: Tally) -> None:
        """`whole` is the sum of the span's `slots`."""
        self._loop = loop
        self._view = loop.last_view
        self._span_s = span_s
        self._slots = slots
        self._whole = whole
        self._metrics = metrics
        self._unknown = metrics.reuse.unknown(self._whole.totals)

    @property
    def seconds(self) -> float:
        return self._whole.seconds

    def load(self) -> _Figure:
        load = measured_load(self._loop)
        return {
            "ratio": load and load.ratio,
            "is_overloaded": is_overloaded(self._loop, load.ratio if load else None),
            "expected_wait_s": load and load.expected_wait_s,
            "running_turns": len(self._loop.tracker.in_engine),
            "held_turns": len(self._loop.tracker.held),
            "peak": self._whole.peaks["load_s"],
            "series": self._series(lambda slot: slot.peaks.get("load_s")),
        }

    def throughput(self) -> _Figure:
        """Replies count exactly. If some give no usage, the engine's decode steps are the better count."""
        totals = self._whole.totals
        source: Total = "decoded_tokens" if totals["uncounted_turns"] and totals["decoded_tokens"] else "output_tokens"
        unknown = self._unknown.get(source)
        return {
            "tokens_per_s": None if unknown else self._whole.per_s(source),
            "unknown": unknown,
            "turns": totals["served_turns"],
            "uncounted_turns": totals["uncounted_turns"] * (source == "output_tokens"),
            "peak": None if unknown else self._whole.peaks[source],
            "series": [] if unknown else self._rates(source),
        }

    def rebuilds(self) -> _Figure:
        totals, unknown = self._whole.totals, self._unknown.get("rebuild_seconds")
        is_known = bool(totals["served_turns"]) and not unknown
        ranks = len(self._view.state.ranks) if self._view else 1
        return {
            "share": rebuild_share(self._whole, self._view) if is_known else None,
            "seconds": totals["rebuild_s"] if is_known else None,
            "token_share": None if "recomputed_tokens" in self._unknown else recomputed_share(totals),
            "unknown": unknown,
            "peak": min(1.0, self._whole.peaks["rebuild_s"] / ranks) if is_known else None,
            "series": [min(1.0, rate) for rate in self._rates("rebuild_s", 1 / ranks)] if is_known else [],
        }

    def wear(self) -> _Figure | None:
        view = self._view
        if view is None or not (view.disk_fault or "disk" in usage_by_tier(view)):
            return None
        return {
            "bytes_per_day": self._whole.per_s("disk_written_bytes") * DAY_S,
            "written_bytes": sum(rank.disk_written_bytes for rank in view.state.ranks),
            "limit_bytes_per_day": wear_limit_bytes_per_day(view),
            "is_limit_reached": is_wear_limit_reached(view, self._whole),
            "peak": self._whole.peaks["disk_written_bytes"] * DAY_S,
            "series": self._rates("disk_written_bytes", DAY_S),
        }

    async def classes(self, classes: Iterable[TrafficClass], now: float) -> list[_Figure]:
        held = Counter(turn.terms.traffic_class.name for turn in self._loop.tracker.held)
        waits_s = self._metrics.waits_s(self._loop.tracker.held, now)
        return [
            self._class(each, held[each.name], waits_s.get(each.name, []))
            async for each in sliced(list(classes), _SLICE // SLOTS)
        ]

    def _class(self, traffic_class: TrafficClass, held: int, waits_s: list[float]) -> _Figure:
        name, target_s = traffic_class.name, self._loop.policy.settings.target_s(traffic_class)
        waits = self._whole.waits[name]
        longest_s = max([waits.longest_s, *waits_s])
        return {
            "name": name,
            "target_s": target_s,
            "held": held,
            "mean_s": waits.gate_s / waits.admissions if waits.admissions else None,
            "on_time_share": 1 - waits.late_turns / waits.turns if waits.turns else None,
            "first_token_s": waits.first_token_s / waits.streams if waits.streams else None,
            "longest_s": longest_s,
            "is_late": longest_s > target_s and not traffic_class.is_batch,
            "cause": top_cause(self._whole, name),
            "series": self._series(lambda slot: slot.waits[name].longest_s if name in slot.waits else 0.0),
        }

    def tiers(self) -> list[_Figure]:
        prompt_tokens = self._whole.totals["engine_prompt_tokens"]
        is_told = self._view and any(each.by_tier for each in hits_by_rank(self._view, self._metrics.reuse))
        return [
            {
                "name": tier,
                "tokens": layers,
                "hit_share": self._whole.hit_tokens[tier] / prompt_tokens if prompt_tokens and is_told else None,
                "are_hits_known": bool(is_told),
                "series": {layer: self._shares(tier, layer) for layer in get_args(Layer) if layer != "capacity"},
            }
            for tier, layers in (layers_by_tier(self._loop, self._view) if self._view else {}).items()
        ]

    def _shares(self, tier: Tier, layer: Layer) -> list[float | None]:
        def share(slot: Tally) -> float | None:
            capacity = slot.token_s.get((tier, "capacity"))
            return slot.token_s[tier, layer] / capacity if capacity else None

        return self._series(share)

    def _series(self, value_of: Callable[[Tally], float | None]) -> list[float | None]:
        """None where nothing is known."""
        return [value and round(value, 3) for value in map(value_of, self._slots)]

    def _rates(self, total: Total, scale: float = 1.0) -> list[float]:
        amounts, seconds = [slot.totals[total] for slot in self._slots], [slot.seconds for slot in self._slots]
        width = math.ceil(RATE_S * SLOTS / self._span_s)
        windows = (slice(max(0, end - width), end) for end in range(1, len(amounts) + 1))
        return [round(scale * sum(amounts[window]) / sum(seconds[window]), 3) for window in windows]
