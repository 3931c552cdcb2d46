"""Adds what no event reports to the history: the load, the line, the tiers, and the engine's own counters."""

import asyncio
import time

from aginfer.scheduler.loop import ControlLoop
from aginfer.status.health import measured_load
from aginfer.status.memory import engine_output_tokens, hits_by_rank, layers_by_tier
from aginfer.status.metrics import Metrics

_INTERVAL_S = 1.0
_MOST_ASKED = 128
"""Of a longer line, only about this many turns are asked what holds them."""


class Sampler:
    def __init__(self, loop: ControlLoop, metrics: Metrics) -> None:
        self._loop = loop
        self._metrics = metrics
        self._history = metrics.history
        self._counts: dict[tuple[int, str], float] = {}

    async def run(self) -> None:
        sampled_at = time.monotonic()
        while True:
            await asyncio.sleep(_INTERVAL_S)
            now = time.monotonic()
            self.sample(now, now - sampled_at)
            sampled_at = now

    def sample(self, now: float, seconds: float) -> None:
        loop, tally = self._loop, self._history.open
        if load := measured_load(loop):
            tally.totals["load_s"] += load.ratio * seconds
            tally.totals["measured_s"] += seconds
        if view := loop.view:
            for tier, layers in layers_by_tier(loop, view).items():
                for layer, tokens in layers.items():
                    tally.token_s[tier, layer] += tokens * seconds
        self._sample_line(now, seconds)
        self.follow_engine()
        self._history.close(seconds)

    def _sample_line(self, now: float, seconds: float) -> None:
        held, tally = list(self._loop.tracker.held), self._history.open
        asked = held[:: 1 + len(held) // _MOST_ASKED]
        for obstacle in filter(None, map(self._loop.policy.obstacle, asked)):
            tally.held_s[obstacle] += seconds * len(held) / len(asked)
        for name, waits_s in self._metrics.waits_s(held, now).items():
            tally.waits[name].longest_s = max(tally.waits[name].longest_s, *waits_s)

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
