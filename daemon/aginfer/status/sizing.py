"""What `aginfer plan --url` reads: the engine's sizes, and the costs that the daemon has fitted."""

import math
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct

from aginfer.protocol import Support, Tier
from aginfer.scheduler.costs import Costs
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.view import EngineView
from aginfer.status.memory import real_tiers


class Sizing(Struct, kw_only=True):
    """Sizes are those of the first data-parallel rank."""

    target_wait_s: float
    """Of the default class."""
    support: Support
    codec: str = "none"
    replicas: int
    tokens: dict[Tier, int]
    bytes_per_token: int
    """As one GPU's host tier holds it. Without the plugin it is 0, as are the disk's paces."""
    disk_read_token_s: float
    disk_write_token_s: float
    disk_limit_gb_per_day: float | None = None
    """For the whole engine, or None if wear is not limited."""
    costs: Costs
    decode_request_s: float = 0.0
    """Of each request in a decode step, which `costs` leaves out."""
    knows_prefill: bool
    knows_decode: bool
    """Which of the costs the engine has shown. The others are 0."""
    reply_pace_s: float | None = None
    """The time for each token of a quick reply, which is all that some engines show of decoding."""
    context_tokens: float | None = None
    """The mean of those that the daemon knows now."""


def sizing(loop: ControlLoop, view: EngineView, classes: Iterable[TrafficClass]) -> Sizing:
    state, rank, costs = view.state, view.state.ranks[0], loop.policy.costs
    sizes = [context.tokens for context in loop.tracker.contexts.values() if context.tokens]
    fitted = costs.costs(math.inf)
    # With the gate open nothing expects a hit, so one that is not reported is timed as a very quick prefill.
    can_tell_hits = costs.knows_decode or costs.reports_hits or loop.mode == "active"
    default = next((each for each in classes if each.name == TrafficClass().name), TrafficClass())
    return Sizing(
        target_wait_s=loop.policy.settings.target_s(default),
        support=state.support,
        codec=state.codec,
        replicas=len(state.ranks),
        tokens={tier: usage.capacity_tokens for tier, usage in real_tiers(view, rank).items()},
        bytes_per_token=state.bytes_per_token,
        disk_read_token_s=rank.disk_read_token_s,
        disk_write_token_s=rank.disk_write_token_s,
        disk_limit_gb_per_day=(limit := rank.disk_limit_bytes_per_day) and limit * len(state.ranks) / 1e9,
        costs=fitted,
        decode_request_s=costs.costs(1).decode_context_s - fitted.decode_context_s,
        knows_prefill=costs.knows_prefill and can_tell_hits,
        knows_decode=costs.knows_decode,
        reply_pace_s=costs.reply_pace_s,
        context_tokens=fmean(sizes) if sizes else None,
    )
