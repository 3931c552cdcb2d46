"""Pages on disk. Each ends in a checksum, since SGLang checks only its size and would serve damaged KV as a hit.

They go straight between the DRAM pool and their files. Every call that lets go of the interpreter's lock can delay
the scheduler's thread, so a page takes few calls, and none into torch.
"""

import contextlib
import ctypes
import logging
import os
import time
import uuid
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from aginfer_sglang.rank.tiers import erase_page

Page = list[memoryview]
"""Its pieces, which lie apart in memory."""

_CHECKSUM_BYTES = 4
_THREADS = 4
"""Each way. The checksum alone holds one thread to about 2 GB/s."""
_PACE_DECAY = 0.9

_log = logging.getLogger(__name__)


class Pages:
    """Stands in for the controller's reads and writes of a batch, on the threads that it has for them."""

    def __init__(self) -> None:
        self._readers = ThreadPoolExecutor(_THREADS, "aginfer-read")
        self._writers = ThreadPoolExecutor(_THREADS, "aginfer-write")
        self._read_s = self._read_tokens = 0.0

    @property
    def read_token_s(self) -> float:
        return self._read_s / max(self._read_tokens, 1)

    def write(self, controller: Any, names: list[str], host_indices: Any) -> bool:
        return all(_for_each(self._writers, _write_page, controller, names, host_indices))

    def read(self, controller: Any, names: list[str], host_indices: Any) -> int:
        """Returns how many pages came before the first that failed."""
        started = time.monotonic()
        results = _for_each(self._readers, _read_page, controller, names, host_indices)
        self._read_s = self._read_s * _PACE_DECAY + time.monotonic() - started
        self._read_tokens = self._read_tokens * _PACE_DECAY + len(host_indices)
        return [*results, False].index(False)

    def offer_up(self, store: Any, names: list[str]) -> None:
        """Make these the first pages that the store evicts. Its lock may be held for long, so this does not wait."""

        def move_to_front() -> None:
            with store._evictor._lock:
                for stem in filter(store._evictor._lru.__contains__, map(store._get_suffixed_key, names)):
                    store._evictor._lru.move_to_end(stem, last=False)

        self._writers.submit(move_to_front)


def _for_each(
    threads: ThreadPoolExecutor, step: Callable[[Any, str, Page], bool], controller: Any, names: list[str], indices: Any
) -> list[bool]:
    store = controller.storage_backend
    addresses, sizes = controller.storage_host_pool.get_page_buffer_meta(indices)
    pieces = [_memory_at(address, size) for address, size in zip(addresses, sizes, strict=True)]
    count = len(pieces) // len(names)
    pages = [pieces[start : start + count] for start in range(0, len(pieces), count)]
    return list(threads.map(partial(step, store), map(store._get_suffixed_key, names), pages))


def _memory_at(address: int, size_bytes: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size_bytes).from_address(address))


def _write_page(store: Any, stem: str, page: Page) -> bool:
    path, evictor, size_bytes = _path(store, f"{stem}.bin"), store._evictor, _file_bytes(page)
    if os.path.isfile(path):
        evictor.touch(stem, path)
        return True
    if not evictor.reserve(stem, size_bytes, key=stem):
        return False
    draft = _path(store, f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "wb", buffering=0) as file:
            if os.writev(file.fileno(), [*page, _checksum(page)]) != size_bytes:
                raise OSError("the disk is full")
        os.replace(draft, path)
    except OSError as error:
        _log.warning("aginfer: cannot write a page to disk: %s", error)
        evictor.abort(stem)
        with contextlib.suppress(OSError):
            os.remove(draft)
        return False
    evictor.commit(stem)
    return True


def _read_page(store: Any, stem: str, page: Page) -> bool:
    path, evictor, checksum = _path(store, f"{stem}.bin"), store._evictor, bytearray(_CHECKSUM_BYTES)
    try:
        with open(path, "rb", buffering=0) as file:
            size_bytes = os.readv(file.fileno(), [*page, checksum])
    except OSError:
        return False
    if size_bytes != _file_bytes(page) or checksum != _checksum(page):
        # A write skips a file that exists, so a damaged one would never be replaced.
        erase_page(store, stem)
        return False
    evictor.touch(stem, path)
    return True


def _path(store: Any, name: str) -> str:
    return os.path.join(store.file_path, name)


def _file_bytes(page: Page) -> int:
    return sum(piece.nbytes for piece in page) + _CHECKSUM_BYTES


def _checksum(page: Page) -> bytes:
    checksum = 0
    for piece in page:
        checksum = zlib.crc32(piece, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)
