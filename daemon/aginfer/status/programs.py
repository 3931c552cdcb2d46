"""A program as `/aginfer/programs` shows it."""

from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.model import Program
from aginfer.status.page.notes import note_on


def describe(program: Program, loop: ControlLoop, now: float) -> dict[str, object]:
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
        "held_for": held and loop.policy.obstacle(held),
        "note": note_on(program),
    }
