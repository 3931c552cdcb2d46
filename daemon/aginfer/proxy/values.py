"""Decodes a client's JSON within bounds of memory and time. What is wrong with it is for the engine to say."""

import functools
from typing import Any

import msgspec
from msgspec import Raw

MAX_DECODED_BYTES = 16 << 20
_MAX_DECODED_VALUES = 1 << 18

_decoder = functools.cache(msgspec.json.Decoder)


def read_value(field: bytes | Raw, kind: Any) -> Any:
    """None if it is absent, of another kind, or too large to build an object for each of its values."""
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
