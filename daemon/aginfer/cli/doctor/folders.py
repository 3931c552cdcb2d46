"""The folders that the engine writes to while it starts."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from aginfer.cli.doctor.finding import Finding, Level

_COMPILER_VARIABLES = (
    "SGLANG_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "FLASHINFER_WORKSPACE_BASE",
)
_SHARED_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "CUDA_CACHE_PATH")
"""These may be read-only by design, as when the models are already downloaded."""


def sglang_cache() -> Path:
    return Path(os.path.expanduser(os.environ.get("SGLANG_CACHE_DIR") or "~/.cache/sglang"))


def check_folders(disk_dirs: Iterable[Path], *, gpu: bool) -> list[Finding]:
    return list(_faults(disk_dirs, gpu)) or [Finding("ok", "folders", "the cache folders can be written")]


def _faults(disk_dirs: Iterable[Path], gpu: bool) -> Iterator[Finding]:
    for name in (*_COMPILER_VARIABLES, *_SHARED_VARIABLES):
        if (value := os.environ.get(name)) is None:
            continue
        fix = f"unset {name}, or set it to a folder that this user can write"
        level: Level = "FAIL" if name in _COMPILER_VARIABLES else "warn"
        if not value.strip():
            cause = f"{name} is set but empty, which is not the same as unset"
            yield Finding(level, "folders", cause, fix, is_certain=gpu and name == "TRITON_CACHE_DIR")
        elif error := _write_error(Path(os.path.expanduser(value))):
            yield Finding(level, "folders", f"{name} is {value}, which cannot be written: {error}", fix, is_certain=gpu)
    if "SGLANG_CACHE_DIR" not in os.environ and (error := _write_error(sglang_cache())):
        cause = f"SGLang's cache, {sglang_cache()}, cannot be written: {error}"
        yield Finding("FAIL", "folders", cause, "set SGLANG_CACHE_DIR to a writable folder", is_certain=False)
    for folder in disk_dirs:
        if error := _write_error(folder):
            cause = f"the disk tier's folder, {folder}, cannot be written: {error}"
            yield Finding("FAIL", "folders", cause, "give --disk-dir a writable folder, or leave out --disk-gb")


def _write_error(folder: Path) -> str | None:
    """A real write, since permissions say nothing of a full or read-only disk. A missing folder is left missing."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        return error.strerror
    return None
