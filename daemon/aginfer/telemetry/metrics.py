"""Counters and histograms, and the page's history of the same events. No label ever holds a client's text."""

from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics

from aginfer.protocol import ENDPOINTS, MigrateReply, Refusal
from aginfer.scheduler.classes import TrafficClass
from aginfer.scheduler.gate import Admission, Grounds
from aginfer.scheduler.model import Outcome, Turn
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.view import EngineView
from aginfer.telemetry.history import History, Waits

_WAIT_BUCKETS_S = (0.005, 0.05, 0.25, 1, 2.5, 5, 10, 20, 30, 45, 60, 90, 120, 180, 240, 300)
_LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_Waited = Literal["served", "unstreamed", "abandoned"]
_LATE = 1.1
"""The line moves just in time for its deadlines, so a wait that ends a moment after one has met its target."""


def is_late(wait_s: float, target_s: float) -> bool:
    return wait_s > _LATE * target_s


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.history = History()
        self._engine_reports_hits = False

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"aginfer_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"aginfer_{name}", about, labels, registry=registry, buckets=buckets)

        self.turns = counter("turns", "Finished turns: served, or else failed, refused or left.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, where the reply counts them.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that came from the cache.")
        self.recomputed_tokens = counter("recomputed_tokens", "Tokens of a program's previous prompt computed again.")
        self.rebuild_seconds = counter("rebuild_seconds", "Estimated GPU time spent computing evicted KV again.")
        self.output_tokens = counter("output_tokens", "Generated tokens, where the reply counts them.")
        self.rewrites = counter("prompt_rewrites", "Turns that changed the start of their program's prompt.")
        self.recorded_turns = counter("recorded_turns", "Turns for --record: written, or else lost.", "outcome")
        self.migrations = counter("migrations", "Moves of KV: applied, skipped, or failed later.", "outcome", "reason")
        self.webhook_events = counter("webhook_events", "Webhooks from the engine.", "kind")
        self.outbound_requests = counter("outbound_requests", "Requests sent from the outbound queue.", "endpoint")
        self.outbound_failures = counter("outbound_failures", "Errors and 3 s silences from the engine.", "endpoint")
        self.gate_wait_seconds = histogram(
            "gate_wait_seconds",
            "Time at the gate, by why the turn entered: it was warm, there was room, the engine was idle, "
            "its deadline came, or the gate was open.",
            _WAIT_BUCKETS_S,
            "grounds",
        )
        self.first_token_seconds = histogram(
            "first_token_seconds",
            "From a request to its stream's first token, to its whole reply if unstreamed, or to its client's leaving.",
            (*_WAIT_BUCKETS_S, 600, 1200, 2400),
            "class",
            "outcome",
        )
        self.class_turns = counter("class_turns", "Finished turns.", "class", "outcome")
        self.class_admissions = counter(
            "class_admissions", "Turns that passed the gate, on time or late.", "class", "wait"
        )
        self.class_output_tokens = counter("class_output_tokens", "Generated tokens.", "class")
        self.state_read_seconds = histogram("state_read_seconds", "Time to read the state.", _LATENCY_BUCKETS_S)
        self.policy_pass_seconds = histogram("policy_pass_seconds", "Time of a policy pass.", _LATENCY_BUCKETS_S)

        # Prometheus sees no rate in a series' first sample, so each starts at zero.
        for family, values in (
            (self.turns, ("served", "unserved")),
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
        self.class_output_tokens.labels(name)
        for waited in get_args(_Waited):
            self.first_token_seconds.labels(name, waited)
        for ended in ("served", "unserved"):
            self.class_turns.labels(name, ended)
        for wait in ("on_time", "late"):
            self.class_admissions.labels(name, wait)

    def count_admission(self, admission: Admission, target_s: float, now: float) -> None:
        turn = admission.turn
        class_name, wait_s = turn.terms.traffic_class.name, now - turn.queued_at
        late = is_late(wait_s, target_s)
        self.gate_wait_seconds.labels(admission.grounds).observe(now - turn.arrived_at)
        self.class_admissions.labels(class_name, "late" if late else "on_time").inc()
        self.history.open.waits[class_name].add(Waits(turns=1, late_turns=late, total_s=wait_s, longest_s=wait_s))

    def count_wait(self, turn: Turn, outcome: _Waited, now: float) -> None:
        class_name, wait_s = turn.terms.traffic_class.name, now - turn.arrived_at
        self.first_token_seconds.labels(class_name, outcome).observe(wait_s)
        if outcome == "served":
            self.history.open.waits[class_name].add(Waits(streams=1, first_token_s=wait_s))

    def count_turn(self, turn: Turn, outcome: Outcome | None, failure: str | None) -> None:
        class_name, ended = turn.terms.traffic_class.name, "served" if outcome else "unserved"
        self.turns.labels(ended).inc()
        self.class_turns.labels(class_name, ended).inc()
        if failure:
            self.history.open.failures[failure] += 1
        if outcome is None:
            return
        totals = self.history.open.totals
        totals["served_turns"] += 1
        totals["uncounted_turns"] += outcome.output_tokens is None
        totals["output_tokens"] += outcome.output_tokens or 0
        self.class_output_tokens.labels(class_name).inc(outcome.output_tokens or 0)
        self.rewrites.inc(bool(turn.program.rewrites))
        self.output_tokens.inc(outcome.output_tokens or 0)
        if outcome.prompt_tokens:
            cached = outcome.cached_tokens or 0
            self.prompt_tokens.inc(outcome.prompt_tokens)
            self.cached_tokens.inc(cached)
            self.recomputed_tokens.inc(max(0, min(turn.repeated_tokens, outcome.prompt_tokens) - cached))

    def count_rebuild(self, turn: Turn, outcome: Outcome, policy: Policy, view: EngineView | None) -> None:
        """By the reply's count of cached tokens, or else by what the gate expected, if it looked."""
        self._engine_reports_hits |= bool(outcome.cached_tokens)
        if self._engine_reports_hits and outcome.cached_tokens is not None:
            found_tokens = outcome.cached_tokens
        elif policy.gates:
            found_tokens = turn.cached_tokens
        else:
            return
        repeated_tokens = min(turn.repeated_tokens, outcome.prompt_tokens or turn.prompt_tokens)
        seconds = policy.costs.prefill_s(found_tokens, repeated_tokens)
        self.rebuild_seconds.inc(seconds)
        self.history.open.totals["rebuild_s"] += seconds

    def count_migrations(self, reply: MigrateReply) -> None:
        self.migrations.labels("applied", "none").inc(len(reply.applied))
        for skip in reply.skipped:
            self.migrations.labels("skipped", skip.reason).inc()
