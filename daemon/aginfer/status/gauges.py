"""Metrics that are read from the daemon's state at each scrape."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from aginfer.link.queue import IntentQueue
from aginfer.link.sender import Sender
from aginfer.protocol import ENDPOINTS, SUPPORT_LEVELS, RankState
from aginfer.scheduler.classes import TrafficClass
from aginfer.scheduler.gate import Obstacle
from aginfer.scheduler.loop import ControlLoop
from aginfer.status.page.sampler import waits_by_class

_TIER_FIELDS = {
    "capacity_tokens": "The size of a tier.",
    "used_tokens": "Tokens in a tier.",
    "locked_tokens": "Tokens held by requests or copies in flight.",
    "unowned_tokens": "Cached tokens that no program owns.",
}


class Gauges(Collector):
    def __init__(
        self, loop: ControlLoop, queue: IntentQueue, sender: Sender, classes: Callable[[], Iterable[TrafficClass]]
    ) -> None:
        self._classes = classes
        self._loop = loop
        self._queue = queue
        self._sender = sender

    def collect(self) -> Iterator[Metric]:
        now, tracker, queue = time.monotonic(), self._loop.tracker, self._queue
        view, load = self._loop.view, self._loop.load()
        oldest_held_s = next((now - turn.arrived_at for turn in tracker.held), 0.0)
        for name, about, value in (
            ("engine_up", "Whether the engine's state is fresh.", view is not None),
            ("engine_ready", "Whether /ready gives 200.", view is not None and view.state.ready),
            ("observing", "Whether the daemon is in observe mode.", self._loop.mode == "observe"),
            ("load", "Demand over what can be carried within the target wait.", load.ratio),
            ("expected_wait_seconds", "The wait of a cold turn that joined the line now.", load.expected_wait_s),
            ("held_requests", "Requests at the gate.", len(tracker.held)),
            ("held_oldest_age_seconds", "The longest present wait at the gate.", oldest_held_s),
            ("engine_requests", "Requests relayed and not yet finished.", len(tracker.in_engine)),
            ("outbound_oldest_age_seconds", "The age of the oldest undelivered work.", queue.oldest_age_s(now)),
            ("outbound_consecutive_failures", "Failures since the last success.", self._sender.consecutive_failures),
        ):
            yield GaugeMetricFamily(f"aginfer_{name}", about, value)

        states = Counter(program.state for program in tracker.programs.values())
        by_state = {state: states[state] for state in ("reasoning", "acting", "paused", "ended")}
        yield _labelled(GaugeMetricFamily, "programs", "Tracked programs.", "state", by_state)
        reasons = set(map(self._loop.policy.obstacle, tracker.held))
        # Nothing is held for `rush`, but a query that names it keeps its series.
        blocking = {obstacle: int(obstacle in reasons) for obstacle in (*get_args(Obstacle), "rush")}
        yield _labelled(GaugeMetricFamily, "gate_obstacle", "1 for what holds some request.", "obstacle", blocking)
        levels: dict[str, float] = {level: level == self._loop.support.level for level in SUPPORT_LEVELS}
        yield _labelled(GaugeMetricFamily, "level", "1 for the level of support.", "level", levels if view else {})
        yield from self._of_the_classes(now)
        for kind, name, about, counts in (
            (GaugeMetricFamily, "outbound_depth", "Undelivered intents.", queue.depths()),
            (CounterMetricFamily, "outbound_coalesced", "Intents merged with another.", queue.coalesced),
            (CounterMetricFamily, "outbound_lapsed", "Intents dropped as too old.", queue.lapsed),
        ):
            yield _labelled(kind, name, about, "endpoint", {endpoint: counts[endpoint] for endpoint in ENDPOINTS})
        ranks = view.state.ranks if view else []
        yield from _of_the_engine(ranks)
        yield from _of_the_disk(ranks)

    def _of_the_classes(self, now: float) -> Iterator[Metric]:
        policy = self._loop.policy
        targets_s = {each.name: policy.settings.target_s(each) for each in self._classes()}
        waits_s: dict[str, list[float]] = {name: [] for name in targets_s}
        waits_s |= waits_by_class(self._loop.tracker.held, now)
        held = {name: len(waits) for name, waits in waits_s.items()}
        longest_s = {name: max(waits, default=0.0) for name, waits in waits_s.items()}
        for kind, name, about, values in (
            (GaugeMetricFamily, "class_held_requests", "Requests at the gate.", held),
            (GaugeMetricFamily, "class_held_oldest_age_seconds", "The longest present wait at the gate.", longest_s),
            (GaugeMetricFamily, "class_target_wait_seconds", "The wait that is aimed for.", targets_s),
            (CounterMetricFamily, "class_gpu_seconds", "GPU time, by the cost model.", policy.shares.gpu_s_by_class),
        ):
            yield _labelled(kind, name, about, "class", values)


def _of_the_engine(ranks: list[RankState]) -> Iterator[Metric]:
    for field, about in _TIER_FIELDS.items():
        family = GaugeMetricFamily(f"aginfer_tier_{field}", about, labels=["rank", "tier"])
        for rank in ranks:
            for tier, usage in rank.tiers.items():
                family.add_metric([str(rank.rank), tier], getattr(usage, field))
        yield family

    prompts = CounterMetricFamily("aginfer_engine_prompt_tokens", "Prompt tokens of all requests.", labels=["rank"])
    hits = CounterMetricFamily("aginfer_tier_hit_tokens", "Prompt tokens that a tier gave.", labels=["rank", "tier"])
    for rank in ranks:
        prompts.add_metric([str(rank.rank)], rank.prompt_tokens)
        for tier in rank.tiers:
            hits.add_metric([str(rank.rank), tier], rank.hit_tokens.get(tier, 0))
    yield from (prompts, hits)


def _of_the_disk(ranks: list[RankState]) -> Iterator[Metric]:
    paces = GaugeMetricFamily("aginfer_disk_token_seconds", "The disk's pace, if known.", labels=["rank", "direction"])
    for rank in ranks:
        for direction, token_s in (("read", rank.disk_read_token_s), ("write", rank.disk_write_token_s)):
            if token_s:
                paces.add_metric([str(rank.rank), direction], token_s)
    yield paces

    disks = {str(rank.rank): rank for rank in ranks if "disk" in rank.tiers or rank.disk_fault}
    written = {name: rank.disk_written_bytes for name, rank in disks.items()}
    faults = {name: rank.disk_fault is not None for name, rank in disks.items()}
    allowed = {name: tokens for name, rank in disks.items() if (tokens := rank.disk_allowance_tokens) is not None}
    yield _labelled(CounterMetricFamily, "disk_written_bytes", "What the disk tier has written.", "rank", written)
    yield _labelled(GaugeMetricFamily, "disk_degraded", "Whether the disk tier is out of use.", "rank", faults)
    yield _labelled(GaugeMetricFamily, "disk_allowance_tokens", "What a limit on wear still allows.", "rank", allowed)


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, about: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = kind(f"aginfer_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
