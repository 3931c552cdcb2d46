"""Reads and edits a request's body, within bounds of memory and time."""

import functools
import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
import zstandard
from msgspec import Raw, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request

MAX_BODY_BYTES = 64 << 20
RANK_HEADER = "x-data-parallel-rank"
MAX_DECODED_BYTES = 16 << 20
_MAX_DECODED_VALUES = 1 << 18
_decoder = functools.cache(msgspec.json.Decoder)
_ABSENT = Raw()
_MAX_MEMBERS = 1024
_MAX_PRIORITY = 1 << 53
_MAX_OUTPUT_TOKENS = 1 << 31
_RANK_HEADERS = ("x-override-routed-dp-rank", RANK_HEADER)
"""In SGLang's order. Both outrank the body."""
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Label = Annotated[str, msgspec.Meta(max_length=256)]
_EVERYWHERE = "program_id session_id extra_body metadata cache_salt routed_dp_rank stream priority service_tier"
_CHATS = "model tools tool_choice"
_NATIVE = "lora_path extra_key session_params images_config mm_processor_kwargs"
_VISION = "video_config max_dynamic_patch min_dynamic_patch"
_READ_ON = {
    "/v1/chat/completions": f"{_CHATS} {_NATIVE} {_VISION} messages input_ids task chat_template_kwargs thinking "
    "reasoning reasoning_effort max_tokens max_completion_tokens",
    "/v1/messages": f"{_CHATS} system messages thinking output_config max_tokens",
    "/v1/responses": f"{_CHATS} instructions input previous_response_id extra_key chat_template_kwargs reasoning "
    "max_output_tokens",
    "/v1/completions": f"{_NATIVE} model prompt max_tokens",
    "/generate": f"{_NATIVE} {_VISION} text input_ids sampling_params image_data video_data audio_data "
    "bidir_prefix_len positional_embed_overrides",
}


def plain_body(request: Request, body: bytes) -> bytes:
    """The body as the engine will read it. It can be far larger than what was sent, so keep it over no `await`."""
    if _is_compressed(request):
        body = unzstd(body, MAX_BODY_BYTES + 1)
        check_size(len(body), MAX_BODY_BYTES)
    return body


def _is_compressed(request: Request) -> bool:
    return request.headers.get("x-body-compressed") == "zstd"


def check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise HTTPException(413, f"the request body is over the limit of {max_bytes >> 20} MiB")


def unzstd(data: bytes, max_bytes: int) -> bytes:
    """No more than `max_bytes` are ever made. Data that is not zstd is returned as it is, for the engine to judge."""
    reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    try:
        return reader.read(max_bytes)
    except zstandard.ZstdError:
        return data


def read_value(field: bytes | Raw, kind: Any) -> Any:
    """None if it is absent, of another kind, or too large to build an object for each of its values.

    What is wrong with it is for the engine to say.
    """
    if len(field) > MAX_DECODED_BYTES:
        return None
    # A value takes two bytes at least, and follows one of these.
    if len(field) > 2 * _MAX_DECODED_VALUES and sum(map(bytes(field).count, (b",", b"{", b"["))) > _MAX_DECODED_VALUES:
        return None
    return read_flat(field, kind)


def read_flat(field: bytes | Raw, kind: Any) -> Any:
    """For a kind that is small whatever the document holds."""
    try:
        return _decoder(kind).decode(field) if field else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def read_scalar(field: Raw) -> str | int | None:
    value: str | int | None = read_value(field, str | int)
    return value


def is_given(field: bytes | Raw) -> bool:
    return bool(field) and (len(field) != len(b"null") or bytes(field) != b"null")


class Medium(Struct, gc=False):
    url: str | None = None
    data: str | None = None
    detail: str | None = None


class Item(Struct, gc=False):
    """A message, a block of one, a tool call, or an item of the Responses API.

    SGLang turns Messages and Responses into Chat Completions, and hands a template only the members declared here. So a
    member that is not declared, such as a cache mark or an item's status, is no part of a prompt.
    """

    role: str | None = None
    type: str | None = None
    content: "str | list[Item] | None" = None
    text: str | None = None
    name: str | None = None
    tool_name: str | None = None
    title: str | None = None
    clear_at: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    encrypted_content: str | None = None
    summary: "list[Item] | None" = None
    id: str | None = None
    call_id: str | None = None
    tool_call_id: str | None = None
    tool_use_id: str | None = None
    tool_calls: "list[Item] | None" = None
    function: "Item | None" = None
    arguments: Any = None
    input: Any = None
    output: "str | list[Item] | None" = None
    tool: Any = None
    tools: Any = None
    detail: str | None = None
    source: Medium | str | None = None
    image_url: Medium | str | None = None
    video_url: Medium | str | None = None
    audio_url: Medium | str | None = None
    input_audio: Medium | None = None


class RequestFields(msgspec.Struct):
    """Every field stays raw: judging it is left to the engine, and a huge one builds no objects."""

    # Whose it is.
    program_id: Raw = Raw()
    session_id: Raw = Raw()
    extra_body: Raw = Raw()
    metadata: Raw = Raw()
    user_id: Raw = Raw()
    previous_response_id: Raw = Raw()
    request_id: Raw = Raw()
    # How it wants to be served.
    stream: Raw = Raw()
    priority: Raw = Raw()
    service_tier: Raw = Raw()
    max_tokens: Raw = Raw()
    max_completion_tokens: Raw = Raw()
    max_output_tokens: Raw = Raw()
    # Its prompt.
    tools: Raw = Raw()
    tool_choice: Raw = Raw()
    system: Raw = Raw()
    instructions: Raw = Raw()
    messages: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()
    text: Raw = Raw()
    input_ids: Raw = Raw()
    sampling_params: Raw = Raw()
    # Its namespace.
    model: Raw = Raw()
    lora_path: Raw = Raw()
    cache_salt: Raw = Raw()
    extra_key: Raw = Raw()
    routed_dp_rank: Raw = Raw()
    session_params: Raw = Raw()
    chat_template_kwargs: Raw = Raw()
    thinking: Raw = Raw()
    reasoning: Raw = Raw()
    reasoning_effort: Raw = Raw()
    output_config: Raw = Raw()
    task: Raw = Raw()
    bidir_prefix_len: Raw = Raw()
    positional_embed_overrides: Raw = Raw()
    image_data: Raw = Raw()
    video_data: Raw = Raw()
    audio_data: Raw = Raw()
    images_config: Raw = Raw()
    video_config: Raw = Raw()
    mm_processor_kwargs: Raw = Raw()
    max_dynamic_patch: Raw = Raw()
    min_dynamic_patch: Raw = Raw()


class _Sampling(Struct):
    n: int | None = None
    beam_width: int | None = None
    max_new_tokens: int | None = None


class Options(Struct, frozen=True):
    """How a request asks to be served."""

    is_streamed: bool = False
    priority: int = 0
    service_tier: str | None = None
    model: str | None = None
    max_output_tokens: int | None = None
    """For each sequence."""
    samples: int = 1
    """Of each prompt, on /generate. A beam search gives one."""
    dp_rank: int | None = None

    @classmethod
    def of(cls, headers: Mapping[str, str], fields: RequestFields) -> Self:
        # A batch may give its parameters once for each prompt, with the same `n`.
        given = read_value(fields.sampling_params, _Sampling | list[_Sampling]) or _Sampling()
        batch: list[_Sampling] = given if isinstance(given, list) else [given]
        spelled = (fields.max_completion_tokens, fields.max_tokens, fields.max_output_tokens)
        limits = [read_flat(field, int) for field in spelled if is_given(field)][:1]
        limits = limits or [sampling.max_new_tokens for sampling in batch]
        is_limited = all(limit is not None and limit >= 0 for limit in limits)
        rank = next((headers[name].encode("latin-1") for name in _RANK_HEADERS if name in headers), None)
        return cls(
            is_streamed=bool(read_flat(fields.stream, bool)),
            priority=max(-_MAX_PRIORITY, min(read_flat(fields.priority, int) or 0, _MAX_PRIORITY)),
            service_tier=read_flat(fields.service_tier, _Label),
            model=read_flat(fields.model, _Label),
            max_output_tokens=min(max(limits), _MAX_OUTPUT_TOKENS) if is_limited else None,
            samples=1 if (batch[0].beam_width or 1) > 1 else max(batch[0].n or 1, 1),
            dp_rank=read_flat(rank or fields.routed_dp_rank, _Count),
        )


class _Conversation(RequestFields):
    """The usual request, whose bulk is decoded in the one pass over its body."""

    messages: list[Item] = Raw()  # type: ignore[assignment]
    input: str | list[Item] = Raw()  # type: ignore[assignment]


_IGNORED_ON = {
    route: set(RequestFields.__struct_fields__) - {*_EVERYWHERE.split(), *names.split()}
    for route, names in _READ_ON.items()
}


def read_fields(body: bytes | Raw) -> RequestFields:
    return read_flat(body, RequestFields) or RequestFields()


def read_turn(body: bytes, route: str) -> RequestFields:
    """Only the fields that the engine heeds on a route: `text` is a prompt on one, and a format on another."""
    fields: RequestFields = read_value(body, _Conversation) or read_fields(body)
    for name in _IGNORED_ON[route]:
        setattr(fields, name, _ABSENT)
    return fields


class _MemberName(str):
    """A type that msgspec does not know, so that it asks for each."""


def read_members(document: bytes | Raw) -> dict[str, Raw] | None:
    """None unless it is a JSON object of a sane width. Of two members with one name the last counts, as in SGLang."""
    counter = itertools.count()

    def counted(_: type, name: str) -> _MemberName:
        if next(counter) >= _MAX_MEMBERS:
            raise ValueError("too many members")
        return _MemberName(name)

    try:
        members = msgspec.json.decode(document, type=dict[_MemberName, Raw], dec_hook=counted)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return {str(name): value for name, value in members.items()}


def written_body(request: Request, members: Mapping[str, object]) -> bytes:
    """In place of the request's own, and compressed if that was. A raw member keeps its bytes."""
    body = msgspec.json.encode(members)
    return zstandard.compress(body, 1) if _is_compressed(request) else body
