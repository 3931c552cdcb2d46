"""An estimate of the cache of an engine that does not report it: least recently used, corrected by its replies."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from aginfer.protocol import PROTOCOL, EngineState, RankState, Support, Tier, TierUsage, Unit
from aginfer.scheduler.programs import Context, Outcome, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.tracker import Tracker

NO_PLUGIN = Support("gated", "the daemon takes the engine to have no plugin")
_MOST_ENTRIES = 10_000
_MOST_SCALE = 4.0
_LEARNING_RATE = 0.25


class CacheSize(NamedTuple):
    hbm_tokens: int
    dram_tokens: int
    """What the host adds. Copies of what is in HBM do not count."""
    dp_ranks: int = 1
    """The sizes are the sums over these."""
    max_running: int | None = None
    """The most requests that one rank decodes at once."""

    @property
    def tokens(self) -> int:
        return self.hbm_tokens + self.dram_tokens


@dataclass(slots=True)
class _Entry:
    tokens: int
    depth: int = 0
    """Its own tokens and those used since. It is cached while the cache is at least this large."""


class ShadowCache:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._entries: dict[Context, _Entry] = {}
        """The least recently used come first. One that has ended stays, as its KV does."""
        self._epoch = 0
        self._prompt_tokens = self._hit_tokens = 0
        self._size = CacheSize(1, 0)
        self.support = NO_PLUGIN
        self.scale = 1.0
        """Shared prefixes make the cache seem larger. Other clients' requests and other pools make it seem smaller."""

    @property
    def real_sizes(self) -> dict[Tier, int]:
        """Of one rank's tiers."""
        size = self._size
        return {"hbm": math.ceil(size.hbm_tokens / size.dp_ranks), "dram": math.ceil(size.dram_tokens / size.dp_ranks)}

    def start_over(self, size: CacheSize) -> None:
        """For an engine that is new, or has restarted."""
        self._size, self.scale = size, 1.0
        self._entries.clear()
        self._epoch += 1

    def on_served(self, turn: Turn, outcome: Outcome) -> None:
        tokens = outcome.prompt_tokens or turn.prompt_tokens
        self._prompt_tokens += outcome.prompt_tokens or 0
        self._hit_tokens += outcome.cached_tokens or 0
        earlier = self._entries.pop(turn.context, None)
        # An engine that has never reported a hit may only have been told not to.
        if earlier and self._hit_tokens and outcome.cached_tokens is not None and turn.context.reuse == 1:
            self._correct(
                earlier.depth, is_hit=outcome.cached_tokens >= PolicySettings.warm_share * turn.repeated_tokens
            )
        self._entries[turn.context] = _Entry(tokens + (outcome.output_tokens or 0))
        if len(self._entries) > _MOST_ENTRIES:
            del self._entries[next(iter(self._entries))]

    def _correct(self, depth: int, *, is_hit: bool) -> None:
        """A miss near the top of the cache has another cause than its size."""
        shown = depth * self._size.dp_ranks / self._size.tokens
        is_surprise = shown > self.scale if is_hit else self.scale / 2 < shown < self.scale
        if is_surprise:
            self.scale = min(_MOST_SCALE, max(1 / _MOST_SCALE, self.scale + _LEARNING_RATE * (shown - self.scale)))

    def state(self) -> EngineState:
        ranks = [self._rank_state(dp_rank) for dp_rank in range(self._size.dp_ranks)]
        ranks[0].prompt_tokens, ranks[0].hit_tokens = self._prompt_tokens, {"hbm": self._hit_tokens}
        return EngineState(PROTOCOL, f"estimated.{self._epoch}", 1, 0, 0, [], ranks, support=self.support)

    def _rank_state(self, dp_rank: int) -> RankState:
        size = self._size

        def is_here(context: Context) -> bool:
            """The engine deals out the requests that name no rank, as in observe mode."""
            return (context.program.number if context.dp_rank is None else context.dp_rank) % size.dp_ranks == dp_rank

        hbm_tokens, dram_tokens = (math.ceil(self.scale * tokens) for tokens in self.real_sizes.values())
        turns = [turn for turn in self._tracker.in_engine if is_here(turn.context)]
        running = {turn.context: turn.prompt_tokens for turn in turns}
        units = [Unit(each.id, None, tokens, ("hbm",), (each.id,), True) for each, tokens in running.items()]
        depth = locked_tokens = sum(running.values())
        unowned: Counter[Tier] = Counter()
        for context, entry in reversed(list(self._entries.items())):
            if context in running or not is_here(context):
                continue
            tier: Tier = "hbm" if depth < hbm_tokens else "dram"
            tokens = max(0, min(entry.tokens, hbm_tokens + dram_tokens - depth))
            entry.depth = depth = depth + entry.tokens
            if depth > _MOST_SCALE * size.tokens / size.dp_ranks:
                del self._entries[context]
            if self._tracker.contexts.get(context.id) is not context:
                unowned[tier] += tokens
            elif tokens:
                units.append(Unit(context.id, None, tokens, (tier,), (context.id,), False))

        in_hbm, in_dram = min(depth, hbm_tokens), max(0, min(depth - hbm_tokens, dram_tokens))
        tiers: dict[Tier, TierUsage] = {
            "hbm": TierUsage(hbm_tokens, in_hbm, min(locked_tokens, hbm_tokens), min(unowned["hbm"], in_hbm)),
            "dram": TierUsage(dram_tokens, in_dram, 0, min(unowned["dram"], in_dram)),
        }
        # What does not fit must be waiting.
        queued = int(locked_tokens > hbm_tokens)
        return RankState(dp_rank, len(turns) - queued, queued, tiers, units, max_running=size.max_running)
