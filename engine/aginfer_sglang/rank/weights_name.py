"""The part of a disk page's name that stands for the weights that made it.

SGLang names a page by its tokens and the served model's name, and keeps it across flushes and restarts. So it would
serve the KV of other weights as hits.
"""

import contextlib
import hashlib
import secrets
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache


class WeightsName:
    """Pages under an earlier name are out of reach, and the store evicts them in their turn."""

    def __init__(self) -> None:
        self._rename()
        self._cache_is_mixed = False

    def on_load(self, model: Any, layout: str) -> None:
        """The same files give the same name, so a restart finds its pages."""
        folder = Path(model.model_path)
        if not folder.is_dir():
            with contextlib.suppress(ValueError):
                cached = try_to_load_from_cache(model.model_path, "config.json", revision=model.revision)
                folder = Path(cached).parent if isinstance(cached, str) else folder
        if files := sorted(path for path in folder.glob("*") if path.is_file()):
            stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
            self.text = hashlib.sha256(repr((stamps, model.quantization, layout)).encode()).hexdigest()[:16]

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
