"""The part of a disk page's name that stands for the engine that made it.

SGLang keeps a page across flushes and restarts, so it would serve the KV of other weights or settings as hits.
"""

import hashlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from aginfer_sglang.store.folder import retirement_mark
from aginfer_sglang.store.stamps import Files, Unknowable

_log = logging.getLogger(__name__)


class EngineName:
    """Pages under an earlier name are out of reach, and the store evicts them in their turn."""

    def __init__(self) -> None:
        self.on_start(secrets.token_hex())
        self.hides_memory = False
        """Whether HBM and DRAM hold KV of earlier weights that nobody asked to keep."""
        self.namespace = ""
        """What requests are cached under, for as long as KV of earlier weights is within their reach."""
        self._cache_is_mixed = self._is_updated = self._has_other_store = False
        self._marks: list[Path] = []
        """The files, one in each folder, that would retire the name that a restart arrives at."""
        self._started_at = time.time()

    def on_start(self, run: str) -> None:
        """Ranks that read one another's pages give the same `run`, and so take the same names. No other run may."""
        self._unrepeatable = run
        self._rename()

    def on_load(self, inputs_of: Callable[[Files], Mapping[str, object]], *disk_dirs: str) -> None:
        """The same inputs give the same name, so a restart finds its pages. A disk may be attached at any time."""
        try:
            if self._is_updated:
                raise Unknowable("the weights have been updated")
            parts = {part: digest(value) for part, value in inputs_of(Files(self._started_at, *disk_dirs)).items()}
            name = digest(parts)
            while any(map(Path.exists, marks := [retirement_mark(Path(folder), name) for folder in disk_dirs])):
                name = digest(name)
        except (Unknowable, OSError) as error:
            _log.warning("aginfer: a restart will not find this run's disk pages: %s", error)
            return
        self.text, self._marks = name, marks
        _log.info("aginfer: disk pages are named %s, from %s", self.text, parts)

    def on_update(self, *, keeps_memory: bool, has_other_store: bool = False) -> None:
        """Before any attempt to change the weights. Another store than the plugin's names pages by requests alone."""
        self._rename()
        self._is_updated = self._cache_is_mixed = True
        self.hides_memory |= not keeps_memory
        self._has_other_store |= has_other_store
        if not keeps_memory or self._has_other_store:
            self.namespace = self.text
        for mark in self._marks:
            # A disk that has stalled must not stop the scheduler.
            threading.Thread(target=_retire, args=[mark], daemon=True).start()

    def on_flush(self) -> None:
        # Until now, old KV that stayed in memory could reach the disk under the update's name.
        if self._cache_is_mixed:
            self._rename()
            self._cache_is_mixed = self.hides_memory = False
            if not self._has_other_store:
                self.namespace = ""

    def _rename(self) -> None:
        self.text = self._unrepeatable = digest(self._unrepeatable)


def _retire(mark: Path) -> None:
    try:
        mark.touch(0o600)
    except OSError as error:
        _log.warning("aginfer: a restart on the first weights will still find their disk pages: %s", error)


def digest(value: object) -> str:
    def spell(other: object) -> object:
        # A set's order changes from one process to the next.
        return sorted(map(repr, other)) if isinstance(other, set | frozenset) else repr(other)

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=spell).encode()).hexdigest()[:16]
