"""Pages on disk: each is named for the weights that made it, and ends in a checksum.

SGLang names a page by its tokens and the served model's name, keeps it across flushes and restarts, and checks only
its size. So it would serve the KV of other weights, and damaged KV, as hits.
"""

import contextlib
import hashlib
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from aginfer_sglang.rank.tiers import erase_page
from aginfer_sglang.wrap import Hook

_CHECKSUM_BYTES = 4


class WeightsName:
    """Pages under an earlier name are out of reach, and the store evicts them in their turn."""

    def __init__(self) -> None:
        self._rename()
        self._cache_is_mixed = False

    def on_load(self, model: Any) -> None:
        """The same files give the same name, so a restart finds its pages."""
        folder = Path(model.model_path)
        if not folder.is_dir():
            with contextlib.suppress(ValueError):
                cached = try_to_load_from_cache(model.model_path, "config.json", revision=model.revision)
                folder = Path(cached).parent if isinstance(cached, str) else folder
        if files := sorted(path for path in folder.glob("*") if path.is_file()):
            stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
            self.text = hashlib.sha256(repr((stamps, model.quantization)).encode()).hexdigest()[:16]

    def on_update(self) -> None:
        self._rename()
        self._cache_is_mixed = True

    def on_flush(self) -> None:
        # Until now, old KV that stayed in memory could reach the disk under the update's name.
        if self._cache_is_mixed:
            self._rename()
            self._cache_is_mixed = False

    def _rename(self) -> None:
        self.text = secrets.token_hex(8)


def _checksum(content: torch.Tensor) -> bytes:
    return zlib.crc32(content.numpy()).to_bytes(_CHECKSUM_BYTES)


def write_page(write: Hook, store: Any, stem: str, page: torch.Tensor) -> bool:
    content = page.contiguous().view(torch.uint8).reshape(-1)
    checksum = torch.tensor(list(_checksum(content)), dtype=torch.uint8)
    return bool(write(store, stem, torch.cat([content, checksum])))


def read_page(read: Hook, store: Any, stem: str, page: torch.Tensor) -> torch.Tensor | None:
    sealed = torch.empty(page.nbytes + _CHECKSUM_BYTES, dtype=torch.uint8)
    content, checksum = sealed[:-_CHECKSUM_BYTES], sealed[-_CHECKSUM_BYTES:]
    if read(store, stem, sealed) is not None and _checksum(content) == checksum.numpy().tobytes():
        return page.copy_(content.view(page.dtype).view(page.shape))
    # The store skips a write to a file that exists, so a damaged one would never be replaced.
    if os.path.isfile(os.path.join(store.file_path, f"{stem}.bin")):
        erase_page(store, stem)
    return None
