"""What every trace format is read into."""

from collections.abc import Iterable, Sequence
from itertools import compress, count, pairwise, repeat
from operator import ne, sub

from msgspec import Struct

Runs = tuple[range, ...]
"""Block ids in prompt order, as runs of consecutive ids. Ids are chained: each names the prefix up to its block."""


class TraceError(Exception):
    """A trace cannot be used. The message is meant for the user."""


class Turn(Struct, frozen=True):
    """One model call. `blocks` covers whole blocks only, and the rest of the prompt is shared with nothing."""

    prompt_tokens: int
    output_tokens: int
    blocks: Runs
    gap_s: float = 0.0
    """From the end of the previous reply to this request, the run of any subagents included."""
    stop: str = ""
    tool: str | None = None
    shared_blocks: int = 0
    """How many leading ids mean the same text in every program. The others are local to the program's family."""


class Program(Struct, frozen=True):
    name: str
    turns: tuple[Turn, ...]
    subagents: tuple["Subagent", ...] = ()
    start_s: float = 0.0
    """The arrival time in an open-loop trace."""


class Subagent(Struct, frozen=True):
    """A child that starts when its parent's turn `after_turn` ends. It uses its parent's block ids."""

    program: Program
    after_turn: int
    duration_s: float


class Trace(Struct, frozen=True):
    """In an open-loop trace, each program is one anonymous request that arrives at its `start_s`."""

    name: str
    block_tokens: int
    programs: tuple[Program, ...]
    open_loop: bool = False


def to_runs(ids: Sequence[int]) -> Runs:
    if not ids:
        return ()
    # A folder of traces holds hundreds of millions of ids, so the scan stays in C.
    breaks = compress(count(1), map(ne, map(sub, ids[1:], ids), repeat(1)))
    return tuple(range(ids[start], ids[stop - 1] + 1) for start, stop in pairwise([0, *breaks, len(ids)]))


def split_runs(runs: Iterable[range], blocks: int) -> tuple[Runs, Runs]:
    """The first `blocks` ids, and the rest."""
    head, rest = [], []
    for run in runs:
        if taken := run[:blocks]:
            head.append(taken)
        if left := run[blocks:]:
            rest.append(left)
        blocks -= len(taken)
    return tuple(head), tuple(rest)
