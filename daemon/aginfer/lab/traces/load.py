"""Reads files and folders in any supported format into one trace."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from aginfer.lab.traces import mooncake, recorded, weka
from aginfer.lab.traces.coverage import Coverage, misfits
from aginfer.lab.traces.files import json_values, trace_files
from aginfer.lab.traces.model import Program, Trace, TraceError
from aginfer.recording import KEY


class _Format(msgspec.Struct, frozen=True):
    entry: str
    block_tokens: int
    open_loop: bool = False
    global_ids: bool = False


_RECORDED = _Format("a recorded turn", recorded.BLOCK_TOKENS, global_ids=True)
_MOONCAKE = _Format("a Mooncake request", mooncake.BLOCK_TOKENS, open_loop=True)


def load_trace(paths: Sequence[Path], warn: Callable[[str], None] = warnings.warn) -> Trace:
    programs: list[Program] = []
    calls: list[Coverage] = []
    recording, first = recorded.Recording(), None
    for file in (file for path in paths for file in trace_files(path)):
        found = None
        for place, value in json_values(file, warn):
            try:
                found = _read_entry(value, programs, calls, recording)
            except (msgspec.ValidationError, TraceError) as error:
                raise TraceError(place.explain(error)) from None
            if found != (first := first or found):
                raise TraceError(place.explain(f"{found.entry} cannot be replayed with {first.entry}"))
        if found is None:
            raise TraceError(f"{file}: the file holds no records")

    name = ", ".join(path.absolute().name for path in paths)
    programs = [program for program in programs if program.turns] + recording.programs()
    if first is None or not programs:
        raise TraceError(f"{name}: no program makes a model call")
    if first is _MOONCAKE:
        mooncake.check_block_size(name, calls)
    if odd := misfits(calls):
        warn(
            f"{name}: in {len(odd):,} of {len(calls):,} calls, the block ids and the tokens disagree. In the first, "
            f"{odd[0].misfit()}. Tokens that have no id are shared with nothing, and spare ids are left out"
        )
    if first.global_ids:
        programs = weka.mark_shared(programs)
    if first.open_loop:
        programs.sort(key=lambda program: program.start_s)
    return Trace(name, first.block_tokens, tuple(programs), first.open_loop)


def _read_entry(
    value: object, programs: list[Program], calls: list[Coverage], recording: recorded.Recording
) -> _Format:
    """Adds the value to the programs, or to the recording, whose programs are whole only at its end."""
    default_name = str(len(programs))
    if isinstance(value, dict) and KEY in value:
        recording.add(value)
        return _RECORDED
    if isinstance(value, dict) and "requests" in value:
        entry = msgspec.convert(value, weka.Recording, strict=False)
        name = default_name if entry.id is None else str(entry.id)
        program, its_calls = weka.to_program(name, entry)
        programs.append(program)
        calls += its_calls
        about = f"a WEKA program with {entry.hash_id_scope} {entry.block_size}-token blocks"
        return _Format(about, entry.block_size, global_ids=entry.hash_id_scope == "global")
    if isinstance(value, dict) and not value.keys().isdisjoint(("timestamp", "input_length")):
        program, call = mooncake.to_program(default_name, msgspec.convert(value, mooncake.Request, strict=False))
        programs.append(program)
        calls.append(call)
        return _MOONCAKE
    raise TraceError(
        "expected a WEKA program (with `requests`), a Mooncake request (with `input_length`) "
        f"or a recorded turn (with `{KEY}`)"
    )
