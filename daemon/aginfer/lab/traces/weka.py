"""WEKA's format: one JSON object a program, with `hash_ids` or their run-length form `hash_runs`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from aginfer.lab.traces.coverage import Coverage, sign_of_wrong_block_size
from aginfer.lab.traces.model import Program, Runs, Subagent, TraceError, Turn, split_runs, to_runs
from aginfer.lab.traces.numbers import BlockId, BlockTokens, DurationMs
from aginfer.recording import DurationS, TimeS, Tokens


class Call(Struct, tag="n", kw_only=True):
    prompt_tokens: Tokens = field(name="in")
    output_tokens: Tokens = field(name="out")
    t: TimeS | None = None
    api_time: DurationS | None = None
    think_time: DurationS | None = None
    hash_ids: list[BlockId] | None = None
    hash_runs: list[BlockId] | None = None
    stop: str | None = None
    tool: str | None = None


class StreamedCall(Call, tag="s"):
    pass


class Spawn(Struct, tag="subagent"):
    """Its `t` is not used: recordings put either the start or the end there, and its place in the list says enough."""

    requests: list["Call | StreamedCall | Spawn"]
    agent_id: str = "subagent"
    t: TimeS | None = None
    duration_ms: DurationMs | None = None


class Recording(Struct):
    requests: list[Call | StreamedCall | Spawn]
    id: str | int | None = None
    block_size: BlockTokens = 64
    hash_id_scope: Literal["local", "global"] = "local"


def to_program(name: str, recording: Recording) -> tuple[Program, list[Coverage]]:
    calls: list[Coverage] = []
    program = _program(name, recording.requests, recording.block_size, "$", calls)
    if sign := sign_of_wrong_block_size(calls):
        advice = "Give the program its true `block_size`"
        raise TraceError(f"{name} has the wrong block size: {sign.misfit()}. {advice} - at `{sign.at}`")
    return program, calls


def _program(name: str, requests: Sequence[Call | Spawn], block_tokens: int, at: str, calls: list[Coverage]) -> Program:
    turns: list[Turn] = []
    subagents: list[Subagent] = []
    previous: Call | None = None
    for index, request in enumerate(requests):
        request_at = f"{at}.requests[{index}]"
        if isinstance(request, Spawn):
            child = _program(f"{name}/{request.agent_id}", request.requests, block_tokens, request_at, calls)
            if child.turns:
                subagents.append(Subagent(child, max(0, len(turns) - 1), _duration_s(request)))
            continue
        try:
            runs = _runs(request)
            gap_s = turns.pop().gap_s if _repeats(previous, request) else _gap_s(previous, request)
        except TraceError as error:
            raise TraceError(f"request {index} of {name} {error} - at `{request_at}`") from None
        calls.append(Coverage.of(runs, request.prompt_tokens, block_tokens, request_at))
        blocks, _ = split_runs(runs, request.prompt_tokens // block_tokens)
        turns.append(
            Turn(request.prompt_tokens, request.output_tokens, blocks, gap_s, request.stop or "", request.tool)
        )
        previous = request
    return Program(name, tuple(turns), tuple(subagents))


def mark_shared(programs: Sequence[Program]) -> list[Program]:
    """For programs with global ids: mark the blocks that several of them use, so that replays keep sharing those."""
    users: Counter[int] = Counter()
    for program in programs:
        users.update(set(chain.from_iterable(set(_family_runs(program)))))

    def shared_blocks(turn: Turn) -> int:
        return sum(1 for _ in takewhile(lambda block: users[block] > 1, chain.from_iterable(turn.blocks)))

    def mark(program: Program) -> Program:
        return replace(
            program,
            turns=tuple(replace(turn, shared_blocks=shared_blocks(turn)) for turn in program.turns),
            subagents=tuple(replace(child, program=mark(child.program)) for child in program.subagents),
        )

    return [mark(program) for program in programs]


def _family_runs(program: Program) -> Iterator[range]:
    for turn in program.turns:
        yield from turn.blocks
    for child in program.subagents:
        yield from _family_runs(child.program)


def _runs(call: Call) -> Runs:
    if call.hash_runs is not None:
        starts, counts = call.hash_runs[::2], call.hash_runs[1::2]
        if len(starts) != len(counts):
            raise TraceError("has `hash_runs` that are not pairs of a start and a count")
        return tuple(range(start, start + count) for start, count in zip(starts, counts, strict=True))
    if call.hash_ids is None:
        raise TraceError("has neither `hash_ids` nor `hash_runs`")
    return to_runs(call.hash_ids)


def _repeats(previous: Call | None, call: Call) -> bool:
    """Some recordings hold each turn twice: streamed, and then plain with the same prompt and the real stop reason."""
    return (
        isinstance(previous, StreamedCall)
        and not isinstance(call, StreamedCall)
        and (previous.prompt_tokens, previous.hash_ids, previous.hash_runs)
        == (call.prompt_tokens, call.hash_ids, call.hash_runs)
    )


def _gap_s(previous: Call | None, call: Call) -> float:
    if previous is None:
        return 0.0
    if call.think_time is not None:
        return call.think_time
    if call.t is None or previous.t is None:
        raise TraceError("needs `think_time`, or `t` on itself and on the call before it")
    return max(0.0, call.t - previous.t - (previous.api_time or 0.0))


def _duration_s(spawn: Spawn) -> float:
    if spawn.duration_ms is not None:
        return spawn.duration_ms / 1000
    calls = [request for request in spawn.requests if isinstance(request, Call)]
    return max(0.0, (calls[-1].t or 0.0) + (calls[-1].api_time or 0.0) - (calls[0].t or 0.0))
