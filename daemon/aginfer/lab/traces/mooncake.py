"""Mooncake's format: one JSON object a request, with block ids that hold across the file and no program ids."""

from msgspec import Struct

from aginfer.lab.traces.model import Program, TraceError, Turn, to_runs
from aginfer.lab.traces.numbers import BlockId, TimeMs, block_misfit
from aginfer.recording import Tokens

BLOCK_TOKENS = 512


class Request(Struct):
    timestamp: TimeMs
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[BlockId]


def to_program(name: str, request: Request) -> Program:
    whole, partial = divmod(request.input_length, BLOCK_TOKENS)
    # The format does not state its block size, so this is the only sign of a file that uses another.
    if len(request.hash_ids) not in (whole, whole + bool(partial)):
        misfit = block_misfit(len(request.hash_ids), request.input_length, BLOCK_TOKENS)
        raise TraceError(f"{misfit}. Mooncake's format has no other size - at `$.hash_ids`")
    turn = Turn(request.input_length, request.output_length, to_runs(request.hash_ids[:whole]), shared_blocks=whole)
    return Program(name, (turn,), start_s=request.timestamp / 1000)
