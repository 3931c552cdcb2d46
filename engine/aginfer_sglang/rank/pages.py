"""Pages on disk. Each ends in a checksum, since SGLang checks only its size and would serve damaged KV as a hit.

They go straight between the DRAM pool and their files. Every call that lets go of the interpreter's lock can delay
the scheduler's thread, so a page takes few calls, and none into torch.
"""

import contextlib
import ctypes
import errno
import logging
import os
import time
import uuid
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from aginfer.rules import DiskPace
from aginfer_sglang.rank.tiers import erase_page

Page = list[memoryview]
"""Its pieces, which lie apart in memory."""

_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 4096
"""Direct I/O goes by whole blocks, so the checksum has one to itself."""
_THREADS = 3
"""Each way, so that the disk has work while others compute a checksum."""

_log = logging.getLogger(__name__)


class Pages:
    """Stands in for the controller's reads and writes of a batch, on the threads that it has for them."""

    def __init__(self) -> None:
        self._readers = ThreadPoolExecutor(_THREADS, "aginfer-read")
        self._writers = ThreadPoolExecutor(_THREADS, "aginfer-write")
        self._read_pace, self._write_pace = DiskPace(), DiskPace()

    @property
    def paces_s(self) -> tuple[float, float]:
        """To read a token, and to write one."""
        now = time.monotonic()
        return self._read_pace.token_s(now), self._write_pace.token_s(now)

    def write(self, controller: Any, names: list[str], host_indices: Any) -> bool:
        started = time.monotonic()
        results = _for_each(self._writers, _write_page, controller, names, host_indices)
        self._write_pace.observe(len(host_indices), len(names), started, time.monotonic())
        return all(results)

    def read(self, controller: Any, names: list[str], host_indices: Any) -> int:
        """Returns how many pages came before the first that failed."""
        started = time.monotonic()
        results = _for_each(self._readers, _read_page, controller, names, host_indices)
        self._read_pace.observe(len(host_indices), len(names), started, time.monotonic())
        return [*results, False].index(False)

    def offer_up(self, store: Any, names: list[str]) -> Future[None]:
        """Make these the first pages that the store evicts. Its lock may be held for long, so this does not wait."""

        def move_to_front() -> None:
            with store._evictor._lock:
                for stem in filter(store._evictor._lru.__contains__, map(store._get_suffixed_key, names)):
                    store._evictor._lru.move_to_end(stem, last=False)

        return self._writers.submit(move_to_front)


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
    # In this order, and with a reused file renamed under the store's lock, a file that is seen here stays.
    evictor.touch(stem, path)
    if os.path.isfile(path):
        return True
    draft = _path(store, f".{uuid.uuid4().hex}.tmp")
    trailer = _aligned_block()
    trailer[:_CHECKSUM_BYTES] = _checksum(page, stem)
    try:
        _reuse_oldest(store, size_bytes, draft)
        if not evictor.reserve(stem, size_bytes, key=stem):
            raise OSError("the store has no room")
        if _transfer(os.writev, draft, os.O_WRONLY | os.O_CREAT, [*page, trailer]) != size_bytes:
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


def _reuse_oldest(store: Any, size_bytes: int, draft: str) -> None:
    """A full store writes over the file that it evicts, since freeing blocks can take as long as writing them."""
    evictor = store._evictor
    with evictor._lock:
        oldest = next(iter(evictor._lru), None)
        is_full = 0 < evictor.max_size_bytes < evictor._total_bytes + (_THREADS + 1) * size_bytes
        if not is_full or oldest in evictor._pending_writes or evictor._lru.get(oldest) != size_bytes:
            return
        try:
            os.replace(_path(store, f"{oldest}.bin"), draft)
        except FileNotFoundError:
            # A file that is only out of reach must stay on the books, or the store would outgrow its cap.
            if not os.path.isdir(store.file_path):
                raise
        evictor._total_bytes -= evictor._lru.pop(oldest)


def _read_page(store: Any, stem: str, page: Page) -> bool:
    path, trailer = _path(store, f"{stem}.bin"), _aligned_block()
    # First, so that it is not the file that a write picks to reuse.
    store._evictor.touch(stem, path)
    try:
        size_bytes = _transfer(os.readv, path, os.O_RDONLY, [*page, trailer])
    except OSError:
        return False
    if size_bytes != _file_bytes(page) or trailer[:_CHECKSUM_BYTES] != _checksum(page, stem):
        # A write skips a file that exists, so a damaged one would never be replaced.
        erase_page(store, stem)
        return False
    return True


def _transfer(call: Callable[[int, Page], int], path: str, flags: int, buffers: Page) -> int:
    """It bypasses the page cache, which stalls reads behind writes on a host whose memory is the DRAM tier."""
    try:
        return _on_file(call, path, flags | os.O_DIRECT, buffers)
    except OSError as error:
        # The file system has no direct I/O, or the pool's pages are not aligned for it.
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
        return _on_file(call, path, flags, buffers)


def _on_file(call: Callable[[int, Page], int], path: str, flags: int, buffers: Page) -> int:
    file = os.open(path, flags, 0o600)
    try:
        return call(file, buffers)
    finally:
        os.close(file)


def _aligned_block() -> memoryview:
    room = bytearray(2 * _BLOCK_BYTES)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % _BLOCK_BYTES
    return memoryview(room)[start : start + _BLOCK_BYTES]


def _path(store: Any, name: str) -> str:
    return os.path.join(store.file_path, name)


def _file_bytes(page: Page) -> int:
    return sum(piece.nbytes for piece in page) + _BLOCK_BYTES


def _checksum(page: Page, stem: str) -> bytes:
    """It covers the name too, so that a file that was reused in mid-read cannot pass for the page that it held."""
    checksum = zlib.crc32(stem.encode())
    for piece in page:
        checksum = zlib.crc32(piece, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)
