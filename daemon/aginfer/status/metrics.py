"""/metrics: what is counted as it happens, and what is read at each scrape. No label holds a client's text."""

import collections
import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from aginfer.link.queue import IntentQueue
from aginfer.link.sender import Sender
from aginfer.protocol import ENDPOINTS, SUPPORT_LEVELS, MigrateReply, RankState, Refusal, Tier, TierUsage
from aginfer.proxy.errors import ending_of
from aginfer.scheduler.gate import Admission, Grounds, Obstacle
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Outcome, TrafficClass, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import EngineView
from aginfer.status.class_counts import GATE_BUCKETS_S, ClassCounts, Ended, Waited
from aginfer.status.health import measured_load, unknown_figures
from aginfer.status.history import History, Total, Waits
from aginfer.status.memory import engine_output_tokens, hits_by_rank, real_tiers
from aginfer.status.reuse import Reuse
from aginfer.status.slices import sliced

_SLICE_SAMPLES = 500
_LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_DEFAULTS = PolicySettings()
_TIER_FIELDS = {
    "capacity_tokens": "The size of a tier.",
    "used_tokens": "Tokens in a tier.",
    "locked_tokens": "Tokens held by requests or copies in flight.",
    "unowned_tokens": "Cached tokens that no program owns.",
}
_REUSE: dict[str, tuple[Total, str]] = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of served turns."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that came from the cache."),
    "recomputed_tokens": ("recomputed_tokens", "Tokens of a program's previous prompt computed again."),
    "rebuild_seconds": ("rebuild_s", "Estimated GPU time spent computing evicted KV again."),
    "output_tokens": ("output_tokens", "Generated tokens, where the reply counts them."),
}


class Metrics:
    """The page's history is told of the same events."""

    def __init__(self, target_s: Callable[[TrafficClass], float] = _DEFAULTS.target_s) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.history = History()
        self.reuse = Reuse(self.history)
        self._target_s = target_s
        self._streams: dict[Turn, None] = {}
        """Those that have had no token yet."""

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"aginfer_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"aginfer_{name}", about, labels, registry=registry, buckets=buckets)

        self.turns = counter("turns", "Finished turns. A batch's that never left the gate are deferred.", "outcome")
        self.rewrites = counter("prompt_rewrites", "Turns that changed the start of their program's prompt.")
        self.recorded_turns = counter("recorded_turns", "Turns for --record: written, or else lost.", "outcome")
        self.lost_log_lines = counter("log_lines_lost", "Lines that the log's reader did not take in time.")
        self.migrations = counter("migrations", "Moves of KV: applied, skipped, or failed later.", "outcome", "reason")
        self.webhook_events = counter("webhook_events", "Webhooks from the engine.", "kind")
        self.outbound_requests = counter("outbound_requests", "Requests sent from the outbound queue.", "endpoint")
        self.outbound_failures = counter("outbound_failures", "Errors and 3 s silences from the engine.", "endpoint")
        self.gate_wait_seconds = histogram(
            "gate_wait_seconds",
            "Time at the gate, by why the turn entered.",
            GATE_BUCKETS_S,
            "grounds",
        )
        self.classes = ClassCounts()
        registry.register(self.classes)
        self.state_read_seconds = histogram("state_read_seconds", "Time to read the state.", _LATENCY_BUCKETS_S)
        self.policy_pass_seconds = histogram("policy_pass_seconds", "Time of a policy pass.", _LATENCY_BUCKETS_S)

        # Prometheus sees no rate in a series' first sample, so each starts at zero.
        for family, values in (
            (self.turns, get_args(Ended)),
            (self.recorded_turns, ("written", "lost")),
            (self.webhook_events, ("threshold", "apply_failed")),
            (self.outbound_requests, ENDPOINTS),
            (self.outbound_failures, (*ENDPOINTS, "state")),
            (self.gate_wait_seconds, get_args(Grounds)),
        ):
            for value in values:
                family.labels(value)
        self.add_class(TrafficClass().name)
        self.migrations.labels("applied", "none")
        for reason in get_args(Refusal):
            self.migrations.labels("skipped", reason)
            self.migrations.labels("failed", reason)

    def add_class(self, name: str) -> None:
        self.classes.of(name)

    async def exposition(self) -> bytes:
        """Each class has about 80 series, so the relay gets its turn after every few hundred."""
        pieces = (
            _Slice(family, start)
            for family in self.registry.collect()
            for start in range(0, len(family.samples) or 1, _SLICE_SAMPLES)
        )
        parts, latest = [], ""
        async for piece in sliced(pieces, _SLICE_SAMPLES, lambda piece: len(piece.family.samples)):
            text = generate_latest(piece)
            # The first two lines describe the family, and may come only once.
            parts.append(text.split(b"\n", 2)[2] if piece.family.name == latest else text)
            latest = piece.family.name
        return b"".join(parts)

    def waits_s(self, held: Iterable[Turn], now: float) -> dict[str, list[float]]:
        """The present ones, by class. A retry's wait includes that of the turn whose place it took."""
        return _by_class(dict.fromkeys(held) | self._streams, now)

    def count_stream(self, turn: Turn) -> None:
        self._streams[turn] = None

    def count_admission(self, admission: Admission, now: float) -> None:
        turn = admission.turn
        self.gate_wait_seconds.labels(admission.grounds).observe(now - turn.arrived_at)
        self.history.open.waits[turn.terms.traffic_class.name].add(Waits(admissions=1, gate_s=now - turn.arrived_at))
        if turn not in self._streams:
            self._judge(turn, now)

    def count_wait(self, turn: Turn, outcome: Waited, now: float) -> None:
        class_name, wait_s = turn.terms.traffic_class.name, now - turn.arrived_at
        self.classes.of(class_name).waits[outcome].observe(wait_s)
        if outcome == "served":
            self.history.open.waits[class_name].add(Waits(streams=1, first_token_s=wait_s))
        # A client that left in time might have been served in time, or not.
        if outcome == "served" or (outcome == "abandoned" and self._is_late(turn, now)):
            self._judge(turn, now)
        self._streams.pop(turn, None)

    def _is_late(self, turn: Turn, now: float) -> bool:
        return now - turn.queued_at > self._target_s(turn.terms.traffic_class)

    def _judge(self, turn: Turn, now: float) -> None:
        class_name, is_late = turn.terms.traffic_class.name, self._is_late(turn, now)
        self.classes.of(class_name).admissions["late" if is_late else "on_time"] += 1
        self.history.open.waits[class_name].add(Waits(turns=1, late_turns=is_late, longest_s=now - turn.queued_at))

    def count_turn(
        self, turn: Turn, outcome: Outcome | None, failure: str | None, status: int | None, now: float
    ) -> None:
        traffic_class, ending = turn.terms.traffic_class, ending_of(turn, outcome is not None, failure)
        is_deferred = traffic_class.is_batch and turn.admitted_at is None
        ended: Ended = ending if ending in ("served", "moved") else "deferred" if is_deferred else "unserved"
        self._streams.pop(turn, None)
        self.turns.labels(ended).inc()
        counts = self.classes.of(traffic_class.name)
        counts.turns[ended] += 1
        counts.gpu_s += turn.gpu_s or 0.0
        if failure and ended == "unserved" and ending in ("failed", "refused"):
            self.history.open.failures[failure] += 1
        elif failure and ending == "cancelled" and not traffic_class.is_batch:
            self.history.open.totals["abandoned_turns"] += 1
        if turn.admitted_at is not None and status in (None, 200):
            self.reuse.add(turn, outcome, now)
        if outcome:
            counts.output_tokens += outcome.output_tokens or 0
            self.rewrites.inc(bool(turn.program.rewrites))

    def count_recorded(self, outcome: str) -> None:
        self.recorded_turns.labels(outcome).inc()

    def count_read(self, took_s: float) -> None:
        self.state_read_seconds.observe(took_s)

    def count_pass(self, took_s: float) -> None:
        self.policy_pass_seconds.observe(took_s)

    def count_order(self, endpoint: str) -> None:
        self.outbound_requests.labels(endpoint).inc()

    def count_order_failure(self, endpoint: str) -> None:
        self.outbound_failures.labels(endpoint).inc()

    def count_migrations(self, reply: MigrateReply) -> None:
        self.migrations.labels("applied", "none").inc(len(reply.applied))
        for skip in reply.skipped:
            self.migrations.labels("skipped", skip.reason).inc()


class _Slice(Collector):
    def __init__(self, family: Metric, start: int) -> None:
        self.family = copy.copy(family)
        self.family.samples = family.samples[start : start + _SLICE_SAMPLES]

    def collect(self) -> list[Metric]:
        return [self.family]


class Gauges(Collector):
    """A figure that is not known has no series."""

    def __init__(
        self,
        loop: ControlLoop,
        queue: IntentQueue,
        sender: Sender,
        metrics: Metrics,
        classes: Callable[[], Iterable[TrafficClass]],
    ) -> None:
        self._classes = classes
        self._loop = loop
        self._queue = queue
        self._sender = sender
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        now, tracker, queue = time.monotonic(), self._loop.tracker, self._queue
        view, load, reuse = self._loop.view, measured_load(self._loop), self._metrics.reuse
        unknown = unknown_figures(self._loop, reuse)
        oldest_held_s = next((now - turn.arrived_at for turn in tracker.held), 0.0)
        gauges: tuple[tuple[str, str, float | None], ...] = (
            ("engine_up", "Whether the engine's state is fresh.", view is not None),
            ("engine_ready", "Whether the engine is ready to serve.", view is not None and view.state.ready),
            ("observing", "Whether the daemon is in observe mode.", self._loop.mode == "observe"),
            ("load", "Demand over what can be carried within the target wait.", load.ratio if load else None),
            (
                "expected_wait_seconds",
                "The wait of a cold turn that joined the line now.",
                load.expected_wait_s if load else None,
            ),
            ("held_requests", "Requests at the gate.", len(tracker.held)),
            ("held_oldest_age_seconds", "The longest present wait at the gate.", oldest_held_s),
            ("engine_requests", "Requests relayed and not yet finished.", len(tracker.in_engine)),
            ("outbound_oldest_age_seconds", "The age of the oldest undelivered work.", queue.oldest_age_s(now)),
            ("outbound_consecutive_failures", "Failures since the last success.", self._sender.consecutive_failures),
        )
        for name, about, value in gauges:
            yield GaugeMetricFamily(f"aginfer_{name}", about, value)
        for name, (total, about) in _REUSE.items():
            # These two count what replies count. A part of the others would pass for a healthy cache.
            is_shown = name not in unknown or (name in ("prompt_tokens", "output_tokens") and reuse.totals[total])
            yield CounterMetricFamily(f"aginfer_{name}", about, reuse.totals[total] if is_shown else None)
        about = "1 for a figure that is not known, and so is absent or partial. /health has the remedy."
        yield _labelled(GaugeMetricFamily, "figure_unknown", about, "figure", dict.fromkeys(unknown, 1))

        states = collections.Counter(program.state for program in tracker.programs.values())
        by_state = {state: states[state] for state in ("reasoning", "acting", "paused", "ended")}
        yield _labelled(GaugeMetricFamily, "programs", "Tracked programs.", "state", by_state)
        reasons = set(self._loop.policy.obstacles().values())
        blocking = {obstacle: int(obstacle in reasons) for obstacle in get_args(Obstacle)}
        yield _labelled(GaugeMetricFamily, "gate_obstacle", "1 for what holds some request.", "obstacle", blocking)
        levels: dict[str, float] = {level: level == self._loop.support.level for level in SUPPORT_LEVELS}
        yield _labelled(GaugeMetricFamily, "level", "1 for the level of support.", "level", levels if view else {})
        yield from self._of_the_classes(unknown, now)
        for kind, name, about, counts in (
            (GaugeMetricFamily, "outbound_depth", "Undelivered intents.", queue.depths()),
            (CounterMetricFamily, "outbound_coalesced", "Intents merged with another.", queue.coalesced),
            (CounterMetricFamily, "outbound_lapsed", "Intents dropped as too old.", queue.lapsed),
        ):
            yield _labelled(kind, name, about, "endpoint", {endpoint: counts[endpoint] for endpoint in ENDPOINTS})
        ranks = view.state.ranks if view else []
        yield from _of_the_tiers({rank.rank: real_tiers(view, rank) for rank in ranks} if view else {})
        yield from _of_the_engine(view, reuse)
        yield from _of_the_disk(ranks)

    def _of_the_classes(self, unknown: Mapping[str, str], now: float) -> Iterator[Metric]:
        policy = self._loop.policy
        targets_s = {each.name: policy.settings.target_s(each) for each in self._classes()}
        waits_s: dict[str, list[float]] = {name: [] for name in targets_s}
        waits_s |= _by_class(self._loop.tracker.held, now)
        held = {name: len(waits) for name, waits in waits_s.items()}
        longest_s = {name: max(waits, default=0.0) for name, waits in waits_s.items()}
        batches = {each.name: 1 for each in self._classes() if each.is_batch}
        counts = self._metrics.classes.by_name.items()
        gpu_s = {} if "gpu_seconds" in unknown else {name: each.gpu_s for name, each in counts}
        output_tokens = {name: each.output_tokens for name, each in counts}
        if "output_tokens" in unknown:
            output_tokens = {name: tokens for name, tokens in output_tokens.items() if tokens}
        for kind, name, about, values in (
            (GaugeMetricFamily, "class_held_requests", "Requests at the gate.", held),
            (GaugeMetricFamily, "class_held_oldest_age_seconds", "The longest present wait at the gate.", longest_s),
            (GaugeMetricFamily, "class_target_wait_seconds", "The wait that is aimed for.", targets_s),
            (GaugeMetricFamily, "class_batch", "1 for a batch class, whose line raises no alert.", batches),
            (CounterMetricFamily, "class_gpu_seconds", "GPU time, by the cost model.", gpu_s),
            (CounterMetricFamily, "class_output_tokens", "Generated tokens.", output_tokens),
        ):
            yield _labelled(kind, name, about, "class", values)


def _by_class(turns: Iterable[Turn], now: float) -> dict[str, list[float]]:
    waits_s = defaultdict(list)
    for turn in turns:
        waits_s[turn.terms.traffic_class.name].append(now - turn.queued_at)
    return waits_s


def _of_the_tiers(by_rank: dict[int, dict[Tier, TierUsage]]) -> Iterator[Metric]:
    for field, about in _TIER_FIELDS.items():
        family = GaugeMetricFamily(f"aginfer_tier_{field}", about, labels=["rank", "tier"])
        for dp_rank, tiers in by_rank.items():
            for tier, usage in tiers.items():
                family.add_metric([str(dp_rank), tier], getattr(usage, field))
        yield family


def _of_the_engine(view: EngineView | None, reuse: Reuse) -> Iterator[Metric]:
    prompts = CounterMetricFamily("aginfer_engine_prompt_tokens", "Prompt tokens of all requests.", labels=["rank"])
    hits = CounterMetricFamily("aginfer_tier_hit_tokens", "Prompt tokens that a tier gave.", labels=["rank", "tier"])
    for dp_rank, prompt_tokens, hit_tokens in hits_by_rank(view, reuse) if view else ():
        prompts.add_metric([str(dp_rank)], prompt_tokens)
        for tier, tokens in hit_tokens.items():
            hits.add_metric([str(dp_rank), tier], tokens)
    yield from (prompts, hits)
    about = "Generated tokens of all requests, by the engine's count."
    yield CounterMetricFamily("aginfer_engine_output_tokens", about, engine_output_tokens(view))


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
