"""The few things that the daemon reads from a request. The body itself goes on untouched."""

import msgspec
from msgspec import Raw


class RequestFields(msgspec.Struct):
    """Every field stays raw: judging it is left to the engine, and a huge one builds no objects."""

    program_id: Raw = Raw()
    session_id: Raw = Raw()
    extra_body: Raw = Raw()
    metadata: Raw = Raw()
    user_id: Raw = Raw()
    tools: Raw = Raw()
    system: Raw = Raw()
    instructions: Raw = Raw()
    messages: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()
    text: Raw = Raw()
    input_ids: Raw = Raw()
    previous_response_id: Raw = Raw()
    sampling_params: Raw = Raw()
    n: Raw = Raw()


_FIELDS = msgspec.json.Decoder(RequestFields)
_SCALAR: msgspec.json.Decoder[str | int] = msgspec.json.Decoder(str | int)


def read_fields(body: bytes | Raw) -> RequestFields:
    try:
        return _FIELDS.decode(body) if body else RequestFields()
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return RequestFields()


def read_scalar(field: Raw) -> str | int | None:
    try:
        return _SCALAR.decode(field) if field else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
