"""Tells one version of a file or folder from another, without reading whole checkpoints."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

_SAMPLES = 64
_SAMPLE_BYTES = 1 << 16
_MAX_FILES = 10_000


class Unknowable(Exception):
    """Nothing on this host says what the engine loaded."""


class Files:
    def __init__(self, started_at: float, *disk_dirs: str) -> None:
        self._started_at = started_at
        self._disk_dirs = {Path(folder).resolve() for folder in disk_dirs}

    def of_model(self, name: str, revision: str | None = None, *, whole: bool = False) -> dict[str, str]:
        """`name` is a path or a Hugging Face name."""
        if os.path.exists(name):
            return self._stamps(Path(name), whole)
        for marker in ("config.json", "adapter_config.json"):
            with contextlib.suppress(ValueError):
                if isinstance(cached := try_to_load_from_cache(name, marker, revision=revision), str):
                    # A download may be as new as it likes, since its folder is named for its commit.
                    return {str(file): _stamp(file, whole) for file in self._files(Path(cached).parent)}
        raise Unknowable(f"the files of {name} are not on this host")

    def named_in(self, value: object) -> dict[str, str]:
        """Any text in a setting may be a path, and so may any text in JSON that it holds."""
        paths = (Path(text) for text in _texts(value) if os.path.isfile(text) or os.path.isdir(text))
        return {file: stamp for path in paths for file, stamp in self._stamps(path, whole=False).items()}

    def _stamps(self, path: Path, whole: bool) -> dict[str, str]:
        stamps = {}
        for file in self._files(path):
            stamps[str(file)] = _stamp(file, whole)
            if self._started_at <= file.stat().st_ctime <= time.time():
                raise Unknowable(f"{file} changed while the engine was starting")
        return stamps

    def _files(self, path: Path) -> list[Path]:
        files = list(islice(self._walk(path), _MAX_FILES + 1))
        if len(files) > _MAX_FILES:
            raise Unknowable(f"{path} holds over {_MAX_FILES} files")
        return files

    def _walk(self, path: Path) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif path.is_dir():
            for entry in path.iterdir():
                is_hidden = entry.name.startswith((".", "__pycache__", "lost+found"))
                if not is_hidden and entry.resolve() not in self._disk_dirs:
                    yield from self._walk(entry)


def _stamp(path: Path, whole: bool) -> str:
    """No writer can set a file's ctime back. Some file systems keep none, so a large file is also sampled."""
    status = path.stat()
    with path.open("rb") as file:
        if whole or status.st_size <= _SAMPLES * _SAMPLE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        starts = ((status.st_size - _SAMPLE_BYTES) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {hashlib.sha256(samples).hexdigest()}"


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        if value.lstrip().startswith(("{", "[")):
            with contextlib.suppress(ValueError):
                yield from _texts(json.loads(value))
    elif isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
