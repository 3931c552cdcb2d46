"""The page's table of programs: searched, ordered and cut into rows.

There may be tens of thousands, so the work is done in slices.
"""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Annotated, Literal, get_args
from urllib.parse import unquote

from msgspec import Meta, Struct

from aginfer.scheduler.gate import Obstacle
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Program, Turn
from aginfer.status.memory import places
from aginfer.status.programs import SLICE_PROGRAMS, note_on
from aginfer.status.sampler import causes
from aginfer.status.slices import sliced

PAGE_ROWS = 25
_QUIET_AFTER_S = 300
_HABIT_REWRITES = 2
"""One rewrite is a compaction."""

Group = Literal["all", "held", "running", "idle", "noted"]
TIMELINE_S = 120
_MOST_OPEN_TURNS = 32
_State = Literal["held", "running", "failed", "idle", "adopted", "ended"]
_OPEN, _CLOSE = "⟨⟩"


@dataclass
class Census:
    """The programs that match a search, and those of any name that need their clients mended."""

    counts: dict[Group, int] = field(default_factory=lambda: dict.fromkeys(get_args(Group), 0))
    held: list[tuple[float, Program]] = field(default_factory=list)
    active: list[Program] = field(default_factory=list)
    quiet: list[Program] = field(default_factory=list)
    rewriting: list[Program] = field(default_factory=list)
    unreused: list[Program] = field(default_factory=list)
    active_programs: int = 0
    """Of any name."""

    @property
    def pages(self) -> int:
        return max(1, math.ceil((len(self.held) + len(self.active) + len(self.quiet)) / PAGE_ROWS))

    def page(self, index: int) -> list[Program]:
        """The longest wait first. The others keep the order in which they were first seen, with the quiet ones last."""
        start, end = index * PAGE_ROWS, (index + 1) * PAGE_ROWS
        ordered = [program for _, program in sorted(self.held, key=itemgetter(0))]
        for programs in (self.active, self.quiet):
            if len(ordered) < end:
                ordered += sorted(programs, key=attrgetter("number"))
        return ordered[start:end]


class Filter(Struct, kw_only=True):
    search: Annotated[str, Meta(max_length=1024)] = ""
    class_name: Annotated[str, Meta(max_length=64)] = ""
    group: Group = "all"


async def take_census(programs: Iterable[Program], chosen: Filter, now: float) -> Census:
    census, wanted = Census(), _folded(chosen.search.strip())
    async for program in sliced(list(programs), SLICE_PROGRAMS):
        is_active = bool(program.turns) or now - program.idle_since < _QUIET_AFTER_S
        is_unreused = program.main.reuse < 1
        census.active_programs += is_active
        if is_active and program.rewrites >= _HABIT_REWRITES:
            census.rewriting.append(program)
        elif is_active and is_unreused:
            census.unreused.append(program)
        if wanted and wanted not in program.id.lower() and not _is_in_name(wanted, program.id):
            continue
        if chosen.class_name and chosen.class_name != _class_name(program):
            continue
        held = program.first_held if program.turns else None
        groups: list[Group] = ["all", "held" if held else "running" if program.turns else "idle"]
        if program.trail.failures or program.rewrites or is_unreused:
            groups.append("noted")
        for each in groups:
            census.counts[each] += 1
        if chosen.group not in groups:
            continue
        if held:
            census.held.append((held.queued_at, program))
        else:
            (census.active if is_active else census.quiet).append(program)
    return census


def _class_name(program: Program) -> str:
    return (program.first_held or program.main).terms.traffic_class.name


def _is_in_name(wanted: str, program_id: str) -> bool:
    return "%" in program_id and wanted in _folded(plain_name(program_id))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def rows(programs: Sequence[Program], loop: ControlLoop, blames_template: bool, now: float) -> list[dict[str, object]]:
    kv_tokens, held_for = places(loop.view, programs) if loop.view else {}, causes(loop)
    return [
        _row(program, held_for, now) | {"kv_tokens": kv_tokens.get(program.id), "note": _note(program, blames_template)}
        for program in programs
    ]


def _note(program: Program, blames_template: bool) -> str | None:
    if blames_template or program.trail.failures or program.rewrites or program.main.reuse == 1:
        return note_on(program)
    return "its latest two turns found less cached than was expected, most likely for want of memory"


def _row(program: Program, held_for: Mapping[Turn, Obstacle], now: float) -> dict[str, object]:
    held = program.first_held
    state, since = _state(program)
    return {
        "id": program.id,
        "name": readable_name(program.id),
        "class": _class_name(program),
        "state": state,
        "for_s": now - since,
        "held_for": held and held_for.get(held),
        "open_turns": len(program.turns),
        "turns": program.served_turns,
        "tokens": max([program.tokens, *(turn.prompt_tokens for turn in program.turns)]),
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


def plain_name(program_id: str) -> str:
    return unquote(program_id, errors="surrogateescape")


def readable_name(program_id: str) -> str:
    """What could not be seen is spelled out by its code point, so that no two ids read alike."""
    name = plain_name(program_id)
    is_composed = unicodedata.is_normalized("NFC", name)

    def is_seen(index: int, char: str) -> bool:
        if char == " ":
            return 0 < index < len(name) - 1 and name[index - 1] != " "
        return char.isprintable() and char != _OPEN and (is_composed or _stands_alone(char))

    return "".join(
        char if is_seen(index, char) else f"{_OPEN}{ord(char):02X}{_CLOSE}" for index, char in enumerate(name)
    )


def _stands_alone(char: str) -> bool:
    return not unicodedata.combining(char) and unicodedata.is_normalized("NFC", char)
