"""Which program a request belongs to: by what its client says, or else by the conversation that it continues."""

import re
import secrets
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from urllib.parse import quote

from msgspec import Raw
from starlette.exceptions import HTTPException

from aginfer.protocol import PROGRAM_HEADER
from aginfer.proxy.callers import ANONYMOUS, DIGEST_DIGITS, NO_KEY, Caller
from aginfer.proxy.fingerprint import Fingerprint, history_bytes, namespace_of, preamble_bytes
from aginfer.proxy.reply import Reply
from aginfer.proxy.request import Options, RequestFields, is_given, read_fields, read_scalar, read_turn
from aginfer.scheduler.programs import Program

MAX_ID_BYTES = 256
SESSION_HEADERS = (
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
_TENANTS_ID = re.compile(rf"~[0-9a-f]{{{DIGEST_DIGITS}}}$")
_INFERRED = "auto-"
_MAX_CANDIDATES = 256
_Index = dict[int, dict[str, None]]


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
        or first_of(SESSION_HEADERS)
        or _text(fields.session_id)
        or header("x-smg-routing-key")
    )
    return Identity(
        _checked_id(name, caller) if name else None,
        _checked_id(parent, caller) if parent else None,
        caller.key_digest,
        headers.get("x-dynamo-session-final", "").lower() == "true",
    )


def _checked_id(name: bytes, caller: Caller) -> str:
    if len(name) > MAX_ID_BYTES:
        raise HTTPException(400, f"a program id may have at most {MAX_ID_BYTES} bytes")
    program_id = canonical_id(name)
    names_a_key = _TENANTS_ID.search(program_id) and not program_id.endswith(f"~{caller.key_digest}")
    if names_a_key and caller.isolation and not caller.is_tenant:
        raise HTTPException(403, "a program id that ends in `~` and a key's digest is for that key alone")
    return _owned(program_id, caller)


def _owned(program_id: str, caller: Caller) -> str:
    """A tenant's ids are its own from the start, so that no other can probe them, or take them after a restart."""
    suffix = f"~{caller.key_digest}" if caller.is_tenant else ""
    return program_id.removesuffix(suffix) + suffix


def _text(field: Raw) -> bytes | None:
    value = read_scalar(field)
    return None if value is None else str(value).encode()


def _session_in_metadata(metadata: Raw) -> bytes | None:
    user_id = _text(read_fields(metadata).user_id) or b""
    if match := _USER_ID_SESSION.search(user_id[-MAX_ID_BYTES:]):
        return match[1]
    return _text(read_fields(user_id).session_id)


@dataclass(slots=True)
class _History:
    own_chunk: int
    """A whole chunk past its first prompt. Up to there, any other agent could have sent the same."""
    replaced: Fingerprint | None = None
    """The prompt before its latest edit. Whoever continues that shows the edit to have been a fork."""
    response_id: str = ""


class Inference:
    """Finds the program of a request with no id, by the conversation that it continues."""

    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = programs
        self._histories: dict[str, _History] = {}
        self._by_last_chunk: _Index = {}
        self._by_own_chunk: _Index = {}
        self._by_response: dict[str, str] = {}
        self._entries = 0

    def program_id(self, prompt: bytes, fingerprint: Fingerprint, caller: Caller) -> str:
        key_digest = caller.key_digest
        found = self._continued(prompt, fingerprint, key_digest) or self._edited(prompt, fingerprint, key_digest)
        return found or _owned(_INFERRED + secrets.token_hex(6), caller)

    def author_of(self, response_id: str, caller: Caller) -> str | None:
        """Responses are filed under the engine's names for them."""
        response_id = caller.isolation.request_id(response_id) if caller.isolation else response_id
        program = self._programs.get(self._by_response.get(response_id, ""))
        if program is None or program.key_digest != caller.key_digest:
            return None
        return self._by_response.pop(response_id)

    def await_continuation(self, program: Program, response_id: str = "") -> None:
        if not (program.id.startswith(_INFERRED) and isinstance(program.prompt, Fingerprint)):
            return
        history = self._histories.setdefault(program.id, _History(len(program.prompt.chain) + 1))
        history.response_id = response_id or history.response_id
        self._file(program.id, program.prompt, history)
        # Entries of earlier turns, and of programs that have ended, are swept out in bulk.
        if self._entries > 2 * len(self._programs) + 64:
            histories, self._histories = self._histories, {}
            self._by_last_chunk, self._by_own_chunk, self._by_response, self._entries = {}, {}, {}, 0
            for tracked in self._programs.values():
                if tracked.id in histories and isinstance(tracked.prompt, Fingerprint):
                    self._file(tracked.id, tracked.prompt, histories[tracked.id])

    def _file(self, program_id: str, prompt: Fingerprint, history: _History) -> None:
        self._entries += 1
        self._histories[program_id] = history
        self._by_last_chunk.setdefault(prompt.chain[-1], {})[program_id] = None
        if history.own_chunk < len(prompt.chain):
            self._by_own_chunk.setdefault(prompt.chain[history.own_chunk], {})[program_id] = None
        if history.response_id:
            self._by_response[history.response_id] = program_id

    def _continued(self, prompt: bytes, fingerprint: Fingerprint, key_digest: str) -> str | None:
        """The idle program with the longest prompt that this one repeats whole, and adds to."""
        for checksum in filter(self._by_last_chunk.__contains__, reversed(fingerprint.chain)):
            waiting = self._by_last_chunk[checksum]
            sizes = {
                program_id: earlier.size_bytes
                for program_id, earlier in self._idle(waiting, key_digest)
                if _continues(prompt, fingerprint, earlier)
            }
            if sizes:
                best = max(sizes, key=sizes.__getitem__)
                del waiting[best]
                return best
        return None

    def _edited(self, prompt: bytes, fingerprint: Fingerprint, key_digest: str) -> str | None:
        """The idle program whose own history this prompt follows furthest, as a retry or a changed ending does."""
        matches = [
            (common, program_id, earlier)
            for checksum in filter(self._by_own_chunk.__contains__, fingerprint.chain)
            for program_id, earlier in self._idle(self._by_own_chunk[checksum], key_digest)
            if (common := fingerprint.common_chunks(earlier)) >= self._histories[program_id].own_chunk
        ]
        if not matches:
            return None
        _, program_id, earlier = max(matches, key=lambda match: match[0])
        history = self._histories[program_id]
        if history.replaced and _continues(prompt, fingerprint, history.replaced):
            return None
        if fingerprint.digest != earlier.digest:
            history.replaced = earlier
        return program_id

    def _idle(self, program_ids: dict[str, None], key_digest: str) -> Iterator[tuple[str, Fingerprint]]:
        for program_id in islice(reversed(program_ids), _MAX_CANDIDATES):
            program = self._programs.get(program_id)
            if program is None or program.turns or program.key_digest != key_digest:
                continue
            if isinstance(program.prompt, Fingerprint):
                yield program_id, program.prompt


def _continues(prompt: bytes, fingerprint: Fingerprint, earlier: Fingerprint) -> bool:
    """An equal prompt does not: it is as likely another agent's start as a retry."""
    return earlier.size_bytes < len(prompt) and fingerprint.prefix_digest(prompt, earlier.size_bytes) == earlier.digest


@dataclass(frozen=True, slots=True)
class Call:
    """What a request says of itself. It holds none of the body."""

    program_id: str
    parent_id: str | None
    key_digest: str
    is_final: bool
    prompt: Fingerprint
    options: Options
    is_named: bool
    is_stateful: bool
    """It continues a response or a session that the engine has stored."""

    def counted_once(self, reply: Reply | None) -> Reply | None:
        """/generate counts the prompt again for each sample, though they all share its KV."""
        samples = self.options.samples
        if samples == 1 or reply is None or reply.prompt_tokens is None:
            return reply
        prompt_tokens, cached_tokens = reply.prompt_tokens // samples, (reply.cached_tokens or 0) // samples
        return replace(reply, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)


class Directory:
    """From a request to a program of the tracker's."""

    def __init__(self, programs: Mapping[str, Program], engine_has_key: bool = True) -> None:
        self._programs = programs
        self._engine_has_key = engine_has_key
        self._inference = Inference(programs)

    def look_up(self, headers: Mapping[str, str], body: bytes, route: str, caller: Caller = ANONYMOUS) -> Call:
        fields = read_turn(body, route)
        identity, previous = identify(headers, fields, caller), read_scalar(fields.previous_response_id)
        options = Options.of(headers, fields)
        try:
            preamble, namespace = preamble_bytes(fields), namespace_of(fields, options.dp_rank, caller.kv_tag)
            prompt = preamble + history_bytes(fields)
        except RecursionError:
            preamble, namespace, prompt = b"", 0, body
        fingerprint = Fingerprint(prompt, namespace, len(preamble), caller.kv_tag)
        if identity.name:
            program_id = self.named(identity.name, identity)
        elif previous and (author := self._inference.author_of(str(previous), caller)):
            program_id = author
        else:
            program_id = self._inference.program_id(prompt, fingerprint, caller)
        if previous and (program := self._programs.get(program_id)) and isinstance(program.prompt, Fingerprint):
            fingerprint = program.prompt.extended(prompt[len(preamble) :], fingerprint)
        parent_id = identity.parent and self.named(identity.parent, identity)
        is_named, is_stateful = bool(identity.name), bool(previous) or is_given(fields.session_params)
        return Call(
            program_id, parent_id, identity.key_digest, identity.is_final, fingerprint, options, is_named, is_stateful
        )

    def named(self, name: str, identity: Identity) -> str:
        """A name belongs to the first API key that uses it. Under any other key it is another program."""
        private = f"{name}~{identity.key_digest}"
        has_private = private in self._programs and not self._is_anothers(private, identity)
        return self.named(private, identity) if has_private or self._is_anothers(name, identity) else name

    def to_release(self, name: str, identity: Identity) -> str:
        """ThunderAgent's harnesses give their SDK a dummy key, and release with none. An open engine allows that."""
        own = self.named(name, identity)
        is_anyones = identity.key_digest == NO_KEY and not self._engine_has_key
        return name if is_anyones and own not in self._programs else own

    def _is_anothers(self, program_id: str, identity: Identity) -> bool:
        program = self._programs.get(program_id)
        return program is not None and program.key_digest not in (None, identity.key_digest)

    def await_continuation(self, program: Program, reply: Reply | None = None) -> None:
        self._inference.await_continuation(program, reply.response_id if reply else "")
