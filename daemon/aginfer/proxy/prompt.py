"""A request's prompt, as bytes that are the same for any two spellings that the engine makes the same tokens of."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from aginfer.proxy.fingerprint import TOKEN_IDS
from aginfer.proxy.messages import ATTACHMENT_CHARS, Item, conversation_text, stand_in, system_text
from aginfer.proxy.request import RequestFields
from aginfer.proxy.values import MAX_DECODED_BYTES, is_given, read_value

_ID_LIST = re.compile(rb"\[[\[\s]*\d")
_SERVER_TOOL = re.compile(r"_\d{8}$")
"""Anthropic's own tools have dated types, and the engine drops them."""
# It cannot match within a string, where quotes are escaped.
_ATTACHMENT = re.compile(rb'("data(?<!\\"data)(?::[^",]*;base64,|"\s*:\s*"))([\w+/=-]{%d,})' % ATTACHMENT_CHARS)


class _Tool(Struct, gc=False):
    """The order of keys within `function` and within a schema is kept, since a template writes them out as sent."""

    type: str | None = None
    function: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    input_schema: Any = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: Any = None
    tools: Any = None

    @property
    def called(self) -> object:
        return self.function.get("name") if self.function else self.name

    def definition(self) -> list[object]:
        function = self.function or {
            "name": self.name or self.type,
            "description": self.description,
            "parameters": self.parameters or self.input_schema,
            "strict": bool(self.strict),
        }
        known = {key: function[key] for key in function if key in ("name", "description", "parameters", "strict")}
        # The engine writes these two as null when they are left out, and leaves that one out when it is null.
        known |= {key: known.get(key) for key in ("description", "parameters")}
        if known.get("strict") is None:
            known.pop("strict", None)
        deferred = self.defer_loading or function.get("defer_loading")
        return [known, *filter(None, (deferred, self.format, self.tools))]


def preamble_bytes(fields: RequestFields) -> bytes:
    """What comes before the conversation: the tools, and the system prompt if it is given apart."""
    system = fields.system if is_given(fields.system) else fields.instructions
    given = read_value(system, str | list[Item])
    return _tools(fields) + (_as_spelled(system) if given is None else system_text(given))


def history_bytes(fields: RequestFields) -> bytes:
    """The rest of the prompt. It is a prefix of any that continues it."""
    # On /generate text outranks token ids, and on Chat Completions they outrank the messages.
    for field in (fields.prompt, fields.text, fields.input_ids):
        if is_given(field):
            return _plain(field)
    return _conversation(fields.messages or fields.input)


def _conversation(field: str | list[Item] | Raw) -> bytes:
    if not isinstance(field, Raw):
        return conversation_text(field)
    is_huge = len(field) > MAX_DECODED_BYTES
    spelled = _ATTACHMENT.sub(lambda match: match[1] + stand_in(match[2]), field) if is_huge else field
    items = read_value(spelled, str | list[Item])
    return _as_spelled(spelled) if items is None else conversation_text(items)


def _plain(field: Raw) -> bytes:
    """A text or token ids, or a batch of either. A batch of one is that one."""
    if _ID_LIST.match(field):
        return TOKEN_IDS + bytes(field).translate(None, b"[] \t\r\n")
    texts = read_value(field, str | list[str])
    if texts is None:
        return _as_spelled(field)
    return texts.encode() if isinstance(texts, str) else b"\0\0".join(text.encode() for text in texts)


def _tools(fields: RequestFields) -> bytes:
    choice = read_value(fields.tool_choice, str | _Tool)
    if (choice.type if isinstance(choice, _Tool) else choice) == "none" or is_given(fields.input_ids):
        return b""
    tools = read_value(fields.tools, list[_Tool])
    if tools is None:
        return _as_spelled(fields.tools)
    # A template is shown only the tool that a request insists on.
    chosen = choice.called if isinstance(choice, _Tool) else None
    shown = (tool for tool in tools if chosen in (None, tool.called) and not _SERVER_TOOL.search(tool.type or ""))
    return b"".join(msgspec.json.encode(tool.definition()) for tool in shown)


def _as_spelled(field: bytes | Raw) -> bytes:
    """For a field of an unknown shape, or too large to take apart. It is still a prefix of what continues it."""
    return bytes(field).rstrip(b'"]} \t\r\n') if is_given(field) else b""
