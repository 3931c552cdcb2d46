"""Reads how a turn ended from a reply as it passes, in any of the five APIs, wherever its chunks are cut."""

import contextlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import zstandard
from msgspec import Struct

from aginfer.scheduler.model import Outcome

T = TypeVar("T")
_MAX_PENDING_BYTES = 8 << 20
_MAX_NAME_CHARS = 64
# Quotes within a JSON string are escaped, so generated text cannot match. Most events are never parsed.
_WORTH_PARSING = re.compile(rb'"(?:usage": ?\{|(?:finish|stop)_reason": ?["{]|name": ?"|error": ?\{|type": ?"error")')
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
    rb'|(?P<id>id": ?"resp_[\w-]++")'
    rb'|(?:function": ?\{|type": ?"(?:tool_use|function_call)",)[^{}]{0,256}?"name": ?(?P<tool>"[\w.-]++"))'
)
Decoder = Callable[[bytes], bytes]


@dataclass(frozen=True, slots=True)
class Reply(Outcome):
    response_id: str = ""
    """What a later request to the Responses API may name in place of its history."""
    events: int = 0
    """A stream has about one for each token, which stands in for the usage that it may lack."""
    is_pending: bool = False
    """The engine has only taken the request, and works on it in the background."""


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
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


class ReplyReader:
    def __init__(self, streamed: bool) -> None:
        self._streamed = streamed
        self._pending = bytearray()
        self._skimmer: Skimmer | None = None
        """In place of `_pending`, for a reply or an event that has outgrown it."""
        self._stop = self._tool = self._response_id = ""
        self._events = 0
        self._failed = self._is_pending = False
        self._prompts: dict[int | None, tuple[int, int]] = {}
        """Tokens, and those cached. /generate counts each result of a batch apart, and the other APIs give a total."""
        self._outputs: dict[int | None, int] = {}

    def feed(self, chunk: bytes) -> None:
        if self._skimmer:
            rest, newline, chunk = chunk.partition(b"\n") if self._streamed else (chunk, b"", b"")
            self._skimmer.feed(rest)
            if newline:
                self._events += 1
                self._parse_pending()
        if self._streamed and (cut := chunk.rfind(b"\n") + 1):
            lines = bytes(self._pending) + chunk[:cut] if self._pending else chunk[:cut]
            self._pending[:] = chunk[cut:]
            self._events += lines.count(b"data:")
            if _WORTH_PARSING.search(lines):
                for line in lines.splitlines():
                    if line.startswith(b"data:") and _WORTH_PARSING.search(line):
                        self._parse(line[5:])
        else:
            self._pending += chunk
        if len(self._pending) > _MAX_PENDING_BYTES:
            self._skimmer = Skimmer()
            self._skimmer.feed(bytes(self._pending))
            self._pending.clear()

    @property
    def has_stopped(self) -> bool:
        """Whether a stream has said why the turn ended. Clients hang up on that, without waiting for its close."""
        return bool(self._stop)

    def outcome(self) -> Reply | None:
        """None if the reply reports an error or an abort, as it can under status 200."""
        self._parse_pending()
        if self._failed:
            return None
        stop = "tool" if self._tool else self._stop and _STOPS.get(self._stop, "end")
        tool = self._tool[:_MAX_NAME_CHARS]
        prompts, outputs = _parts_or_total(self._prompts), _parts_or_total(self._outputs)
        prompt_tokens = sum(tokens for tokens, _ in prompts) or None
        cached_tokens = prompt_tokens and sum(cached for _, cached in prompts)
        output_tokens = sum(outputs) or None
        is_pending = self._is_pending and not self._streamed
        return Reply(
            stop, tool, prompt_tokens, output_tokens, cached_tokens, self._response_id, self._events, is_pending
        )

    def _parse_pending(self) -> None:
        self._parse(self._skimmer.summary() if self._skimmer else bytes(self._pending).removeprefix(b"data:"))
        self._skimmer = None

    def _parse(self, document: bytes) -> None:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self._visit(_PARTS.decode(document))

    def _visit(self, part: _Part | list[_Part] | str | None, position: int | None = None) -> None:
        if isinstance(part, list):
            for index, item in enumerate(part):
                self._visit(item, index)
        elif isinstance(part, _Part):
            self._failed |= bool(part.error) or part.type == "error"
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
                self._failed |= part.status in _FAILED_STOPS
            self._failed |= self._stop in _FAILED_STOPS

    def _count(self, usage: _Usage, result: int | None) -> None:
        # Anthropic's input count leaves out cached tokens, and may come in the first event or the last.
        beside = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        if prompt_tokens := usage.prompt_tokens or (usage.input_tokens or 0) + beside:
            details = usage.prompt_tokens_details or usage.input_tokens_details or usage
            self._prompts[result] = prompt_tokens, details.cached_tokens or usage.cache_read_input_tokens or 0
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
