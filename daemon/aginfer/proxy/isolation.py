"""Keeps keys apart in an engine that knows only one.

SGLang has one space of request ids, stored responses, sessions and cached prefixes. So every name in a tenant's request
gains a tag that is made from its key, and the tag is taken out of the reply again. Nothing is stored, so it holds over
a restart, and it needs no plugin.

Callers that the classes file does not list keep their names, but for those that could reach a tenant's.
"""

import hashlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from msgspec import Raw
from starlette.exceptions import HTTPException

from aginfer.classes_file import PUBLIC_KV_GROUP
from aginfer.proxy.headers import Headers
from aginfer.proxy.request import is_given, read_members, read_value

_TAG_START, _TAG_DIGITS = "~", 32
_RESPONSE_START = "resp_"
"""SGLang looks up only the response ids that start so, and the tag goes after it."""
_TAGGED = re.compile(f"(?:{_RESPONSE_START})?{_TAG_START}")
_START_OF_A_UUID = re.compile("[0-9a-f]{0,32}")
"""A request that names no id gets 32 hex digits. A stream that repeats them is refused, and aborts it as it ends."""
_RID_HEADER = b"x-override-rid"


def _tag(kind: str, owner: str) -> str:
    return _TAG_START + hashlib.sha256(f"aginfer {kind} {owner}".encode()).hexdigest()[:_TAG_DIGITS]


def _tagged(name: str, tag: str) -> str:
    start = _RESPONSE_START if name.startswith(_RESPONSE_START) else ""
    return start + tag + name.removeprefix(start)


def new_response_id() -> str:
    return _RESPONSE_START + secrets.token_hex(16)


_UNLISTED_TAG = _tag("unlisted", "")


@dataclass(frozen=True, slots=True)
class Isolation:
    """What the engine calls one caller's things. By default, those of every caller that is not a tenant."""

    tag: str = _UNLISTED_TAG
    kv_tag: str = ""
    """Callers share KV if theirs are equal."""

    @classmethod
    def of_tenant(cls, key_sha256: str, kv_group: str | None) -> Self:
        tag = _tag("key", key_sha256)
        return cls(tag, tag if kv_group is None else "" if kv_group == PUBLIC_KV_GROUP else _tag("group", kv_group))

    @property
    def is_tenant(self) -> bool:
        return self.tag != _UNLISTED_TAG

    def request_id(self, name: str) -> str:
        """A response's id is one too. To abort a request, SGLang aborts all whose ids start with its id."""
        starts_others = _START_OF_A_UUID.fullmatch(name) or _RESPONSE_START.startswith(name)
        return _tagged(name, self.tag) if starts_others else self._session_id(name)

    def _session_id(self, name: str) -> str:
        return _tagged(name, self.tag) if self.is_tenant or _TAGGED.match(name) else name

    def _cache_salt(self, salt: str) -> str:
        return (self.kv_tag or (_UNLISTED_TAG if salt.startswith(_TAG_START) else "")) + salt

    def headers(self, headers: Headers) -> Headers:
        return [
            (name, self.request_id(value.strip().decode("latin-1")).encode("latin-1") if name == _RID_HEADER else value)
            for name, value in headers
        ]

    def body(self, body: bytes, route: str, takes_salt: bool) -> "EditedBody":
        """Raises 400 for one that cannot be read, in which the engine might find a name that is not seen here."""
        edited = EditedBody(body, "the request's body")
        session = edited.part("session_params")
        # A session's next turn names this one, and that name gets the tag too.
        edited.rename("rid", self.request_id, default=secrets.token_hex(16) if session else None)
        edited.rename("session_id", self._session_id)
        if route == "/v1/responses":
            edited.rename("previous_response_id", self.request_id)
            edited.rename("request_id", self.request_id, default=new_response_id() if self.is_tenant else None)
        if session:
            session.rename("id", self._session_id)
            session.rename("rid", self.request_id)
            edited.put_back("session_params", session)
        edited.has_tagged_ids = edited.has_changed
        if takes_salt:
            edited.rename("cache_salt", self._cache_salt, default="" if self.kv_tag else None)
        if self.is_tenant:
            # They can ask for cached pages by their hashes.
            edited.remove("kv_hints")
        return edited


class EditedBody:
    def __init__(self, document: bytes | Raw, what: str) -> None:
        if (members := read_members(document)) is None:
            raise HTTPException(400, f"{what} is not a JSON object, or has too many members")
        self._given = members
        self.members: dict[str, object] = dict(members)
        self.has_changed = False
        self.has_tagged_ids = False
        """The reply may then repeat them."""

    def rename(self, member: str, rename: Callable[[str], str], default: str | None = None) -> None:
        """A batch may give a name for each prompt. A number counts as its digits, since an engine may take it so."""
        given = default
        if is_given(field := self._given.get(member, b"")):
            if (given := read_value(field, str | int | list[str])) is None:
                raise HTTPException(400, f"`{member}` must be a string, or a list of strings")
            given = str(given) if isinstance(given, int) else given or ""
        if given is None:
            return
        renamed = [rename(name) for name in given] if isinstance(given, list) else rename(given)
        if renamed != given:
            self.members[member], self.has_changed = renamed, True

    def remove(self, member: str) -> None:
        self.has_changed |= self.members.pop(member, None) is not None

    def part(self, member: str) -> "EditedBody | None":
        field = self._given.get(member, b"")
        return EditedBody(field, f"`{member}`") if is_given(field) else None

    def put_back(self, member: str, part: "EditedBody") -> None:
        if part.has_changed:
            self.members[member], self.has_changed = part.members, True


class Untagger:
    """Takes a tag out of a reply's chunks, wherever they are cut."""

    def __init__(self, tag: str) -> None:
        self._tag = tag.encode()
        self.withheld = b""
        """The end of the latest chunk, if it may be the start of the tag."""

    def feed(self, chunk: bytes) -> bytes:
        text = (self.withheld + chunk).replace(self._tag, b"")
        start = text.rfind(self._tag[:1], -len(self._tag))
        self.withheld = text[start:] if start >= 0 and self._tag.startswith(text[start:]) else b""
        return text.removesuffix(self.withheld)
