"""Reads how a turn ended from a reply as it passes, in any of the five APIs, wherever its chunks are cut."""

import contextlib
import re

import msgspec
from msgspec import Struct

from aginfer.programs.model import Outcome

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


class ReplyReader:
    def __init__(self, streamed: bool) -> None:
        self._streamed = streamed
        self._pending = bytearray()
        self._stop = self._tool = ""
        self._failed = False
        self._prompt_tokens: int | None = None
        self._output_tokens: int | None = None
        self._cached_tokens: int | None = None

    def feed(self, chunk: bytes) -> None:
        if self._streamed and (cut := chunk.rfind(b"\n") + 1):
            lines = bytes(self._pending) + chunk[:cut] if self._pending else chunk[:cut]
            self._pending[:] = chunk[cut:]
            if _WORTH_PARSING.search(lines):
                for line in lines.splitlines():
                    if line.startswith(b"data:") and _WORTH_PARSING.search(line):
                        self._parse(line[5:])
        elif len(self._pending) < _MAX_PENDING_BYTES:
            self._pending += chunk

    @property
    def has_stopped(self) -> bool:
        """Whether a stream has said why the turn ended. Clients hang up on that, without waiting for its close."""
        return bool(self._stop)

    def outcome(self) -> Outcome | None:
        """None if the reply reports an error or an abort, as it can under status 200."""
        self._parse(bytes(self._pending).removeprefix(b"data:"))
        if self._failed or self._stop in _FAILED_STOPS:
            return None
        stop = "tool" if self._tool else self._stop and _STOPS.get(self._stop, "end")
        tool = self._tool[:_MAX_NAME_CHARS]
        return Outcome(stop, tool, self._prompt_tokens, self._output_tokens, self._cached_tokens)

    def _parse(self, document: bytes) -> None:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self._visit(_PARTS.decode(document))

    def _visit(self, part: _Part | list[_Part] | str | None) -> None:
        if isinstance(part, list):
            for item in part:
                self._visit(item)
        elif isinstance(part, _Part):
            self._failed |= bool(part.error) or part.type == "error"
            named = part.function or (part if part.type in ("tool_use", "function_call", "custom_tool_call") else None)
            self._tool = self._tool or (named and named.name) or ""
            for child in (part.choices, part.tool_calls, part.output, part.content):
                self._visit(child)
            for inner in (part.delta, part.message, part.content_block, part.response):
                self._visit(inner)
            self._stop = part.finish_reason or part.stop_reason or (part.usage and part.status) or self._stop
            if usage := part.usage or part.meta_info:
                self._count(usage)

    def _count(self, usage: _Usage) -> None:
        # Anthropic's input count leaves out cached tokens, and may come in the first event or the last.
        beside = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        if prompt_tokens := usage.prompt_tokens or (usage.input_tokens or 0) + beside:
            details = usage.prompt_tokens_details or usage.input_tokens_details or usage
            self._prompt_tokens = prompt_tokens
            self._cached_tokens = details.cached_tokens or usage.cache_read_input_tokens or 0
        self._output_tokens = usage.completion_tokens or usage.output_tokens or self._output_tokens
        if usage.finish_reason:
            self._stop = usage.finish_reason.type or ""
