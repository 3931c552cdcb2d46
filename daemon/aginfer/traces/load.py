"""Reads files and folders in any supported format into one trace."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from aginfer.traces import mooncake, weka
from aginfer.traces.files import json_values, trace_files
from aginfer.traces.model import Program, Trace, TraceError


class _Entry(msgspec.Struct):
    program: Program
    block_tokens: int
    open_loop: bool = False
    global_ids: bool = False

    @property
    def kind(self) -> str:
        if self.open_loop:
            return "a Mooncake request"
        return f"a WEKA program with {'global' if self.global_ids else 'local'} {self.block_tokens}-token blocks"


def load_trace(paths: Sequence[Path]) -> Trace:
    entries: list[_Entry] = []
    for file in (file for path in paths for file in trace_files(path)):
        count_before = len(entries)
        for place, value in json_values(file):
            try:
                entry = _read_entry(value, default_name=str(len(entries)))
            except (msgspec.ValidationError, TraceError) as error:
                raise TraceError(f"{place}: {error}") from None
            if entries and entry.kind != entries[0].kind:
                raise TraceError(f"{place}: {entry.kind} cannot be replayed with {entries[0].kind}")
            entries.append(entry)
        if len(entries) == count_before:
            raise TraceError(f"{file}: the file holds no records")

    name = ", ".join(path.absolute().name for path in paths)
    programs = [entry.program for entry in entries if entry.program.turns]
    if not programs:
        raise TraceError(f"{name}: no program makes a model call")
    first = entries[0]
    if first.global_ids:
        programs = weka.mark_shared(programs)
    if first.open_loop:
        programs.sort(key=lambda program: program.start_s)
    return Trace(name, first.block_tokens, tuple(programs), first.open_loop)


def _read_entry(value: object, default_name: str) -> _Entry:
    if isinstance(value, dict) and "requests" in value:
        recording = msgspec.convert(value, weka.Recording, strict=False)
        name = default_name if recording.id is None else str(recording.id)
        program = weka.to_program(name, recording.requests, recording.block_size)
        return _Entry(program, recording.block_size, global_ids=recording.hash_id_scope == "global")
    if isinstance(value, dict) and not value.keys().isdisjoint(("timestamp", "input_length")):
        request = msgspec.convert(value, mooncake.Request, strict=False)
        return _Entry(mooncake.to_program(default_name, request), mooncake.BLOCK_TOKENS, open_loop=True)
    raise TraceError("expected a WEKA program (with `requests`) or a Mooncake request (with `input_length`)")
