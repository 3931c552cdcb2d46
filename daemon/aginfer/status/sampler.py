"""Adds what no event reports to the history: the load, the line, the tiers, and the engine's own counters."""

import asyncio
import time
from collections import Counter
from typing import cast

from aginfer.scheduler.gate import Obstacle
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Turn
from aginfer.settings import Mode
from aginfer.status.health import measured_load
from aginfer.status.memory import engine_output_tokens, hits_by_rank, is_allowance_spent, layers_by_tier
from aginfer.status.metrics import Metrics

_INTERVAL_S = 1.0


def causes(loop: ControlLoop) -> dict[Turn, Obstacle]:
    """Why each held turn is held. One that waits behind others is held by whatever holds the first of them."""
    if loop.view is None:
        return dict.fromkeys(loop.tracker.held, "no_state")
    found = {turn: cast(Obstacle, turn.held_for or "in_line") for turn in loop.tracker.held}
    for gate in loop.policy.gates:
        if first := gate.line_obstacle():
            found |= {turn: first for turn in gate.line if found.get(turn) == "in_line"}
    return found


class Sampler:
    def __init__(self, loop: ControlLoop, metrics: Metrics) -> None:
        self._loop = loop
        self._metrics = metrics
        self._history = metrics.history
        self._mode: Mode | None = None
        self._counts: dict[tuple[int, str], float] = {}

    async def run(self) -> None:
        sampled_at = time.monotonic()
        while True:
            await asyncio.sleep(_INTERVAL_S)
            now = time.monotonic()
            self.sample(now, now - sampled_at)
            sampled_at = now

    def sample(self, now: float, seconds: float) -> None:
        loop, history, tally = self._loop, self._history, self._history.open
        if load := measured_load(loop):
            tally.totals["load_s"] += load.ratio * seconds
            tally.totals["measured_s"] += seconds
            tally.peaks["load_s"] = load.ratio
        if view := loop.view:
            tally.totals["allowance_spent_s"] += seconds * is_allowance_spent(view)
            for tier, layers in layers_by_tier(loop, view).items():
                for layer, tokens in layers.items():
                    tally.token_s[tier, layer] += tokens * seconds
        self._sample_waits(now, seconds)
        self.follow_engine()
        history.close(seconds)
        if not (view and view.state.ready) or loop.mode != (self._mode or loop.mode):
            history.steady_since_s = history.age_s
        self._mode = loop.mode

    def _sample_waits(self, now: float, seconds: float) -> None:
        loop, tally = self._loop, self._history.open
        held: Counter[str] = Counter()
        for turn, cause in causes(loop).items():
            held[name := turn.terms.traffic_class.name] += 1
            tally.waited_s[name, cause] += seconds
        for name, waits_s in self._metrics.waits_s(loop.tracker.held, now).items():
            tally.waits[name].longest_s = max(tally.waits[name].longest_s, *waits_s)
            if in_engine := len(waits_s) - held[name]:
                tally.waited_s[name, "in_engine" if loop.view else "no_state"] += seconds * in_engine

    def follow_engine(self) -> None:
        """Call it at first contact too: what the engine had counted by then is not of this history."""
        tally, view, reuse = self._history.open, self._loop.view, self._metrics.reuse
        reuse.settle(self._loop)
        if view is None:
            return
        if (output_tokens := engine_output_tokens(view)) is not None:
            tally.totals["decoded_tokens"] += self._gain(0, "decoded", output_tokens)
        for rank in view.state.ranks:
            tally.totals["disk_written_bytes"] += self._gain(rank.rank, "written", rank.disk_written_bytes)
        for dp_rank, prompt_tokens, hit_tokens in hits_by_rank(view, reuse):
            tally.totals["engine_prompt_tokens"] += self._gain(dp_rank, "prompt", prompt_tokens)
            for tier, tokens in hit_tokens.items():
                tally.hit_tokens[tier] += self._gain(dp_rank, tier, tokens)

    def _gain(self, dp_rank: int, name: str, count: float) -> float:
        """A count that has fallen is a new engine's."""
        last, self._counts[dp_rank, name] = self._counts.get((dp_rank, name), count), count
        return count - last if count >= last else count
