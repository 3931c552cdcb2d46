"""The page's figures over one span of the history, each with a series that has a point for every slot."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import get_args

from aginfer.protocol import Tier
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.view import EngineView
from aginfer.status.health import measured_load
from aginfer.status.history import Layer, Tally, Total
from aginfer.status.memory import hits_by_rank, layers_by_tier, usage_by_tier
from aginfer.status.metrics import Metrics
from aginfer.status.reuse import recomputed_share

DAY_S = 86_400
HEAVY_WEAR_BYTES_PER_DAY = 2e12
"""What a 2 TB drive takes, if it is rated for one write a day."""
_SMOOTHING_SLOTS = 5
"""A turn's tokens and rebuild are counted when it ends, so one slot's rate is mostly noise."""

_Figure = dict[str, object]


def rebuild_share(tally: Tally, view: EngineView | None) -> float:
    return min(1.0, tally.per_s("rebuild_s") / (len(view.state.ranks) if view else 1))


def is_wear_limit_reached(view: EngineView) -> bool:
    """Whether what may be written now would not cover an average program."""
    mean_tokens = sum(view.owned_tokens.values()) / max(1, len(view.owned_tokens))
    allowances = (rank.disk_allowance_tokens for rank in view.state.ranks)
    return any(tokens is not None and tokens <= mean_tokens for tokens in allowances)


class Figures:
    def __init__(self, loop: ControlLoop, metrics: Metrics, span_s: int) -> None:
        self._loop = loop
        self._view = loop.last_view
        self._slots = list(metrics.history.slots[span_s])
        self._whole = Tally.of(self._slots)
        self._metrics = metrics
        self._unknown = metrics.reuse.unknown(self._whole.totals)

    def load(self) -> _Figure:
        load, gates = measured_load(self._loop), self._loop.policy.gates
        return {
            "ratio": load and load.ratio,
            "expected_wait_s": load and load.expected_wait_s,
            "active_contexts": sum(len(gate.snapshot.working_set) for gate in gates),
            "held_turns": len(self._loop.tracker.held),
            "series": self._series(lambda slot: slot.load),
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
            "series": [min(1.0, rate) for rate in self._rates("rebuild_s", 1 / ranks)] if is_known else [],
        }

    def wear(self) -> _Figure | None:
        view = self._view
        if view is None or not (view.disk_fault or "disk" in usage_by_tier(view)):
            return None
        return {
            "bytes_per_day": self._whole.per_s("disk_written_bytes") * DAY_S,
            "written_bytes": sum(rank.disk_written_bytes for rank in view.state.ranks),
            "has_limit": any(rank.disk_allowance_tokens is not None for rank in view.state.ranks),
            "is_limit_reached": is_wear_limit_reached(view),
            "series": self._rates("disk_written_bytes", DAY_S),
        }

    def classes(self, classes: Iterable[TrafficClass], now: float) -> list[_Figure]:
        held = Counter(turn.terms.traffic_class.name for turn in self._loop.tracker.held)
        waits_s = self._metrics.waits_s(self._loop.tracker.held, now)
        return [self._class(each, held[each.name], waits_s.get(each.name, [])) for each in classes]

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
            "is_late": longest_s > target_s,
            "series": self._series(lambda slot: slot.waits[name].longest_s if name in slot.waits else 0.0),
        }

    def obstacles(self) -> dict[str, float]:
        """The share of all waiting that each caused."""
        held_s = self._whole.held_s
        return {name: held_s[name] / sum(held_s.values()) for name in sorted(held_s, key=lambda name: -held_s[name])}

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
        windows = (slice(max(0, end - _SMOOTHING_SLOTS), end) for end in range(1, len(amounts) + 1))
        return [round(scale * sum(amounts[window]) / sum(seconds[window]), 3) for window in windows]
