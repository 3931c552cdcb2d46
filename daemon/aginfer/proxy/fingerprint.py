"""A prompt reduced to checksums of its prefixes: enough to see what it repeats, with no tokenizer and no text kept.

A request is first laid out as bytes that are the same for any two spellings that the engine makes the same tokens of.
"""

import re
from array import array
from bisect import bisect_left
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from aginfer.proxy.request import MAX_DECODED_BYTES, Item, Medium, RequestFields, is_given, read_value
from aginfer.scheduler.programs import landmarks

CHUNK_BYTES = 1024
TOKEN_IDS = b"\xff,"
"""Starts a prompt of ids with commas between them. No text can start so."""
_BYTES_PER_TOKEN = 4
_AS_GIVEN = (
    *("cache_salt", "extra_key", "task", "bidir_prefix_len", "positional_embed_overrides"),
    *("images_config", "video_config", "mm_processor_kwargs", "max_dynamic_patch", "min_dynamic_patch"),
)
_MEDIA_FIELDS = ("image_data", "video_data", "audio_data")
_ID_LIST = re.compile(rb"\[[\[\s]*\d")
_SERVER_TOOL = re.compile(r"_\d{8}$")
"""Anthropic's own tools have dated types, and the engine drops them."""
ATTACHMENT_CHARS = 4096
"""An image makes about a thousand tokens, however large it is."""
# It cannot match within a string, where quotes are escaped.
_ATTACHMENT = re.compile(rb'("data(?<!\\"data)(?::[^",]*;base64,|"\s*:\s*"))([\w+/=-]{%d,})' % ATTACHMENT_CHARS)
_THOUGHT = b"\0think\0"
_TEXTS = frozenset(("text", "input_text", "output_text", "summary_text", "reasoning_text"))
_MEDIA = frozenset(("image", "input_image", "image_url", "video_url", "audio_url", "input_audio"))


class Fingerprint:
    __slots__ = ("chain", "digest", "exact", "kv_tag", "preamble_digest", "size_bytes", "tokens")

    def __init__(self, prompt: bytes, namespace: int = 0, preamble_bytes: int = 0, kv_tag: str = "") -> None:
        self.kv_tag = kv_tag
        self.size_bytes = len(prompt)
        self.exact = prompt.startswith(TOKEN_IDS)
        self.tokens = prompt.count(b",") if self.exact else len(prompt) // _BYTES_PER_TOKEN
        self.chain = array("I", [namespace])
        """The checksum of the first 0, 1, 2... whole chunks. Prompts in two namespaces have not one in common."""
        view, checksum = memoryview(prompt), namespace
        for end in range(CHUNK_BYTES, len(prompt) + 1, CHUNK_BYTES):
            checksum = crc32(view[end - CHUNK_BYTES : end], checksum)
            self.chain.append(checksum)
        self.digest = self.prefix_digest(prompt, len(prompt))
        self.preamble_digest = self.prefix_digest(prompt, preamble_bytes)

    def extended(self, added: bytes, request: "Fingerprint") -> "Fingerprint":
        """For a request that sends its preamble, and of the history only what is new.

        This prompt's last bytes are gone, so their digest stands in.
        """
        lost = (b"%08x" % self.digest).ljust(CHUNK_BYTES)[: self.size_bytes % CHUNK_BYTES]
        longer = Fingerprint(lost + added, self.chain[-1], kv_tag=request.kv_tag)
        longer.chain = self.chain[:-1] + longer.chain
        if change := self.preamble_digest ^ request.preamble_digest:
            # The engine puts the same history after another start, so none of it repeats.
            longer.chain = array("I", [request.chain[0], *(checksum ^ change for checksum in longer.chain[1:])])
        longer.size_bytes, longer.preamble_digest = self.size_bytes + len(added), request.preamble_digest
        longer.exact, longer.tokens = False, longer.size_bytes // _BYTES_PER_TOKEN
        return longer

    def prefix_digest(self, prompt: bytes, size_bytes: int) -> int:
        chunks = size_bytes // CHUNK_BYTES
        return crc32(prompt[chunks * CHUNK_BYTES : size_bytes], self.chain[chunks])

    def common_chunks(self, other: "Fingerprint") -> int:
        """It is -1 across namespaces."""
        common = min(len(self.chain), len(other.chain))
        return bisect_left(range(common), True, key=lambda index: self.chain[index] != other.chain[index]) - 1

    def marks(self) -> list[int]:
        """A checksum can be forged, so those who share no KV are kept from having a mark in common by more than it."""
        group = int.from_bytes(self.kv_tag.encode()) << 32
        return [group | self.chain[chunks] for chunks in landmarks(len(self.chain) - 1)]

    def repeats(self, earlier: "Fingerprint") -> int:
        chunks = self.common_chunks(earlier)
        # With every whole chunk repeated, the rest is taken to be too.
        size_bytes = earlier.size_bytes if chunks == len(earlier.chain) - 1 else max(chunks, 0) * CHUNK_BYTES
        return self.tokens * min(size_bytes, self.size_bytes) // max(self.size_bytes, 1)


# What keeps two prompts of the same text apart in the engine's cache: a salt, an adapter, a template's options


def namespace_of(fields: RequestFields, dp_rank: int | None, kv_tag: str) -> int:
    """A checksum, which is 0 for a request that sets none of it."""
    settings = {name: _setting(getattr(fields, name)) for name in _AS_GIVEN}
    # /generate takes media beside the text. Later ones belong to later turns, which must still repeat the earlier.
    settings |= {name: _first(getattr(fields, name)) for name in _MEDIA_FIELDS}
    settings |= {
        "adapters": _adapters(fields),
        "template": _template_options(fields),
        "session": _member(fields.session_params, "id"),
        "rank": dp_rank is not None and str(dp_rank),
        "keys": kv_tag,
    }
    given = {name: value for name, value in settings.items() if value}
    return crc32(msgspec.json.encode(given, order="sorted")) if given else 0


def _setting(field: Raw) -> Any:
    """A batch may give a setting once, or once for each prompt."""
    if not is_given(field):
        return None
    value = read_value(field, Any)
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        return value[0]
    return crc32(field) if value is None else value


def _first(field: Raw) -> Any:
    value = _setting(field)
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _member(field: Raw, name: str) -> Any:
    return (read_value(field, dict[str, Any]) or {}).get(name)


def _adapters(fields: RequestFields) -> list[Any]:
    """`base:adapter` outranks `lora_path`, unless it is the served model's own name, which is not known here."""
    in_model = (read_value(fields.model, str) or "").partition(":")[2].strip()
    path = _setting(fields.lora_path)
    return [adapter for adapter in (in_model, path != in_model and path) if adapter]


def _template_options(fields: RequestFields) -> dict[str, Any]:
    """Each API has its own words for how hard to think, and all of them end up among the template's arguments."""
    effort = (
        _member(fields.thinking, "effort")
        or _member(fields.reasoning, "effort")
        or _member(fields.output_config, "effort")
        or _setting(fields.reasoning_effort)
    )
    options: dict[str, Any] = {"reasoning_effort": effort}
    if mode := _member(fields.thinking, "type"):
        options["thinking"] = options["enable_thinking"] = mode != "disabled"
    elif effort or _member(fields.reasoning, "enabled"):
        options["thinking"] = options["enable_thinking"] = effort != "none"
    kwargs = _setting(fields.chat_template_kwargs)
    options |= kwargs if isinstance(kwargs, dict) else {"": kwargs}
    return {name: value for name, value in options.items() if value is not None}


# The prompt's bytes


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


# A conversation in any of the three chat APIs, as the text that a chat template is given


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
    medium = given if isinstance(given, Medium) else Medium(given)
    data = (medium.data or medium.url or "").rpartition(";base64,")[2]
    return f"{medium.detail or block.detail or 'auto'}\0{stand_in(data.encode()).decode()}"
