"""The few things that the daemon reads from a request. The body itself goes on untouched."""

from typing import Annotated, Self

import msgspec
from msgspec import Raw

from aginfer.proxy.messages import Item
from aginfer.proxy.values import read_flat, read_value

_ABSENT = Raw()
_MAX_PRIORITY = 1 << 53
_Tier = Annotated[str, msgspec.Meta(max_length=64)]


class RequestFields(msgspec.Struct):
    """Every field stays raw: judging it is left to the engine, and a huge one builds no objects."""

    # Whose it is.
    program_id: Raw = Raw()
    session_id: Raw = Raw()
    extra_body: Raw = Raw()
    metadata: Raw = Raw()
    user_id: Raw = Raw()
    previous_response_id: Raw = Raw()
    # How it wants to be served.
    stream: Raw = Raw()
    priority: Raw = Raw()
    service_tier: Raw = Raw()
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


class Wishes(msgspec.Struct, frozen=True):
    """How a request wants to be served."""

    is_streamed: bool
    priority: int
    service_tier: str | None

    @classmethod
    def of(cls, fields: RequestFields) -> Self:
        priority = max(-_MAX_PRIORITY, min(read_flat(fields.priority, int) or 0, _MAX_PRIORITY))
        tier = read_flat(fields.service_tier, _Tier)
        return cls(bool(read_flat(fields.stream, bool)), priority, tier)


class _Conversation(RequestFields):
    """The usual request, whose bulk is decoded in the one pass over its body."""

    messages: list[Item] = Raw()  # type: ignore[assignment]
    input: str | list[Item] = Raw()  # type: ignore[assignment]


_EVERYWHERE = "program_id session_id extra_body metadata cache_salt routed_dp_rank stream priority service_tier"
_CHATS = "model tools tool_choice"
_NATIVE = "lora_path extra_key session_params images_config mm_processor_kwargs"
_VISION = "video_config max_dynamic_patch min_dynamic_patch"
_READ_ON = {
    "/v1/chat/completions": f"{_CHATS} {_NATIVE} {_VISION} messages input_ids task chat_template_kwargs thinking "
    "reasoning reasoning_effort",
    "/v1/messages": f"{_CHATS} system messages thinking output_config",
    "/v1/responses": f"{_CHATS} instructions input previous_response_id extra_key chat_template_kwargs reasoning",
    "/v1/completions": f"{_NATIVE} model prompt",
    "/generate": f"{_NATIVE} {_VISION} text input_ids sampling_params image_data video_data audio_data "
    "bidir_prefix_len positional_embed_overrides",
}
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
