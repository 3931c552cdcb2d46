"""What keeps two prompts of the same text apart in the engine's cache: a salt, an adapter, a template's options."""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw

from aginfer.proxy.request import RequestFields
from aginfer.proxy.values import is_given, read_value

_AS_GIVEN = (
    *("cache_salt", "extra_key", "task", "bidir_prefix_len", "positional_embed_overrides"),
    *("images_config", "video_config", "mm_processor_kwargs", "max_dynamic_patch", "min_dynamic_patch"),
)
_MEDIA = ("image_data", "video_data", "audio_data")
_RANK_HEADERS = ("x-override-routed-dp-rank", "x-data-parallel-rank")


def namespace_of(headers: Mapping[str, str], fields: RequestFields) -> int:
    """A checksum, which is 0 for a request that sets none of it."""
    rank = next((headers[name] for name in _RANK_HEADERS if name in headers), None)
    settings = {name: _setting(getattr(fields, name)) for name in _AS_GIVEN}
    # /generate takes media beside the text. Later ones belong to later turns, which must still repeat the earlier.
    settings |= {name: _first(getattr(fields, name)) for name in _MEDIA}
    settings |= {
        "adapters": _adapters(fields),
        "template": _template_options(fields),
        "session": _member(fields.session_params, "id"),
        "rank": rank or (is_given(fields.routed_dp_rank) and bytes(fields.routed_dp_rank).decode("latin-1")),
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
