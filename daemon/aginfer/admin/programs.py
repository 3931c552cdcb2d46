"""A program as `/aginfer/programs` shows it."""

from aginfer.control.loop import ControlLoop
from aginfer.programs.model import Program


def describe(program: Program, loop: ControlLoop, now: float) -> dict[str, object]:
    view, held = loop.view, next((turn for turn in program.turns if turn.admitted_at is None), None)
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
        "held_for": held and loop.policy.obstacle(held),
        "note": _note(program),
    }


def _note(program: Program) -> str | None:
    if program.rewrites:
        return "its latest turn changed the start of its prompt, which defeats the cache"
    if (reuse := program.main.reuse) < 1:
        return (
            f"its turns only append, yet the engine finds {reuse:.0%} of them cached: "
            "the chat template may rewrite earlier turns, as by dropping old reasoning"
        )
    return None
