"""Mooncake's format: one JSON object a request, with block ids that hold across the file and no program ids."""

from collections.abc import Sequence

from msgspec import Struct

from aginfer.lab.traces.coverage import Coverage, sign_of_wrong_block_size
from aginfer.lab.traces.model import Program, TraceError, Turn, to_runs
from aginfer.lab.traces.numbers import BlockId, TimeMs
from aginfer.recording import Tokens

BLOCK_TOKENS = 512


class Request(Struct):
    timestamp: TimeMs
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[BlockId]


def to_program(name: str, request: Request) -> tuple[Program, Coverage]:
    call = Coverage(len(request.hash_ids), request.input_length, BLOCK_TOKENS)
    if call.is_impossible:
        raise TraceError(f"{_wrong_size(call)} - at `$.hash_ids`")
    ids = request.hash_ids[: request.input_length // BLOCK_TOKENS]
    turn = Turn(request.input_length, request.output_length, to_runs(ids), shared_blocks=len(ids))
    return Program(name, (turn,), start_s=request.timestamp / 1000), call


def check_block_size(name: str, calls: Sequence[Coverage]) -> None:
    """The format does not state its block size, so the ids are the only sign of a file that uses another."""
    if sign := sign_of_wrong_block_size(calls):
        raise TraceError(f"{name}: {_wrong_size(sign)}")


def _wrong_size(call: Coverage) -> str:
    return f"{call.misfit()}. Mooncake's format has no other size"
