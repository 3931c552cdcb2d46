"""The page's figures over one span of the history, each with a series that has a point for every slot."""

from collections.abc import Callable, Iterable, Sequence
from typing import get_args

from aginfer.protocol import Tier
from aginfer.scheduler.classes import TrafficClass
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.view import EngineView
from aginfer.status.page.memory import layers_by_tier, usage_by_tier
from aginfer.status.page.sampler import waits_by_class
from aginfer.telemetry.history import Layer, Tally, Total
from aginfer.telemetry.metrics import is_late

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
    def __init__(self, loop: ControlLoop, slots: Sequence[Tally]) -> None:
        self._loop = loop
        self._view = loop.last_view
        self._slots = list(slots)
        self._whole = Tally.of(slots)

    def load(self) -> _Figure:
        load, gates = self._loop.load(), self._loop.policy.gates
        return {
            "ratio": load.ratio if gates else None,
            "expected_wait_s": load.expected_wait_s,
            "active_contexts": sum(gate.capacity.contexts for gate in gates),
            "held_turns": len(self._loop.tracker.held),
            "series": self._series(lambda slot: slot.load),
        }

    def throughput(self) -> _Figure:
        """Replies count exactly. If some give no usage, the engine's decode steps are the better count."""
        totals = self._whole.totals
        source: Total = "decoded_tokens" if totals["uncounted_turns"] and totals["decoded_tokens"] else "output_tokens"
        return {
            "tokens_per_s": self._whole.per_s(source),
            "turns": totals["served_turns"],
            "uncounted_turns": totals["uncounted_turns"] * (source == "output_tokens"),
            "series": self._rates(source),
        }

    def rebuilds(self) -> _Figure:
        has_costs = self._loop.policy.costs.knows_prefill
        ranks = len(self._view.state.ranks) if self._view else 1
        return {
            "share": rebuild_share(self._whole, self._view) if has_costs else None,
            "seconds": self._whole.totals["rebuild_s"],
            "series": [min(1.0, rate) for rate in self._rates("rebuild_s", 1 / ranks)] if has_costs else [],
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
        held = waits_by_class(self._loop.tracker.held, now)
        return [self._class(each, held.get(each.name, [])) for each in classes]

    def _class(self, traffic_class: TrafficClass, held_s: list[float]) -> _Figure:
        name, target_s = traffic_class.name, self._loop.policy.settings.target_s(traffic_class)
        waits = self._whole.waits[name]
        longest_s = max([waits.longest_s, *held_s])
        return {
            "name": name,
            "target_s": target_s,
            "held": len(held_s),
            "mean_s": waits.total_s / waits.turns if waits.turns else None,
            "on_time_share": 1 - waits.late_turns / waits.turns if waits.turns else None,
            "first_token_s": waits.first_token_s / waits.streams if waits.streams else None,
            "longest_s": longest_s,
            "is_late": is_late(longest_s, target_s),
            "series": self._series(lambda slot: slot.waits[name].longest_s if name in slot.waits else 0.0),
        }

    def obstacles(self) -> dict[str, float]:
        """The share of all waiting that each caused."""
        held_s = self._whole.held_s
        return {name: held_s[name] / sum(held_s.values()) for name in sorted(held_s, key=lambda name: -held_s[name])}

    def tiers(self) -> list[_Figure]:
        prompt_tokens = self._whole.totals["prompt_tokens"]
        return [
            {
                "name": tier,
                "tokens": layers,
                "hit_share": self._whole.hit_tokens[tier] / prompt_tokens if prompt_tokens else None,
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
