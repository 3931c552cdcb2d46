"""Reads the TOML file of `--classes`. A message names the line at fault, and never repeats a key."""

import bisect
import contextlib
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from aginfer.errors import DeploymentError
from aginfer.scheduler.programs import TrafficClass

VERSION = 1
PUBLIC_KV_GROUP = "public"
"""The KV of every caller that the file does not list."""
_MAX_FILE_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_DIGEST = re.compile(r"[0-9a-fA-F]{64}")

_Place = tuple[str | int, ...]
"""The way to a value, such as ("class", 0, "weight")."""
_Amount = Annotated[float, Meta(ge=1e-6, le=1e9)]
_Cap = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True, slots=True)
class Classes:
    by_name: dict[str, TrafficClass] = field(default_factory=dict)
    """In the file's order."""
    by_key: dict[str, TrafficClass] = field(default_factory=dict)
    """By the SHA-256 of an API key, in lower-case hex."""
    by_service_tier: dict[str, TrafficClass] = field(default_factory=dict)
    key_header: str | None = None
    kv_groups: dict[str, str] = field(default_factory=dict)
    """By the name of a class. The keys of a group's classes share KV, and any other listed key has its own."""

    @property
    def has_tenants(self) -> bool:
        return bool(self.by_key or self.key_header)


class _Class(Struct, forbid_unknown_fields=True):
    name: str
    keys: list[str] = []
    service_tiers: list[str] = []
    target_wait_s: _Amount | None = None
    weight: _Amount = 1.0
    max_running: _Cap | None = None
    max_held: _Cap | None = None
    kv_group: str | None = None


class _File(Struct, forbid_unknown_fields=True):
    version: int = VERSION
    key_header: str | None = None
    classes: list[_Class] = msgspec.field(name="class", default_factory=list)


class _Fault(Exception):
    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


def read_classes(path: Path) -> Classes:
    """Raises DeploymentError."""
    text = _text_of(path)
    try:
        return _classes_in(tomllib.loads(text))
    except _Fault as fault:
        line, cause = _line_of(fault.place, text), str(fault)
    except (ValueError, RecursionError) as error:
        where = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line, cause = int(where[1]) if where else text.rstrip().count("\n") + 1, f"it is not valid TOML: {error}"
    raise DeploymentError(f"{path}, line {line}: {cause}")


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise DeploymentError(f"{path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB for a classes file")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise DeploymentError(f"--classes cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DeploymentError(f"{path}, line {line}: it is not UTF-8 text. Save it as UTF-8.") from None


def _classes_in(document: dict[str, Any]) -> Classes:
    if document.get("version", VERSION) != VERSION:
        raise _Fault(f"this release reads only `version = {VERSION}`", "version")
    try:
        file = msgspec.convert(document, _File)
    except msgspec.ValidationError as error:
        raise _fault_of(error) from None
    if not file.classes:
        # It may have been read while it was being written, and would shut every listed key out.
        raise _Fault("it has no [[class]]")
    if file.key_header is not None and not _NAME.fullmatch(file.key_header):
        raise _Fault("`key_header` is not the name of a header", "key_header")
    classes = Classes(key_header=file.key_header and file.key_header.lower())
    for index, entry in enumerate(file.classes):
        _add(classes, entry, ("class", index))
    return classes


def _add(classes: Classes, entry: _Class, place: _Place) -> None:
    added = TrafficClass(entry.name, entry.target_wait_s, entry.weight, entry.max_running, entry.max_held)

    def claim(table: dict[str, TrafficClass], value: str, what: str, *within: str | int) -> None:
        if value in table:
            raise _Fault(f"this {what} already belongs to the class `{table[value].name}`", *place, *within)
        table[value] = added

    for name, value in (("name", entry.name), ("kv_group", entry.kv_group)):
        if value is not None and not _NAME.fullmatch(value):
            raise _Fault(f"`{name}` takes 1 to 64 ASCII letters, digits, `_`, `.` or `-`", *place, name)
    claim(classes.by_name, entry.name, "name", "name")
    if entry.kv_group:
        classes.kv_groups[entry.name] = entry.kv_group
    for index, digest in enumerate(entry.keys):
        if not _DIGEST.fullmatch(digest):
            raise _Fault("`keys` takes 64 hex digits for each: `printf %s KEY | sha256sum`", *place, "keys", index)
        claim(classes.by_key, digest.lower(), "key", "keys", index)
    for index, tier in enumerate(entry.service_tiers):
        claim(classes.by_service_tier, tier, "service tier", "service_tiers", index)


def _fault_of(error: msgspec.ValidationError) -> _Fault:
    cause, _, way = str(error).partition(" - at `$")
    place = [name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", way)]
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        known = ", ".join((_Class if place else _File).__struct_encode_fields__)
        return _Fault(f"{unknown[1]!r} is not a field here. The fields are: {known}.", *place, unknown[1])
    name = next((step for step in reversed(place) if isinstance(step, str)), "class")
    return _Fault(f"`{name}`: {cause.replace(' | null', '')}", *place)


def _line_of(place: _Place, text: str) -> int:
    """tomllib keeps no positions, so this finds the fewest lines that, with what is open closed, hold the value."""
    lines = text.split("\n")

    def holds(count: int) -> bool:
        for closing in ("", "]", "]}]", '"""', "'''"):
            with contextlib.suppress(tomllib.TOMLDecodeError, LookupError):
                value: Any = tomllib.loads("\n".join([*lines[:count], closing]))
                for step in place:
                    value = value[step]
                return True
        return False

    return bisect.bisect_left(range(len(lines)), True, lo=1, key=holds)
