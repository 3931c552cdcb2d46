"""What the tiers hold, what the gate has promised of them, what they gave, and where programs' KV is."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import astuple

from aginfer.link.sources import EstimatedView
from aginfer.protocol import RankState, Tier, TierUsage
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Program
from aginfer.scheduler.view import EngineView
from aginfer.status.history import Layer
from aginfer.status.reuse import Reuse

_FASTEST_FIRST: tuple[Tier, ...] = ("hbm", "dram", "disk")


def real_tiers(view: EngineView, rank: RankState) -> dict[Tier, TierUsage]:
    """At the sizes that the engine gave."""
    if not (sizes := view.real_sizes):
        return rank.tiers
    return {
        tier: TierUsage(*(round(tokens * sizes[tier] / max(1, usage.capacity_tokens)) for tokens in astuple(usage)))
        for tier, usage in rank.tiers.items()
    }


def usage_by_tier(view: EngineView) -> dict[Tier, TierUsage]:
    """The tiers that have any room, summed over data-parallel ranks."""
    tiers: dict[Tier, TierUsage] = defaultdict(lambda: TierUsage(0, 0, 0, 0))
    for rank in view.state.ranks:
        for tier, usage in real_tiers(view, rank).items():
            total = tiers[tier]
            total.capacity_tokens += usage.capacity_tokens
            total.used_tokens += usage.used_tokens
            total.locked_tokens += usage.locked_tokens
            total.unowned_tokens += usage.unowned_tokens
    return {tier: tiers[tier] for tier in _FASTEST_FIRST if tiers[tier].capacity_tokens}


def layers_by_tier(loop: ControlLoop, view: EngineView) -> dict[Tier, dict[Layer, int]]:
    """Promised room fills HBM and then DRAM. It covers unowned KV, which is the first to be evicted."""
    left_tokens = _promised_tokens(loop, view)
    layers: dict[Tier, dict[Layer, int]] = {}
    for tier, usage in usage_by_tier(view).items():
        free_tokens = max(0, usage.capacity_tokens - usage.live_tokens)
        promised_tokens = 0 if tier == "disk" else min(left_tokens, free_tokens)
        left_tokens -= promised_tokens
        layers[tier] = {
            "capacity": usage.capacity_tokens,
            "locked": usage.locked_tokens,
            "owned": max(0, usage.live_tokens - usage.locked_tokens),
            "promised": promised_tokens,
            "unowned": min(usage.unowned_tokens, free_tokens - promised_tokens),
        }
    return layers


def _promised_tokens(loop: ControlLoop, view: EngineView) -> int:
    """What turns that have passed the gate, or are being read from disk, have yet to bring into memory."""
    entering = (turn for turn in loop.tracker.in_engine if turn.first_token_at is None)
    tokens = sum(
        max(0, each.prompt_tokens - max(each.cached_tokens, view.cached_tokens(each.context))) for each in entering
    )
    return tokens + round(sum(need.room_tokens for gate in loop.policy.gates for need in gate.reading.values()))


def is_allowance_spent(view: EngineView) -> bool:
    """Whether a limit on wear leaves too little to write an average context."""
    mean_tokens = sum(view.owned_tokens.values()) / max(1, len(view.owned_tokens))
    allowances = (rank.disk_allowance_tokens for rank in view.state.ranks)
    return any(tokens is not None and tokens <= mean_tokens for tokens in allowances)


class Hits(NamedTuple):
    dp_rank: int
    prompt_tokens: float
    by_tier: dict[Tier, float]
    """Those that each gave."""


def hits_by_rank(view: EngineView, reuse: Reuse) -> list[Hits]:
    """What is not known is left out."""
    ranks = view.state.ranks
    if view.state.support.level != "gated":
        return [Hits(r.rank, r.prompt_tokens, {tier: r.hit_tokens.get(tier, 0) for tier in r.tiers}) for r in ranks]
    # Nothing says which rank or tier gave a hit, unless there is only one.
    if ranks[1:] or "prompt_tokens" in (unknown := reuse.unknown(reuse.recent)):
        return []
    is_told = "cached_tokens" not in unknown and usage_by_tier(view).keys() == {"hbm"}
    return [Hits(0, reuse.totals["prompt_tokens"], {"hbm": reuse.totals["cached_tokens"]} if is_told else {})]


def engine_output_tokens(view: EngineView | None) -> int | None:
    if isinstance(view, EstimatedView):
        return view.counts.output_tokens if view.counts else None
    return sum(rank.decode.tokens + rank.draft_tokens for rank in view.state.ranks) if view else None


def places(view: EngineView, programs: Iterable[Program]) -> dict[str, Counter[Tier]]:
    """By id. A token with several copies counts in the fastest tier, which is where a turn would read it."""
    ids = {program.main.id: program.id for program in programs}
    context_ids = set(ids)
    found: dict[str, Counter[Tier]] = {program_id: Counter() for program_id in ids.values()}
    for rank in view.state.ranks:
        for unit in rank.units:
            if not context_ids.isdisjoint(unit.contexts) and unit.tiers:
                for context_id in context_ids.intersection(unit.contexts):
                    found[ids[context_id]][min(unit.tiers, key=_FASTEST_FIRST.index)] += unit.tokens
    return found
