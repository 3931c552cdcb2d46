"""The speed of decoding, from the times in a recording. It serves for a server that does not time its own steps."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import msgspec

from aginfer.lab.bench.score import percentile
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.traces.files import json_values, trace_files
from aginfer.recording import KEY, Line

_LEAST_OUTPUT_TOKENS = 4
_PERCENTILE = 2
"""Most replies also waited, or stalled behind others' prefills. On a server in overload nearly all did."""


def read_replies(paths: Sequence[Path]) -> list[Line]:
    """Of files that have been read as a trace already. Other traces than recordings have none."""
    files = (file for path in paths for file in trace_files(path))
    values = (value for file in files for _, value in json_values(file, lambda _: None))
    lines = (value for value in values if isinstance(value, dict) and KEY in value)
    return [msgspec.convert(line | {"blocks": []}, Line, strict=False) for line in lines]


def decode_factor(replies: Sequence[Line], hardware: Hardware, replicas: int) -> float | None:
    """How many times longer decoding took than the hardware's costs say."""
    token_seconds, costs, factors = _token_seconds(replies), hardware.idle_costs, []
    for reply in replies:
        start_s, end_s = _in_engine_s(reply)
        cached_tokens = min(reply.prompt_tokens, reply.cached_tokens or 0)
        decode_s = end_s - start_s - costs.first_token_s(reply.prompt_tokens, cached_tokens)
        # An engine that does not report hits may have prefilled none of it.
        decode_s = end_s - start_s if reply.cached_tokens is None else decode_s
        if reply.output_tokens >= _LEAST_OUTPUT_TOKENS and decode_s > 0:
            beside_tokens = (token_seconds[end_s] - token_seconds[start_s]) / (end_s - start_s) - reply.prompt_tokens
            batch_tokens = min(hardware.hbm_tokens, reply.prompt_tokens + beside_tokens / replicas)
            factors.append(decode_s / (reply.output_tokens - 1) / costs.decode_step_s(batch_tokens))
    return percentile(sorted(factors), _PERCENTILE) if factors else None


def _in_engine_s(reply: Line) -> tuple[float, float]:
    return reply.sent_at_s + reply.held_s, reply.sent_at_s + reply.duration_s


def _token_seconds(replies: Sequence[Line]) -> dict[float, float]:
    """The integral of the prompt tokens in the engine, up to each time at which a turn entered or left it."""
    changes: dict[float, int] = defaultdict(int)
    for reply in replies:
        start_s, end_s = _in_engine_s(reply)
        changes[start_s] += reply.prompt_tokens
        changes[end_s] -= reply.prompt_tokens
    integral, tokens = dict.fromkeys(changes, 0.0), 0
    for earlier_s, later_s in pairwise(sorted(changes)):
        tokens += changes[earlier_s]
        integral[later_s] = integral[earlier_s] + tokens * (later_s - earlier_s)
    return integral
