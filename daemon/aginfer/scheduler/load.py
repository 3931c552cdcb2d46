"""How near a data-parallel rank is to what it can carry within the target wait."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from aginfer.scheduler.gate import Gate
from aginfer.scheduler.needs import Need
from aginfer.scheduler.programs import Terms
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import Snapshot, memory_tokens

_SMOOTHING_HORIZONS = 0.25
"""Agents come and go in bursts, and an autoscaler must not follow those."""


@dataclass(frozen=True, slots=True)
class Load:
    ratio: float = 0.0
    """Demand over what can be carried, by memory or by compute, whichever binds."""
    expected_wait_s: float = 0.0
    """For a cold turn that joined the line now."""
    latest_ratio: float = 0.0
    """At the latest pass. It is noisy, but shows at once that a program has come or gone."""

    @classmethod
    def of_ranks(cls, loads: Sequence["Load"]) -> "Load":
        loads = loads or [cls()]
        wait_s = max(load.expected_wait_s for load in loads)
        return cls(fmean(load.ratio for load in loads), wait_s, fmean(load.latest_ratio for load in loads))


@dataclass(slots=True)
class _Demand:
    tokens: float = 0.0
    line_s: float = 0.0
    turns: int = 0
    """In the engine, or warm and waiting for a place there."""


class _Mean:
    """Over recent time."""

    def __init__(self) -> None:
        self._sum = self._weight = 0.0

    def add(self, value: float, seconds: float, memory_s: float) -> float:
        kept = math.exp(-seconds / memory_s)
        self._sum, self._weight = self._sum * kept + value * seconds, self._weight * kept + seconds
        return self._sum / self._weight if self._weight else value


class LoadMeter:
    def __init__(self, settings: PolicySettings, now: float) -> None:
        self._settings = settings
        self._observed_at, self._served_s, self._had_line = now, 0.0, False
        self._ratio, self._spare, self._pace = _Mean(), _Mean(), _Mean()
        self.load = Load()

    def observe(self, gate: Gate) -> None:
        settings, snapshot, line = self._settings, gate.snapshot, list(gate.moving())
        elapsed_s, memory_s = snapshot.now - self._observed_at, _SMOOTHING_HORIZONS * snapshot.horizon_s
        served_s, line_s = gate.served_s - self._served_s, sum(need.read_s + need.prefill_s for need in line)

        share = max(settings.line_share, self._spare.add(gate.spare_share, elapsed_s, snapshot.horizon_s))
        ratio = max(self._ratios(gate, line, share))

        # The line's pace is measured only while there is one.
        waited_s = elapsed_s * self._had_line
        pace = self._pace.add(served_s / waited_s if waited_s else share, waited_s, snapshot.horizon_s)
        oldest_s = max((snapshot.now - need.turn.queued_at for need in line), default=0.0)
        wait_s = max(oldest_s, line_s / (max(pace, settings.line_share) or 1.0))
        self._observed_at, self._served_s, self._had_line = snapshot.now, gate.served_s, bool(line)
        most_s = math.inf if settings.max_wait_s is None else settings.max_wait_s
        self.load = Load(self._ratio.add(ratio, elapsed_s, memory_s), min(wait_s, most_s), ratio)

    def _ratios(self, gate: Gate, line: list[Need], share: float) -> Iterator[float]:
        """For each target in use: the demand of the classes that wait no longer, over what is carried within it."""
        settings, snapshot = self._settings, gate.snapshot
        by_target: dict[float, _Demand] = defaultdict(_Demand)

        def of(terms: Terms) -> _Demand:
            return by_target[settings.target_s(terms.traffic_class)]

        for context, tokens in snapshot.working_set.items():
            of(context.terms).tokens += tokens
        for need in line:
            demand = of(need.turn.terms)
            demand.tokens += need.room_tokens
            demand.line_s += need.read_s + need.prefill_s
        for turn in (*gate.batch, *(turn for turn in gate.warm if turn.held_for != "class_cap")):
            of(turn.terms).turns += 1

        # Turns that were let in since the snapshot have taken room too.
        tokens, line_s, turns = snapshot.room_tokens - gate.room_tokens, 0.0, 0
        turn_fill, turn_s = _mean_turn(gate)
        yield 0.0
        for target_s, demand in sorted(by_target.items()):
            tokens, line_s, turns = tokens + demand.tokens, line_s + demand.line_s, turns + demand.turns
            yield tokens / self._carried_tokens(snapshot, share, target_s)
            yield line_s / target_s
            # The engine carries one batch, and as many more as it gets through within the target.
            yield turns * turn_fill * turn_s / (turn_s + target_s)

    def _carried_tokens(self, snapshot: Snapshot, share: float, target_s: float) -> float:
        """Memory carries the working set, and as much more as can be brought in within the target."""
        rank = snapshot.rank
        more_tokens = target_s * share / snapshot.rebuild_token_s if snapshot.rebuild_token_s else 0.0
        # One pace stands in for the other until both are known.
        read_s, write_s = rank.disk_read_token_s, rank.disk_write_token_s
        if (trip_s := (read_s or write_s) + (write_s or read_s)) and "disk" in rank.tiers and not rank.disk_fault:
            more_tokens = max(more_tokens, min(rank.tiers["disk"].capacity_tokens, target_s / trip_s))
        return self._settings.memory_share * memory_tokens(rank) + more_tokens or 1.0


def _mean_turn(gate: Gate) -> tuple[float, float]:
    """Of those in the engine: the fill that one takes, and for how many seconds."""
    if not gate.batch:
        return 0.0, 0.0
    rank, now = gate.snapshot.rank, gate.snapshot.now
    step_s = rank.decode.seconds / max(1, rank.decode.steps)
    ages_s = {turn: 0.0 if turn.admitted_at is None else now - turn.admitted_at for turn in gate.batch}
    turn_s = fmean(max(age_s, turn.expected_output_tokens * step_s) for turn, age_s in ages_s.items())
    return gate.batch.fill / len(gate.batch), turn_s
