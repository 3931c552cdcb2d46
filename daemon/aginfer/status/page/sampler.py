"""Adds what no event reports to the history: the load, the line, the tiers, and the engine's own counters."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable

from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.model import Turn
from aginfer.status.page.memory import layers_by_tier
from aginfer.telemetry.history import History

_INTERVAL_S = 1.0
_MOST_ASKED = 128
"""Of a longer line, only about this many turns are asked what holds them."""


def waits_by_class(held: Iterable[Turn], now: float) -> dict[str, list[float]]:
    """A retry's wait includes that of the turn whose place it took."""
    waits_s = defaultdict(list)
    for turn in held:
        waits_s[turn.terms.traffic_class.name].append(now - turn.queued_at)
    return waits_s


class Sampler:
    def __init__(self, loop: ControlLoop, history: History) -> None:
        self._loop = loop
        self._history = history
        self._counts: dict[tuple[int, str], int] = {}

    async def run(self) -> None:
        sampled_at = time.monotonic()
        while True:
            await asyncio.sleep(_INTERVAL_S)
            now = time.monotonic()
            self.sample(now, now - sampled_at)
            sampled_at = now

    def sample(self, now: float, seconds: float) -> None:
        loop, tally = self._loop, self._history.open
        if loop.policy.gates:
            tally.totals["load_s"] += loop.load().ratio * seconds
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
        for name, waits_s in waits_by_class(held, now).items():
            tally.waits[name].longest_s = max(tally.waits[name].longest_s, *waits_s)

    def follow_engine(self) -> None:
        """Call it at first contact too: what the engine had counted by then is not of this history."""
        tally, view = self._history.open, self._loop.view
        for rank in view.state.ranks if view else ():
            tally.totals["prompt_tokens"] += self._gain(rank.rank, "prompt", rank.prompt_tokens)
            tally.totals["decoded_tokens"] += self._gain(rank.rank, "decoded", rank.decode.tokens)
            tally.totals["disk_written_bytes"] += self._gain(rank.rank, "written", rank.disk_written_bytes)
            for tier in rank.tiers:
                tally.hit_tokens[tier] += self._gain(rank.rank, tier, rank.hit_tokens.get(tier, 0))

    def _gain(self, dp_rank: int, name: str, count: int) -> int:
        """A count that has fallen is a new engine's."""
        last, self._counts[dp_rank, name] = self._counts.get((dp_rank, name), count), count
        return count - last if count >= last else count
