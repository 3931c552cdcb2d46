"""Programs as the operator's routes show them: each in full, or an overview of bounded size."""

import heapq
from collections import Counter
from collections.abc import Callable

from aginfer.protocol import Tier
from aginfer.scheduler.gate import Obstacle
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Program, Turn
from aginfer.scheduler.view import EngineView
from aginfer.status.health import level_fields, unknown_figures
from aginfer.status.memory import hits_by_rank, places, usage_by_tier
from aginfer.status.reuse import Reuse, recomputed_share
from aginfer.status.slices import sliced

SLICE_PROGRAMS = 400
"""Programs that are looked at before the event loop gets a turn."""
_MAX_PROGRAMS = 60


def overview(loop: ControlLoop, reuse: Reuse, now: float) -> dict[str, object]:
    view, programs = loop.view, loop.tracker.programs.values()
    shown = heapq.nsmallest(_MAX_PROGRAMS, programs, key=_interest)
    unknown = unknown_figures(loop, reuse)
    hits = hits_by_rank(view, reuse) if view else []
    kv_tokens = places(view, shown) if view else {}
    return {
        "mode": loop.mode,
        **level_fields(loop),
        "disk_fault": view.disk_fault if view else None,
        "epoch": view.state.epoch if view else None,
        "tiers": _tiers(view, [each.by_tier for each in hits]) if view else {},
        "prompt_tokens": round(sum(each.prompt_tokens for each in hits)) if hits else None,
        "recomputed_share": None if "recomputed_tokens" in unknown else recomputed_share(reuse.totals),
        "unknown": unknown,
        "states": Counter(program.state for program in programs),
        "held_requests": len(loop.tracker.held),
        "held_for": next(map(loop.policy.obstacle, loop.tracker.held), None),
        "programs": [
            {
                "id": program.id,
                "state": program.state,
                "tokens": max([program.tokens, *(turn.prompt_tokens for turn in program.turns)]),
                "kv_tokens": kv_tokens.get(program.id),
                "held_s": now - program.turns[0].arrived_at if program.state == "paused" else None,
                "held_for": loop.policy.obstacle(program.turns[0]) if program.state == "paused" else None,
                "rewrites": bool(program.rewrites),
            }
            for program in shown
        ],
    }


def _interest(program: Program) -> tuple[int, float]:
    """The longest held, then those in the engine, then the most recently active."""
    if program.turns:
        return int(program.in_engine), program.turns[0].arrived_at
    return 2, -program.idle_since


def _tiers(view: EngineView, hits: list[dict[Tier, float]]) -> dict[Tier, dict[str, int | None]]:
    return {
        tier: {
            "capacity_tokens": usage.capacity_tokens,
            "used_tokens": usage.used_tokens,
            "live_tokens": usage.live_tokens,
            "locked_tokens": usage.locked_tokens,
            "hit_tokens": round(sum(each.get(tier, 0) for each in hits)) if any(hits) else None,
        }
        for tier, usage in usage_by_tier(view).items()
    }


async def listing(loop: ControlLoop, clock: Callable[[], float]) -> list[dict[str, object]]:
    programs, obstacles = list(loop.tracker.programs.values()), loop.policy.obstacles()
    return [_describe(each, loop, obstacles, clock()) async for each in sliced(programs, SLICE_PROGRAMS)]


def _describe(program: Program, loop: ControlLoop, obstacles: dict[Turn, Obstacle], now: float) -> dict[str, object]:
    """`obstacles` lacks the turns that have arrived since the listing began."""
    view, held = loop.view, program.first_held
    return {
        "id": program.id,
        "state": program.state,
        "parent": program.parent,
        "class": (held.terms if held else program.main.terms).traffic_class.name,
        "turns": program.served_turns,
        "open_requests": len(program.turns),
        "side_contexts": len(program.contexts) - 1,
        "tokens": program.tokens,
        "cached_tokens": view.cached_tokens(program.main) if view else None,
        "idle_s": None if program.turns else round(now - program.idle_since, 3),
        "held_s": held and round(now - held.arrived_at, 3),
        "held_for": held and (obstacles.get(held) or loop.policy.obstacle(held)),
        "note": note_on(program),
    }


def note_on(program: Program) -> str | None:
    if failures := program.trail.failures:
        turns = "turn" if failures == 1 else f"{failures} turns"
        return f"its latest {turns} failed: {program.trail.failure}"
    if program.rewrites:
        return "its latest turn changed the start of its prompt, which defeats the cache"
    if (reuse := program.main.reuse) < 1:
        return (
            f"its turns only append, yet the engine finds {reuse:.0%} of them cached: "
            "the chat template may rewrite earlier turns, as by dropping old reasoning"
        )
    return None
