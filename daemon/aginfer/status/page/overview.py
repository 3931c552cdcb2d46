"""`/aginfer/overview`: a summary for scripts, whose size does not grow with the number of programs."""

import heapq
from collections import Counter

from aginfer.protocol import Tier
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.model import Program
from aginfer.scheduler.view import EngineView
from aginfer.status.page.memory import places, usage_by_tier

_MAX_PROGRAMS = 60


def overview(loop: ControlLoop, now: float) -> dict[str, object]:
    view, programs = loop.view, loop.tracker.programs.values()
    shown = heapq.nsmallest(_MAX_PROGRAMS, programs, key=_interest)
    kv_tokens = places(view, shown) if view else {}
    return {
        "mode": loop.mode,
        "level": loop.support.level,
        "level_reason": loop.support.reason,
        "disk_fault": view.disk_fault if view else None,
        "epoch": view.state.epoch if view else None,
        "tiers": _tiers(view) if view else {},
        "prompt_tokens": sum(rank.prompt_tokens for rank in view.state.ranks) if view else 0,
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


def _tiers(view: EngineView) -> dict[Tier, dict[str, int]]:
    return {
        tier: {
            "capacity_tokens": usage.capacity_tokens,
            "used_tokens": usage.used_tokens,
            "live_tokens": usage.live_tokens,
            "locked_tokens": usage.locked_tokens,
            "hit_tokens": sum(rank.hit_tokens.get(tier, 0) for rank in view.state.ranks),
        }
        for tier, usage in usage_by_tier(view).items()
    }
