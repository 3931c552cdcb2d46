"""Which program a request belongs to, by what its client says."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

from msgspec import Raw
from starlette.exceptions import HTTPException

from aginfer.protocol import PROGRAM_HEADER
from aginfer.proxy.callers import ANONYMOUS, Caller
from aginfer.proxy.request import RequestFields, read_fields
from aginfer.proxy.values import read_scalar

MAX_ID_BYTES = 256
_SESSION_HEADERS = (
    "x-dynamo-session-id",
    "thread-id",
    # A subagent of OpenCode 2 sends its parent's id in the two after this.
    "x-opencode-session-id",
    "x-session-affinity",
    "x-session-id",
    "x-litellm-session-id",
)
_PARENT_HEADERS = ("x-dynamo-parent-session-id", "x-codex-parent-thread-id", "x-parent-session-id")
_LIKE_AN_ESCAPE = re.compile(rb"%(?=[0-9A-Fa-f]{2})")
_USER_ID_SESSION = re.compile(rb"_session_([\w-]+)$")


@dataclass(frozen=True, slots=True)
class Identity:
    name: str | None
    parent: str | None
    key_digest: str
    is_final: bool


def canonical_id(name: bytes) -> str:
    """Percent-encoded where need be, so that it is plain text in a header, a log and a page. `unquote` undoes it."""
    return quote(_LIKE_AN_ESCAPE.sub(b"%25", name), safe=string.punctuation)


def identify(headers: Mapping[str, str], fields: RequestFields, caller: Caller = ANONYMOUS) -> Identity:
    def header(name: str) -> bytes | None:
        return headers[name].encode("latin-1") if name in headers else None

    def first_of(names: tuple[str, ...]) -> bytes | None:
        return next(filter(None, map(header, names)), None)

    session = header("x-claude-code-session-id") or _session_in_metadata(fields.metadata)
    if session and (agent := header("x-claude-code-agent-id")):
        parent: bytes | None = b"/".join(filter(None, (session, header("x-claude-code-parent-agent-id"))))
        session += b"/" + agent
    else:
        parent = first_of(_PARENT_HEADERS)
    name = (
        header(PROGRAM_HEADER)
        or _text(fields.program_id)
        or _text(read_fields(fields.extra_body).program_id)
        or session
        or first_of(_SESSION_HEADERS)
        or _text(fields.session_id)
        or header("x-smg-routing-key")
    )
    # A tenant's names are its own from the start, so that no other can probe them, or take them after a restart.
    suffix = f"~{caller.key_digest}" if caller.is_tenant else ""
    return Identity(
        _checked_id(name) + suffix if name else None,
        _checked_id(parent) + suffix if parent else None,
        caller.key_digest,
        headers.get("x-dynamo-session-final", "").lower() == "true",
    )


def _checked_id(name: bytes) -> str:
    if len(name) > MAX_ID_BYTES:
        raise HTTPException(400, f"a program id may have at most {MAX_ID_BYTES} bytes")
    return canonical_id(name)


def _text(field: Raw) -> bytes | None:
    value = read_scalar(field)
    return None if value is None else str(value).encode()


def _session_in_metadata(metadata: Raw) -> bytes | None:
    user_id = _text(read_fields(metadata).user_id) or b""
    if match := _USER_ID_SESSION.search(user_id[-MAX_ID_BYTES:]):
        return match[1]
    return _text(read_fields(user_id).session_id)
