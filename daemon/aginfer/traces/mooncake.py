"""Mooncake's format: one JSON object a request, with block ids that hold across the file and no program ids."""

from typing import Annotated

from msgspec import Meta, Struct

from aginfer.traces.model import Program, TraceError, Turn, to_runs

BLOCK_TOKENS = 512


class Request(Struct):
    timestamp: Annotated[float, Meta(ge=0, lt=1e18)]
    input_length: Annotated[int, Meta(ge=0)]
    output_length: Annotated[int, Meta(ge=0)]
    hash_ids: list[int]


def to_program(name: str, request: Request) -> Program:
    whole, partial = divmod(request.input_length, BLOCK_TOKENS)
    # The format does not state its block size, so this is the only sign of a file that uses another.
    if len(request.hash_ids) not in (whole, whole + bool(partial)):
        raise TraceError(
            f"{len(request.hash_ids)} `hash_ids` do not fit {request.input_length} tokens in blocks of {BLOCK_TOKENS}"
        )
    turn = Turn(request.input_length, request.output_length, to_runs(request.hash_ids[:whole]), shared_blocks=whole)
    return Program(name, (turn,), start_s=request.timestamp / 1000)
