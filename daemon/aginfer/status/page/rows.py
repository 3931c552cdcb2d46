"""One page of programs, as the table shows them."""

from collections.abc import Iterator, Sequence
from typing import Literal

from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.model import Program
from aginfer.status.page.memory import places
from aginfer.status.page.names import readable_name
from aginfer.status.page.notes import note_on

TIMELINE_S = 120
_MOST_OPEN_TURNS = 32

_State = Literal["held", "running", "failed", "idle", "adopted", "ended"]


def rows(programs: Sequence[Program], loop: ControlLoop, now: float) -> list[dict[str, object]]:
    kv_tokens = places(loop.view, programs) if loop.view else {}
    return [_row(program, loop, now) | {"kv_tokens": kv_tokens.get(program.id)} for program in programs]


def _row(program: Program, loop: ControlLoop, now: float) -> dict[str, object]:
    held = program.first_held
    state, since = _state(program)
    return {
        "id": program.id,
        "name": readable_name(program.id),
        "class": (held.terms if held else program.main.terms).traffic_class.name,
        "state": state,
        "for_s": now - since,
        "held_for": held and loop.policy.obstacle(held),
        "open_turns": len(program.turns),
        "turns": program.served_turns,
        "tokens": max([program.tokens, *(turn.prompt_tokens for turn in program.turns)]),
        "note": note_on(program),
        "timeline": [
            (kind, round(min(TIMELINE_S, now - start), 1), round(now - end, 1))
            for kind, start, end in _stretches(program, now)
            if end > now - TIMELINE_S
        ],
    }


def _state(program: Program) -> tuple[_State, float]:
    """And since when."""
    if held := program.first_held:
        return "held", held.queued_at
    if program.turns:
        return "ended" if program.ended else "running", min(turn.admitted_at or 0.0 for turn in program.turns)
    if program.trail.failures:
        return "failed", program.idle_since
    # With no trail, only the engine's cache tells of it, and whether it still runs is not known.
    return "ended" if program.ended else "idle" if program.trail else "adopted", program.idle_since


def _stretches(program: Program, now: float) -> Iterator[tuple[_State, float, float]]:
    open_turns = (
        (turn.arrived_at, now if turn.admitted_at is None else turn.admitted_at, now, False)
        for turn in program.turns[:_MOST_OPEN_TURNS]
    )
    for arrived_at, left_gate_at, finished_at, has_failed in (*program.trail, *open_turns):
        if left_gate_at - arrived_at > TIMELINE_S / 1000:
            yield "held", arrived_at, left_gate_at
        if has_failed or finished_at > left_gate_at:
            yield "failed" if has_failed else "running", left_gate_at, finished_at
