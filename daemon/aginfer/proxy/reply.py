"""The one parser of replies. It reads how a turn ended, in any of the five APIs, wherever the chunks are cut."""

import contextlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import zstandard
from msgspec import Struct

from aginfer.scheduler.programs import Outcome

T = TypeVar("T")
Decoder = Callable[[bytes], bytes]

KEEP_ALIVE_ID = ""
"""The id of a chunk that only keeps a stream alive. Clients that check ids take the first that is not empty."""
_MAX_PENDING_BYTES = 8 << 20
_MAX_NAME_CHARS = 64
# Quotes within a JSON string are escaped, so generated text cannot match. Most events are never parsed.
_WORTH_PARSING = re.compile(rb'"(?:usage": ?\{|(?:finish|stop)_reason": ?["{]|name": ?"|error": ?\{|type": ?"error")')
_LAST_EVENT = re.compile(rb"^(?:data: ?\[DONE\]|event: ?(?:message_stop|response\.(?:completed|incomplete)))$", re.M)
_FAILED_STOPS = ("abort", "error", "failed", "cancelled")
_STOPS = {
    "tool_calls": "tool",
    "tool_use": "tool",
    "function_call": "tool",
    "length": "length",
    "max_tokens": "length",
    "incomplete": "length",
}
_LONGEST_MEMBER_BYTES = 4096
_OBJECT = rb"\{(?:[^{}]|\{[^{}]*+\})*+\}"
# Quotes within a JSON string are escaped, so generated text cannot match.
_MEMBER = re.compile(
    rb'"(?:(?P<result>meta_info": ?\{)'
    rb'|(?P<meta>(?:prompt|completion|cached)_tokens": ?\d++|finish_reason": ?' + _OBJECT + rb")"
    rb'|index": ?(?P<index>\d++)'
    rb'|(?P<usage>usage": ?' + _OBJECT + rb")"
    rb'|(?P<stop>(?:finish|stop)_reason": ?"\w++")'
    rb'|(?P<status>status": ?"(?:completed|incomplete|failed|cancelled)")'
    rb'|(?P<id>id": ?"resp_[\w~-]++")'
    rb'|(?:function": ?\{|type": ?"(?:tool_use|function_call)",)[^{}]{0,256}?"name": ?(?P<tool>"[\w.-]++"))'
)


@dataclass(frozen=True, slots=True)
class Reply(Outcome):
    response_id: str = ""
    """What a later request to the Responses API may name in place of its history."""
    events: int = 0
    """A stream has about one for each token, which stands in for the usage that it may lack."""
    is_pending: bool = False
    """The engine has only taken the request, and works on it in the background."""
    reports_cached_tokens: bool = False
    """Without a count of them, `cached_tokens` is 0."""
    tier_starts: tuple[int, int] | None = None
    """The tokens of the prompt from which its KV came from DRAM, and from disk. SGLang says so on /generate."""


class _Details(Struct):
    cached_tokens: int | None = None


class _Tiers(Struct):
    device: int = 0
    host: int = 0


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cached_tokens_details: _Tiers | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    finish_reason: "_Part | None" = None


class _Part(Struct):
    """Any object of a reply that can hold, or lead to, a stop reason, a tool's name or usage."""

    id: object = None
    index: int | None = None
    type: str | None = None
    kind: str | None = msgspec.field(default=None, name="object")
    name: str | None = None
    status: str | None = None
    error: object = None
    finish_reason: str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    meta_info: _Usage | None = None
    choices: "list[_Part] | None" = None
    tool_calls: "list[_Part] | None" = None
    output: "list[_Part] | None" = None
    content: "list[_Part] | str | None" = None
    delta: "_Part | str | None" = None
    message: "_Part | str | None" = None
    function: "_Part | None" = None
    content_block: "_Part | None" = None
    response: "_Part | None" = None


_PARTS: msgspec.json.Decoder[_Part | list[_Part]] = msgspec.json.Decoder(_Part | list[_Part])


def _parts_or_total(counts: dict[int | None, T]) -> list[T]:
    """A chat with `return_meta_info` gives both."""
    return [counts[None]] if None in counts else list(counts.values())


def _message_of(part: _Part) -> str | None:
    message = part.error.get("message") if isinstance(part.error, dict) else part.error or part.message
    return str(message) if message else None


def error_message(body: bytes) -> str:
    """What an error reply says. SGLang nests it on some routes and not on others, and a gateway may send any text."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        if message := _message_of(msgspec.json.decode(body, type=_Part)):
            return message
    return body.decode(errors="replace")


class ReplyReader:
    """Unless it `parses_all`, it skips what it cannot read, and the events that say nothing of how a turn ended."""

    def __init__(self, streamed: bool, parses_all: bool = False) -> None:
        self._streamed = streamed
        self._parses_all = parses_all
        self._pending = bytearray()
        self._skimmer: Skimmer | None = None
        """In place of `_pending`, for a reply or an event that has outgrown it."""
        self._follows_cr = False
        self._stop = self._tool = self._response_id = ""
        self.events = 0
        self._is_pending = self._reports_cached_tokens = False
        self._prompts: dict[int | None, tuple[int, int]] = {}
        """Tokens, and those cached. /generate counts each result of a batch apart, and the other APIs give a total."""
        self._outputs: dict[int | None, int] = {}
        self._tiers: _Tiers | None = None
        self.error: str | None = None
        """The first failure that the reply reported. It may quote the server."""
        self.token_events = 0
        """If it `parses_all`, the chunks with a choice. Empty text counts, since a token need not decode to any."""
        self.is_done = False
        """Whether a stream's last event has come. Unless it `parses_all`, that counts only once it `has_stopped`."""

    def feed(self, chunk: bytes) -> None:
        if self._streamed and (self._follows_cr or b"\r" in chunk):
            chunk = self._with_plain_line_ends(chunk)
        if self._skimmer:
            rest, newline, chunk = chunk.partition(b"\n") if self._streamed else (chunk, b"", b"")
            self._skimmer.feed(rest)
            if newline:
                self.events += 1
                self._parse_pending()
        if self._streamed and not self._pending and chunk.endswith(b"\n\n"):
            self._read_events(chunk)
            return
        searched_bytes = max(len(self._pending) - 1, 0)
        self._pending += chunk
        if self._streamed and (cut := self._pending.rfind(b"\n\n", searched_bytes)) >= 0:
            self._read_events(bytes(self._pending[:cut]))
            del self._pending[: cut + 2]
        if len(self._pending) > _MAX_PENDING_BYTES:
            self._skimmer = Skimmer()
            self._skimmer.feed(bytes(self._pending))
            self._pending.clear()

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        """A cut between CR and LF must not read as two line ends."""
        rest = chunk.removeprefix(b"\n") if self._follows_cr else chunk
        if chunk:
            self._follows_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _read_events(self, events: bytes) -> None:
        self.events += events.count(b"data:")
        if self._parses_all or _WORTH_PARSING.search(events):
            self._parse_events(events)
        if self._stop and _LAST_EVENT.search(events):
            self.is_done = True

    def _parse_events(self, events: bytes) -> None:
        for event in events.split(b"\n\n"):
            if self._parses_all or _WORTH_PARSING.search(event):
                data = b"\n".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:")).strip()
                self.is_done |= data == b"[DONE]"
                if data and not self.is_done:
                    self._parse(data)

    @property
    def has_stopped(self) -> bool:
        """Whether a stream has said why the turn ended. Clients hang up on that, without waiting for its close."""
        return bool(self._stop)

    def outcome(self) -> Reply | None:
        """None if the reply reports an error or an abort, as it can under status 200."""
        self._parse_pending()
        if self.error:
            return None
        stop = "tool" if self._tool else self._stop and _STOPS.get(self._stop, "end")
        tool = self._tool[:_MAX_NAME_CHARS]
        prompts, outputs = _parts_or_total(self._prompts), _parts_or_total(self._outputs)
        prompt_tokens = sum(tokens for tokens, _ in prompts) or None
        cached_tokens = prompt_tokens and sum(cached for _, cached in prompts)
        output_tokens = sum(outputs) or None
        tiers = self._tiers if len(prompts) == 1 else None
        return Reply(
            stop=stop,
            tool=tool,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=cached_tokens,
            response_id=self._response_id,
            events=self.events,
            is_pending=self._is_pending and not self._streamed,
            reports_cached_tokens=self._reports_cached_tokens,
            tier_starts=(tiers.device, tiers.device + tiers.host) if tiers else None,
        )

    def _parse_pending(self) -> None:
        rest, skimmer = bytes(self._pending), self._skimmer
        self._pending.clear()
        self._skimmer = None
        if skimmer:
            self._parse(skimmer.summary())
        elif self._streamed:
            self._read_events(rest)
        elif rest:
            self._parse(rest)

    def _parse(self, document: bytes) -> None:
        try:
            root = _PARTS.decode(document)
            if isinstance(root, _Part):
                self.token_events += bool(root.choices) and root.id != KEEP_ALIVE_ID
            self._visit(root)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if self._parses_all:
                self._fail(f"unreadable event: {error}")

    def _fail(self, cause: str) -> None:
        self.error = self.error or cause

    def _visit(self, part: _Part | list[_Part] | str | None, position: int | None = None) -> None:
        if isinstance(part, list):
            for index, item in enumerate(part):
                self._visit(item, index)
        elif isinstance(part, _Part):
            if part.error or "error" in (part.type, part.kind):
                self._fail(f"error in the stream: {_message_of(part) or 'no message'}")
            named = part.function or (part if part.type in ("tool_use", "function_call", "custom_tool_call") else None)
            self._tool = self._tool or (named and named.name) or ""
            for child in (part.choices, part.tool_calls, part.output, part.content):
                self._visit(child)
            for inner in (part.delta, part.message, part.content_block, part.response):
                self._visit(inner)
            self._stop = part.finish_reason or part.stop_reason or (part.usage and part.status) or self._stop
            if part.usage:
                self._count(part.usage, None)
            elif part.meta_info:
                self._count(part.meta_info, (position or 0) if part.index is None else part.index)
            if part.output is not None and isinstance(part.id, str):
                self._response_id = part.id
                self._is_pending = part.status in ("queued", "in_progress")
                if part.status in _FAILED_STOPS:
                    self._fail(f"status: {part.status}")
            if self._stop in _FAILED_STOPS:
                self._fail(f"finish reason: {self._stop}")

    def _count(self, usage: _Usage, result: int | None) -> None:
        # Anthropic's input count leaves out cached tokens, and may come in the first event or the last.
        beside = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        if prompt_tokens := usage.prompt_tokens or (usage.input_tokens or 0) + beside:
            details = usage.prompt_tokens_details or usage.input_tokens_details or usage
            self._prompts[result] = prompt_tokens, details.cached_tokens or usage.cache_read_input_tokens or 0
            self._reports_cached_tokens |= (details.cached_tokens, usage.cache_read_input_tokens) != (None, None)
            self._tiers = usage.cached_tokens_details or self._tiers
        if output_tokens := usage.completion_tokens or usage.output_tokens:
            self._outputs[result] = output_tokens
        if usage.finish_reason:
            self._stop = usage.finish_reason.type or ""


class Skimmer:
    """Reduces a JSON reply that is too large to hold, as logprobs make one, to the members that say how it ended."""

    def __init__(self) -> None:
        self._unread = b""
        self._found: dict[str, bytes] = {}
        self._results: list[list[bytes]] = []
        """The members of each `meta_info`."""

    def feed(self, chunk: bytes) -> None:
        self._unread += chunk
        # A member that starts near the end may not have come whole.
        if len(self._unread) > 2 * _LONGEST_MEMBER_BYTES:
            self._read_to(len(self._unread) - _LONGEST_MEMBER_BYTES)

    def _read_to(self, end: int) -> None:
        for member in _MEMBER.finditer(self._unread):
            if member.start() >= end:
                break
            kind, end = member.lastgroup or "", max(end, member.end())
            if kind == "result":
                self._results.append([])
            elif kind == "meta":
                for result in self._results[-1:]:
                    result.append(member[0])
            elif kind == "tool":
                self._found.setdefault(kind, b'"function":{"name":%b}' % member[kind])
            else:
                self._found[kind] = member[0]
        self._unread = self._unread[end:]

    def summary(self) -> bytes:
        """A small document that reads as the whole would. Only an event of a stream, with one result, has an index."""
        self._read_to(len(self._unread))
        index = self._found.pop("index", b'"index":0')
        place = index + b"," if len(self._results) == 1 else b""
        results = [b'{%b"meta_info":{%b}}' % (place, b",".join(members)) for members in self._results]
        return b"[%b]" % b",".join([*results, b"{%b}" % b",".join([b'"output":[]', *self._found.values()])])


def reply_decoder(content_encoding: str) -> Decoder:
    """For a reply's chunks, in order. It gives nothing for what it cannot decode."""
    match content_encoding.lower():
        case "" | "identity":
            return bytes
        case "gzip" | "deflate":
            decompress: Decoder = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
        case "zstd":
            decompress = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress
        case _:
            return lambda _: b""

    def decode(chunk: bytes) -> bytes:
        try:
            return decompress(chunk)
        except (zlib.error, zstandard.ZstdError):
            return b""

    return decode
