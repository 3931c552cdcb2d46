"""What aginfer saves, and how many agents fit: a model of the engine, fed with the turns that it has lately served.

Agents are a closed loop. Each pauses, sends a turn and waits for its reply, so their number and the GPU time of a turn
give the throughput. The cache keeps a context through any pause up to some length, and rebuilds it after a longer one.
That length is the greatest for which all that is kept fits in memory.

The gate changes one thing. Without it a hit waits in the engine's queue as long as a miss does, and takes up memory
all that time. With it only misses wait, and they take up none.

`benchmarks/page_error.py` sets the estimates beside the simulator's truth.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from aginfer.protocol import RankState
from aginfer.scheduler.costs import SHORTEST_S, Costs
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.view import EngineView, memory_tokens
from aginfer.status.history import SPANS_S, ServedTurn, Tally
from aginfer.status.metrics import Metrics
from aginfer.status.reuse import UNTIMED

LEAST_RETURNS = 30
_MOST_ERROR = 2
"""Rebuilds beyond this many times the model's with no gate have another cause than memory, such as a chat template."""
_MOST_CAPPED_SHARE = 0.1
"""Of the agents. The model knows no caps, and takes every open turn for work that the engine could be doing."""
_CAPPED = "A class's `max_running` holds back over a tenth of the agents, so they do not show what the engine can do."
_TOO_FEW = f"It takes {LEAST_RETURNS} turns that continue a conversation, within five minutes."
_UNTIMED_DECODE = "The engine does not say how long its decode steps take."


@dataclass(frozen=True)
class Estimates:
    agents: float
    """The mean number that have a turn open, or are in a pause from which they return."""
    most_agents: float
    """Of such agents, how many aginfer carries within the target wait."""
    longest_target_s: float | None
    """The wait that `most_agents` allows, if some classes in use have a shorter target, which it does not heed."""
    gain: float
    """The output with aginfer, over the output of the same engine without it."""
    rebuild_share: float
    """Of GPU time, in the case that is not running: without aginfer, or with it if the daemon only observes."""
    memory_gain: float
    """The output if memory were no limit, over the present output."""


class _Keeping(NamedTuple):
    """What comes of keeping contexts through every pause up to some length. Each is a mean over all turns."""

    idle_token_s: float
    hit_tokens: float
    miss_share: float
    rebuild_s: float


class _Model:
    """One data-parallel rank, and the mean turn that it serves."""

    def __init__(
        self, turns: Sequence[ServedTurn], pause_s: float, output_tokens: float, costs: Costs, rank: RankState
    ) -> None:
        self._tokens = fmean(turn.tokens for turn in turns)
        self._pause_s = pause_s
        prefill_s = fmean(costs.first_token_s(turn.tokens, turn.reusable_tokens) for turn in turns)
        self._own_s = max(SHORTEST_S, prefill_s + output_tokens * self._tokens * costs.decode_context_s)
        """The GPU time that a hit takes from others."""
        self._shared_s = output_tokens * costs.decode_base_s
        """The fixed cost of its decode steps, which a batch pays together."""
        self._batch = max(1.0, min(rank.tiers["hbm"].capacity_tokens / self._tokens, rank.max_running or math.inf))
        """The turns that run at once in a full engine."""
        self._keepings = list(_keepings(turns, output_tokens, costs))

    def turns_per_s(self, agents: float, rebuild_s: float) -> float:
        """By Little's law: agents = rate * (pause + a turn's time alone / what the others leave of the GPU)."""
        own_s = self._own_s + rebuild_s
        middle = self._pause_s + self._shared_s + own_s + agents * own_s
        rate = 2 * agents / (middle + math.sqrt(middle**2 - 4 * self._pause_s * own_s * agents))
        return min(rate, self._most_turns_per_s(rebuild_s))

    def _most_turns_per_s(self, rebuild_s: float) -> float:
        return 1 / (self._own_s + rebuild_s + self._shared_s / self._batch)

    def rebuild_s(self, agents: float, room_tokens: float, *, is_gated: bool) -> float:
        """Of a turn."""

        def fits(keeping: _Keeping) -> bool:
            rate = self.turns_per_s(agents, keeping.rebuild_s)
            open_turns = agents - rate * self._pause_s
            queued_tokens = 0.0 if is_gated else max(0.0, open_turns - self._batch) * keeping.hit_tokens
            running_tokens = min(open_turns, self._batch) * self._tokens
            return running_tokens + queued_tokens + rate * keeping.idle_token_s <= room_tokens

        return next(filter(fits, self._keepings), self._keepings[-1]).rebuild_s

    def most_agents(self, room_tokens: float, target_s: float, line_share: float) -> float:
        """Those that pause, those whose open turns memory holds, and as long a line as moves within the target."""
        for keeping in self._keepings:
            rate = self._most_turns_per_s(keeping.rebuild_s)
            open_turns = (room_tokens - rate * keeping.idle_token_s) / self._tokens
            if open_turns >= self._batch and rate * keeping.rebuild_s >= line_share:
                break
        waiting = min(open_turns - self._batch + rate * keeping.miss_share * target_s, rate * target_s)
        return rate * self._pause_s + self._batch + waiting


def _keepings(turns: Sequence[ServedTurn], output_tokens: float, costs: Costs) -> Iterator[_Keeping]:
    """From the longest pause to none. Tokens that will never be used again are kept as long as the others."""
    returns = sorted(((t.paused_s, t.reusable_tokens) for t in turns if t.paused_s is not None), reverse=True)
    hit_token_s, hit_tokens = sum(pause_s * tokens for pause_s, tokens in returns), sum(each for _, each in returns)
    lost_tokens, rebuild_s = sum(turn.tokens - turn.reusable_tokens + output_tokens for turn in turns), 0.0
    for misses, (pause_s, tokens) in enumerate([*returns, (0.0, 0)]):
        sums = hit_token_s + lost_tokens * pause_s, hit_tokens, misses, rebuild_s
        yield _Keeping(*(each / len(turns) for each in sums))
        hit_token_s, hit_tokens, lost_tokens = hit_token_s - pause_s * tokens, hit_tokens - tokens, lost_tokens + tokens
        rebuild_s += costs.compute_s(0, tokens)


def _pause_s(turn: ServedTurn, since: float, window_s: float) -> float:
    """The part of a pause from before the window stands in for the pauses that are not over yet.

    One that is longer than the whole window would make several agents of one, so only its part within it counts.
    """
    paused_s = turn.paused_s or 0.0
    return paused_s if paused_s <= window_s else max(0.0, turn.finished_at - turn.open_s - since)


def estimate(
    loop: ControlLoop, metrics: Metrics, recent: Tally, classes: Iterable[TrafficClass], now: float
) -> Estimates | str:
    """Or what would make them known. `recent` is the last five minutes, or what of those has been steady."""
    history, view, costs, settings = metrics.history, loop.view, loop.policy.costs, loop.policy.settings
    totals, window_s = recent.totals, min(SPANS_S[0], history.steady_s)
    turns = [turn for turn in history.turns if turn.finished_at > now - window_s]
    if view is None:
        return "It takes an engine that answers."
    has_enough = totals["served_turns"] and sum(turn.paused_s is not None for turn in turns) >= LEAST_RETURNS
    if not (has_enough and turns[-1].finished_at > turns[0].finished_at):
        return _TOO_FEW
    if remedy := metrics.reuse.unknown(totals).get("rebuild_seconds"):
        return remedy
    if not (costs.knows_prefill and costs.knows_decode):
        return _UNTIMED_DECODE if costs.knows_prefill else UNTIMED

    # The turns that are kept may not reach back through the window, and the agents may have begun within it.
    since = max(now - window_s, history.turns[0].finished_at)
    pauses_s = [_pause_s(turn, since, window_s) for turn in turns]
    cycles_s = [turn.open_s + pause_s for turn, pause_s in zip(turns, pauses_s, strict=True)]
    began_at = min(turn.finished_at - cycle_s for turn, cycle_s in zip(turns, cycles_s, strict=True))
    all_agents = sum(cycles_s) / (turns[-1].finished_at - max(since, began_at))
    capped_s = sum(seconds for (_, cause), seconds in recent.waited_s.items() if cause == "class_cap")
    if capped_s > _MOST_CAPPED_SHARE * all_agents * recent.seconds:
        return _CAPPED

    rank, ranks, is_active = view.state.ranks[0], len(view.state.ranks), loop.mode == "active"
    output_tokens = max(totals["output_tokens"], totals["decoded_tokens"]) / totals["served_turns"]
    model = _Model(turns, fmean(pauses_s), output_tokens, costs.costs(fmean(turn.tokens for turn in turns)), rank)
    agents = all_agents / ranks
    rate, room_tokens = partial(model.turns_per_s, agents), memory_tokens(rank)

    # The case that is running is measured, and only the other is modelled.
    rebuild_s = totals["rebuild_s"] / totals["served_turns"]
    unavoidable_s = max(0.0, rebuild_s - _MOST_ERROR * model.rebuild_s(agents, room_tokens, is_gated=False))
    other_tokens = _stock_tokens(view) if is_active else room_tokens
    other_s = unavoidable_s + model.rebuild_s(agents, other_tokens, is_gated=not is_active)

    # The most patient class is the one whose waits stretch.
    targets_s = {settings.target_s(each) for each in classes if each.name in recent.waits} or {settings.target_wait_s}
    most_agents = model.most_agents(room_tokens, max(targets_s), settings.line_share)
    longest_target_s, load = max(targets_s) if len(targets_s) > 1 else None, _load(history.steady_slots())
    if is_active and load and ("disk" in rank.tiers or (load > 1) != (agents > most_agents)):
        most_agents, longest_target_s = agents / load, None
    return Estimates(
        agents=all_agents,
        most_agents=ranks * most_agents,
        longest_target_s=longest_target_s,
        gain=rate(rebuild_s) / rate(other_s) if is_active else rate(other_s) / rate(rebuild_s),
        rebuild_share=other_s * rate(other_s),
        memory_gain=rate(unavoidable_s) / rate(rebuild_s),
    )


def _stock_tokens(view: EngineView) -> float:
    """What stock SGLang would hold in the same bytes."""
    tiers = view.state.ranks[0].tiers
    return tiers["hbm"].capacity_tokens + tiers["dram"].capacity_tokens / view.state.support.host_gain


def _load(slots: Sequence[Tally]) -> float | None:
    """While turns were served. It allows for a disk, and has the last word on whether the present agents fit."""
    served = [(slot.load, turns) for slot in slots if slot.load is not None and (turns := slot.totals["served_turns"])]
    return fmean(*zip(*served, strict=True)) if served else None
