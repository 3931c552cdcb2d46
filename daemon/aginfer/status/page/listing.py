"""Searches and orders the programs. There may be tens of thousands, so the work is cut into slices."""

import asyncio
import math
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Literal, get_args

from aginfer.scheduler.model import Program
from aginfer.status.page.names import plain_name

PAGE_ROWS = 25
_SLICE = 400
"""Programs that are looked at before the event loop gets a turn."""
_QUIET_AFTER_S = 300
_HABIT_REWRITES = 2
"""One rewrite is a compaction."""

Group = Literal["all", "held", "running", "idle", "noted"]


@dataclass
class Census:
    """The programs that match a search, and those of any name that need their clients mended."""

    counts: dict[Group, int] = field(default_factory=lambda: dict.fromkeys(get_args(Group), 0))
    held: list[tuple[float, Program]] = field(default_factory=list)
    active: list[Program] = field(default_factory=list)
    quiet: list[Program] = field(default_factory=list)
    rewriting: list[Program] = field(default_factory=list)
    unreused: list[Program] = field(default_factory=list)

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


async def take_census(programs: Iterable[Program], search: str, group: Group, now: float) -> Census:
    census, wanted = Census(), _folded(search.strip())
    for index, program in enumerate(list(programs), start=1):
        if index % _SLICE == 0:
            await asyncio.sleep(0)
        is_active = bool(program.turns) or now - program.idle_since < _QUIET_AFTER_S
        is_unreused = program.main.reuse < 1
        if is_active and program.rewrites >= _HABIT_REWRITES:
            census.rewriting.append(program)
        elif is_active and is_unreused:
            census.unreused.append(program)
        if wanted and wanted not in program.id.lower() and not _is_in_name(wanted, program.id):
            continue
        held = program.first_held if program.turns else None
        groups: list[Group] = ["all", "held" if held else "running" if program.turns else "idle"]
        if program.trail.failures or program.rewrites or is_unreused:
            groups.append("noted")
        for each in groups:
            census.counts[each] += 1
        if group not in groups:
            continue
        if held:
            census.held.append((held.queued_at, program))
        else:
            (census.active if is_active else census.quiet).append(program)
    return census


def _is_in_name(wanted: str, program_id: str) -> bool:
    return "%" in program_id and wanted in _folded(plain_name(program_id))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
