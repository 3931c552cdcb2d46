"""Reads a recording into programs."""

from bisect import bisect_left, bisect_right
from collections import defaultdict

from msgspec import Struct, convert

from aginfer.lab.traces.model import Program, Runs, Subagent, TraceError, Turn, split_runs
from aginfer.recording import BLOCK_BYTES, KEY, VERSION, Line, starts_as_recorded

BLOCK_TOKENS = 64
"""Of the trace that a recording is read into."""
_MAX_DEPTH = 16


def is_cut(line: str) -> bool:
    return starts_as_recorded(line) and not ('"blocks"' in line and line.rstrip().endswith("}"))


class _Served(Struct):
    line: Line
    blocks: Runs

    @property
    def done_at_s(self) -> float:
        return self.line.sent_at_s + self.line.duration_s


class Recording:
    """Gathers lines into programs."""

    def __init__(self) -> None:
        self._served: dict[str, list[_Served]] = defaultdict(list)
        self._prefixes: dict[str, tuple[int, Runs]] = {}
        """For each recorded block: the token at which it ends, and the blocks of the first prompt that had it."""
        self._next_id = 0

    def add(self, value: dict[str, object]) -> None:
        if value[KEY] != VERSION:
            raise TraceError(
                f"this aginfer reads recordings of version {VERSION}, and not {value[KEY]!r} - at `$.{KEY}`"
            )
        line = convert(value, Line, strict=False)
        if len(line.blocks) != line.prompt_bytes // BLOCK_BYTES:
            raise TraceError(
                f"{len(line.blocks)} `blocks` do not fit a prompt of {line.prompt_bytes} bytes - at `$.blocks`"
            )
        self._served[line.program].append(_Served(line, self._token_blocks(line)))
        line.blocks = []

    def _token_blocks(self, line: Line) -> Runs:
        """A prefix keeps the tokens that it was first given, and the prompt's others are spread over its new bytes."""
        known = bisect_left(line.blocks, True, key=lambda block: block not in self._prefixes)
        start, earlier = self._prefixes[line.blocks[known - 1]] if known else (0, ())
        start = min(start, line.prompt_tokens)
        blocks, _ = split_runs(earlier, start // BLOCK_TOKENS)
        if fresh := range(self._next_id, self._next_id + line.prompt_tokens // BLOCK_TOKENS - start // BLOCK_TOKENS):
            joins = blocks and blocks[-1].stop == fresh.start
            blocks = (*blocks[:-1], range(blocks[-1].start, fresh.stop)) if joins else (*blocks, fresh)
            self._next_id = fresh.stop
        new_tokens, new_bytes = line.prompt_tokens - start, line.prompt_bytes - known * BLOCK_BYTES
        for count, block in enumerate(line.blocks[known:], 1):
            self._prefixes[block] = start + new_tokens * count * BLOCK_BYTES // new_bytes, blocks
        return blocks

    def programs(self) -> list[Program]:
        for served in self._served.values():
            served.sort(key=lambda turn: turn.line.sent_at_s)
        children: dict[str | None, list[str]] = defaultdict(list)
        depths: dict[str, int] = {}
        # A parent must have begun first, which rules out cycles. Any other program stands alone.
        for name in sorted(self._served, key=lambda name: self._served[name][0].line.sent_at_s):
            parent = self._served[name][-1].line.parent or ""
            is_child = depths.get(parent, _MAX_DEPTH) < _MAX_DEPTH
            depths[name] = depths[parent] + 1 if is_child else 0
            children[parent if is_child else None].append(name)
        return [self._program(name, children) for name in children[None]]

    def _program(self, name: str, children: dict[str | None, list[str]]) -> Program:
        served, turns, subagents = self._served[name], [], []
        idle_since = served[0].line.sent_at_s
        for turn in served:
            line = turn.line
            gap_s = round(max(0.0, line.sent_at_s - idle_since), 3)
            turns.append(Turn(line.prompt_tokens, line.output_tokens, turn.blocks, gap_s, line.stop, line.tool))
            idle_since = max(idle_since, turn.done_at_s)
        for child in children[name]:
            began_at_s, ended_at_s = self._served[child][0].line.sent_at_s, self._served[child][-1].done_at_s
            after_turn = bisect_right(served, began_at_s, key=lambda turn: turn.line.sent_at_s) - 1
            subagents.append(Subagent(self._program(child, children), after_turn, round(ended_at_s - began_at_s, 3)))
        return Program(name, tuple(turns), tuple(subagents))
