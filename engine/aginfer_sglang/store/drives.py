"""A rank's page stores, one for each drive, as one. Pages are dealt out by name, so every transfer uses all drives."""

import math
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aginfer_sglang.store.lru import Share
from aginfer_sglang.store.page_file import Pieces
from aginfer_sglang.store.store import Page, PageStore

_CALLERS = 4
"""How many of SGLang's threads may look up, read or write at once."""


def file_system_bytes(folders: Sequence[Path]) -> list[int]:
    """The size of each folder's file system, divided among the folders that it has. They need not exist yet."""
    nearest = [next(filter(Path.exists, (folder, *folder.absolute().parents))) for folder in folders]
    devices = [path.stat().st_dev for path in nearest]
    sharers = Counter(devices)
    return [shutil.disk_usage(path).total // sharers[device] for path, device in zip(nearest, devices, strict=True)]


class Drives:
    def __init__(self, shares: dict[Path, Share], kind: str, *, replicas: int = 1) -> None:
        self._shares = list(shares.values())
        # Sorted, so that a restart finds its pages in whatever order the folders are given.
        self._stores = [PageStore(folder, kind, shares[folder], replicas=replicas) for folder in sorted(shares)]
        # A store gives up on a stalled disk by itself, so these threads always end.
        self._callers = ThreadPoolExecutor(_CALLERS * len(shares), "aginfer-drive")

    @property
    def cap_bytes(self) -> int:
        return sum(share.cap_bytes for share in self._shares)

    @property
    def used_bytes(self) -> int:
        return sum(store.used_bytes for store in self._stores)

    @property
    def written_bytes(self) -> int:
        return sum(store.written_bytes for store in self._stores)

    @property
    def host_bytes_per_day(self) -> float:
        """The limit on wear. Each drive takes an even part of every write, so the one that allows least sets it."""
        return len(self._shares) * min(share.host_bytes_per_day for share in self._shares)

    @property
    def limit_bytes_per_day(self) -> float | None:
        """This rank's part of that, if there is a limit."""
        return self.host_bytes_per_day / self._shares[0].ranks if math.isfinite(self.host_bytes_per_day) else None

    @property
    def allowance_bytes(self) -> float | None:
        limited = [left_bytes for store in self._stores if (left_bytes := store.allowance_bytes) is not None]
        return len(self._stores) * min(limited) if limited else None

    @property
    def fault(self) -> str | None:
        """Every context has pages on every drive, so one drive's fault is the tier's."""
        return next(filter(None, (store.fault for store in self._stores)), None)

    def has(self, pages: Sequence[Page]) -> list[bool]:
        return self._on_all(pages, lambda store, places: store.has([pages[at] for at in places]))

    def read(self, pages: Sequence[Page], memory: Sequence[Pieces]) -> list[bool]:
        return self._transfer(PageStore.read, pages, memory)

    def write(self, pages: Sequence[Page], memory: Sequence[Pieces]) -> list[bool]:
        return self._transfer(PageStore.write, pages, memory)

    def erase(self, pages: Sequence[Page]) -> None:
        for store, places in self._deal(pages).items():
            store.erase([pages[at] for at in places])

    def clear(self) -> None:
        for store in self._stores:
            store.clear()

    def close(self) -> None:
        self._callers.shutdown()
        for store in self._stores:
            store.close()

    def _deal(self, pages: Sequence[Page]) -> dict[PageStore, list[int]]:
        """The places in `pages` of each store's."""
        dealt: dict[PageStore, list[int]] = {}
        for at, page in enumerate(pages):
            # The high bits, since ranks divide pages among themselves by the low bits of a checksum like this.
            store = self._stores[zlib.crc32(page.key.encode()) * len(self._stores) >> 32]
            dealt.setdefault(store, []).append(at)
        return dealt

    def _transfer(
        self,
        move: Callable[[PageStore, list[Page], list[Pieces]], list[bool]],
        pages: Sequence[Page],
        memory: Sequence[Pieces],
    ) -> list[bool]:
        return self._on_all(
            pages, lambda store, places: move(store, [pages[at] for at in places], [memory[at] for at in places])
        )

    def _on_all(self, pages: Sequence[Page], call: Callable[[PageStore, list[int]], list[bool]]) -> list[bool]:
        dealt, results = self._deal(pages), [False] * len(pages)
        side_by_side = self._callers.map if len(dealt) > 1 else map
        for places, answers in zip(dealt.values(), side_by_side(call, dealt, dealt.values()), strict=True):
            for at, answer in zip(places, answers, strict=True):
                results[at] = answer
        return results
