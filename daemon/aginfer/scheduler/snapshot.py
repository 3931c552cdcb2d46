"""One data-parallel rank at one pass: who is in its working set, and how much memory that leaves."""

from collections.abc import Sequence
from dataclasses import dataclass

from aginfer.protocol import RankState
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.model import Context, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.view import EngineView, memory_tokens

_UNTIMED_REFILL_S = 6.0
"""It stands in until the engine has timed a prefill."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    view: EngineView
    rank: RankState
    now: float
    held: list[Turn]
    in_engine: list[Turn]
    return_rates: dict[Context, float]
    """Of the idle contexts, in hits for each second that their KV is kept."""
    working_set: dict[Context, float]
    """The contexts that are open or expected within the horizon, with the tokens of memory that each takes."""
    room_tokens: float
    """What is left for the working set."""
    least_tokens: float
    """What the shortest context counts as, where each takes a place in a pool of windows or recurrent states."""
    rebuild_token_s: float
    """For a token of the contexts that are here."""
    refill_s: float
    """The time to rebuild as much as HBM holds. It is the policy's unit of time, so no rule depends on the card."""
    horizon_s: float


def take_snapshot(
    view: EngineView,
    rank: RankState,
    contexts: Sequence[Context],
    tracker: Tracker,
    costs: CostModel,
    settings: PolicySettings,
    now: float,
) -> Snapshot:
    sizes = [context.turns[0].prompt_tokens if context.turns else context.tokens for context in contexts]
    rebuild_token_s = costs.rebuild_token_s(sum(size * size for size in sizes) // max(1, sum(sizes)))
    refill_s = rank.tiers["hbm"].capacity_tokens * rebuild_token_s or _UNTIMED_REFILL_S
    horizon_s = settings.horizon_refills * refill_s
    least_tokens = memory_tokens(rank) / rank.max_contexts if rank.max_contexts else 0.0

    rates = {context: tracker.return_rate_per_s(context, now) for context in contexts if not context.turns}
    footprints = view.footprints(context for context in contexts if context.turns or rates[context] * horizon_s >= 1)
    working_set = {context: tokens and max(tokens, least_tokens) for context, tokens in footprints.items()}
    return Snapshot(
        view=view,
        rank=rank,
        now=now,
        held=[turn for turn in tracker.held if turn.context in working_set],
        in_engine=[turn for turn in tracker.in_engine if turn.context in working_set],
        return_rates=rates,
        working_set=working_set,
        room_tokens=settings.memory_share * memory_tokens(rank) - sum(working_set.values()),
        least_tokens=least_tokens,
        rebuild_token_s=rebuild_token_s,
        refill_s=refill_s,
        horizon_s=horizon_s,
    )
