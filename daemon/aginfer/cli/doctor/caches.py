"""Damage in the compilers' caches, as a crash or a full disk leaves it. They load a cached file without checking it."""

import itertools
import json
import os
import re
import shlex
import struct
from collections.abc import Iterator
from pathlib import Path

from aginfer.cli.doctor.finding import Finding
from aginfer.cli.doctor.folders import sglang_cache

_CACHES = (("Triton", "TRITON_CACHE_DIR", "triton"), ("Inductor", "TORCHINDUCTOR_CACHE_DIR", "inductor"))
_KEY = re.compile(r"[\w-]{43,}")
"""Entries are named by a hash. A cache may share its folder, so no other file is judged, or proposed for removal."""
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")
_MAX_NAMED = 8


def check_caches(max_paths: int | None = None) -> Iterator[Finding]:
    for name, variable, default in _CACHES:
        root = Path(os.environ.get(variable) or sglang_cache() / default)
        damaged: dict[Path, str] = {}
        for file in itertools.islice(_walk(root), max_paths):
            entry = file.parent if file.parent != root and _KEY.fullmatch(file.parent.name) else file
            if _KEY.fullmatch(entry.name.partition(".")[0]) and (damage := _damage(file)):
                damaged[entry] = f"{file} {damage}"
        if not damaged:
            yield Finding("ok", "caches", f"no damage in the {name} cache, {root}")
            continue
        fix = shlex.join(["rm", "-r", *map(str, itertools.islice(damaged, _MAX_NAMED))])
        if len(damaged) > _MAX_NAMED:
            fix = f"{len(damaged)} entries are damaged, so set {variable} to a new folder, or clear this one"
        cause = f"the {name} cache is corrupt: {next(iter(damaged.values()))}"
        yield Finding("FAIL", "caches", cause, fix, is_certain=False)


def _walk(root: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(root):
        yield from (Path(folder, name) for name in names)


def _damage(file: Path) -> str | None:
    try:
        if file.suffix in (".json", ".best_config"):
            json.loads(file.read_bytes())
        elif file.suffix in (".so", ".cubin", ".hsaco") and not _is_whole_elf(file):
            return "is not a whole binary"
        elif file.suffix in (".py", ".ptx") and (not (text := file.read_bytes()) or b"\0" in text):
            return "is empty or zeroed"
    except ValueError:
        return "is not valid JSON"
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return None


def _is_whole_elf(file: Path) -> bool:
    """One of its two header tables comes last, so a file that was cut short lacks it."""
    with file.open("rb") as binary:
        header = binary.read(_ELF_TABLES.size)
    if len(header) < _ELF_TABLES.size or not header.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at, segment_bytes, segments, section_bytes, sections = _ELF_TABLES.unpack(header)
    end: int = max(segments_at + segment_bytes * segments, sections_at + section_bytes * sections)
    return end <= file.stat().st_size
