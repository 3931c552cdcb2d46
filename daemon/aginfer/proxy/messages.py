"""A conversation in any of the three chat APIs, laid out as the text that a chat template is given.

SGLang turns Messages and Responses into Chat Completions, and hands a template only the members declared here. So a
member that is not declared, such as a cache mark or an item's status, is no part of a prompt.
"""

from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from aginfer.proxy.values import read_value

ATTACHMENT_CHARS = 4096
"""An image makes about a thousand tokens, however large it is."""
_THOUGHT = b"\0think\0"
_TEXTS = frozenset(("text", "input_text", "output_text", "summary_text", "reasoning_text"))
_MEDIA = frozenset(("image", "input_image", "image_url", "video_url", "audio_url", "input_audio"))


class _Medium(Struct, gc=False):
    url: str | None = None
    data: str | None = None
    detail: str | None = None


class Item(Struct, gc=False):
    """A message, a block of one, a tool call, or an item of the Responses API."""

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
    source: _Medium | str | None = None
    image_url: _Medium | str | None = None
    video_url: _Medium | str | None = None
    audio_url: _Medium | str | None = None
    input_audio: _Medium | None = None


def stand_in(payload: bytes) -> bytes:
    """For an attachment's data. It is its own stand-in, and a small one does not grow."""
    return payload if len(payload) <= ATTACHMENT_CHARS else b"%08x" % crc32(payload) * (ATTACHMENT_CHARS // 8)


def system_text(system: str | list[Item]) -> bytes:
    text = system if isinstance(system, str) else "\n".join(block.text for block in system if block.text)
    return _opening("system") + text.encode() if text and not text.isspace() else b""


def conversation_text(items: str | list[Item]) -> bytes:
    """Nothing closes a message, so a conversation is a prefix of any that continues it."""
    layout = _Layout()
    for item in [Item(role="user", content=items)] if isinstance(items, str) else _uncleared(items):
        layout.add(item)
    return b"".join(layout.pieces)


def _opening(role: str) -> bytes:
    return f"\0\0<|{role.lower()}|>\0\0".encode()


_OPENINGS = {role: _opening(role) for role in ("user", "assistant", "tool")}


def _uncleared(items: list[Item]) -> list[Item]:
    last = next((index for index in reversed(range(len(items))) if items[index].role == "user"), 0)
    return [item for item in items[:last] if item.clear_at != "next_user_message"] + items[last:]


class _Layout:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self._role = ""
        """Of the open message. A block that follows a tool's result, and a Responses item, may need another."""
        self._follows_text = False

    def add(self, item: Item) -> None:
        if item.role is None:
            self._add_block(item, "assistant")
            return
        if item.role == "tool":
            self._add_result(item.tool_call_id, item.content)
            return
        # The Responses API gives one reply as several items.
        if self._follows_text or not item.role == self._role == "assistant":
            self._role = ""
        if item.name and item.role != "user":
            self._put(item.role, b"\0name\0", item.name)
        if item.tools:
            self._put(item.role, b"\0tools\0", _compact(item.tools))
        if reasoning := item.reasoning_content or item.reasoning:
            self._put(item.role, _THOUGHT, reasoning)
        self._add_content(item.content or "", item.role)
        for call in item.tool_calls or ():
            self._add_call(call.id, call.function or call)

    def _add_content(self, content: str | list[Item], role: str) -> None:
        if isinstance(content, str):
            self._add_text(content, role)
        else:
            for block in content:
                self._add_block(block, role)

    def _add_text(self, text: str, role: str) -> None:
        self._put(role, b" " if self._follows_text and role == self._role else b"", text)
        self._follows_text = bool(text)

    def _add_block(self, block: Item, role: str) -> None:
        kind = block.type or ""
        if kind in _TEXTS:
            self._add_text(block.text or "", role)
        elif kind in ("tool_use", "function_call", "custom_tool_call", "tool_search_call"):
            self._add_call(block.call_id or block.id, block)
        elif kind == "tool_result":
            self._add_result(block.tool_use_id or block.id, block.content)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self._add_result(block.call_id, _joined(block.output))
        elif kind in ("thinking", "reasoning"):
            texts = block.summary or block.content
            recalled = "\n".join(part.text for part in texts if part.text) if isinstance(texts, list) else texts
            if reasoning := block.thinking or block.text or recalled or block.encrypted_content:
                self._put("assistant", _THOUGHT, reasoning)
        elif kind in _MEDIA:
            self._put(role, b"\0medium\0", _medium(block))
        else:
            members = kind, block.name or block.tool_name, block.title, block.source, block.tool, block.tools
            self._put(role, b"\0", _compact(members))
            self._add_content(block.content or block.output or block.text or "", role)

    def _add_call(self, call_id: str | None, call: Item) -> None:
        arguments = call.input if call.arguments is None else call.arguments
        if isinstance(arguments, str):
            # The engine parses them, and the template writes them out afresh, in the same order.
            parsed = read_value(arguments.encode(), dict)
            arguments = arguments if parsed is None else parsed
        self._put("assistant", b"\0call\0", f"{call_id}\0{call.name}\0{_compact(arguments or {})}")

    def _add_result(self, call_id: str | None, content: str | list[Item] | None) -> None:
        self._role = ""
        self._put("tool", b"", f"{call_id}\0")
        self._add_content(content or "", "tool")

    def _put(self, role: str, mark: bytes, text: str) -> None:
        if role != self._role:
            self._role = role
            self.pieces.append(_OPENINGS.get(role) or _opening(role))
        self.pieces += mark, text.encode()
        self._follows_text = False


def _compact(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _joined(output: str | list[Item] | None) -> str | list[Item] | None:
    """The texts of a Responses tool's output are joined with nothing between them."""
    if isinstance(output, list) and not any(part.type in _MEDIA for part in output):
        return "".join(part.text or "" for part in output)
    return output


def _medium(block: Item) -> str:
    given = block.source or block.image_url or block.video_url or block.audio_url or block.input_audio
    medium = given if isinstance(given, _Medium) else _Medium(given)
    data = (medium.data or medium.url or "").rpartition(";base64,")[2]
    return f"{medium.detail or block.detail or 'auto'}\0{stand_in(data.encode()).decode()}"
