"""One page's file: its bytes, padding to a whole block, and a checksum. SGLang would serve damaged KV as a hit.

Every call that lets go of the interpreter's lock can delay the scheduler's thread, so a page takes few calls, and none
into torch.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

Pieces = Sequence[tuple[int, int]]
"""A page in memory: the address and the size in bytes of each of its parts."""

_CHECKSUM_BYTES = 8
_BLOCK_BYTES = 4096
_HUGE_PAGE_BYTES = 2 << 20
_buffers = threading.local()


def file_bytes(page_bytes: int) -> int:
    return -(-(page_bytes + _CHECKSUM_BYTES) // _BLOCK_BYTES) * _BLOCK_BYTES


def _new_buffer(size_bytes: int) -> mmap.mmap:
    """On huge pages, a direct transfer has few pieces to pin, and reaches the drive in few requests."""
    memory = mmap.mmap(-1, -(-size_bytes // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class PageFile:
    """In a buffer of the calling thread's own, so a transfer that was given up on cannot touch the pool."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._page_bytes = sum(size_bytes for _, size_bytes in pieces)
        self.size_bytes = file_bytes(self._page_bytes)
        if len(getattr(_buffers, "memory", b"")) < self.size_bytes:
            _buffers.memory = _new_buffer(self.size_bytes)
        self._bytes = memoryview(_buffers.memory)[: self.size_bytes]
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._bytes))

    def gather(self) -> None:
        at = self._address
        for address, size_bytes in self._pieces:
            ctypes.memmove(at, address, size_bytes)
            at += size_bytes

    def scatter(self) -> None:
        at = self._address
        for address, size_bytes in self._pieces:
            ctypes.memmove(address, at, size_bytes)
            at += size_bytes

    def write(self, path: Path, key: str) -> None:
        self._bytes[self._page_bytes :] = bytes(self.size_bytes - self._page_bytes)
        self._bytes[-_CHECKSUM_BYTES:] = self._checksum(key)
        if self._transfer(os.writev, path, os.O_WRONLY | os.O_CREAT) != self.size_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def read(self, path: Path, key: str) -> bool:
        """Returns whether it is sound."""
        is_whole = self._transfer(os.readv, path, os.O_RDONLY) == self.size_bytes
        return is_whole and self._bytes[-_CHECKSUM_BYTES:] == self._checksum(key)

    def _checksum(self, key: str) -> bytes:
        """It covers the key too, so that a file that was reused in mid-read cannot pass for the page that it held."""
        return xxhash.xxh3_64_digest(self._bytes[:-_CHECKSUM_BYTES], seed=xxhash.xxh3_64_intdigest(key.encode()))

    def _transfer(self, call: Callable[[int, list[memoryview]], int], path: Path, flags: int) -> int:
        """It bypasses the page cache, which stalls reads behind writes on a host whose memory is the DRAM tier."""
        try:
            return self._on_file(call, path, flags | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return self._on_file(call, path, flags)

    def _on_file(self, call: Callable[[int, list[memoryview]], int], path: Path, flags: int) -> int:
        file = os.open(path, flags, 0o600)
        try:
            return call(file, [self._bytes])
        finally:
            os.close(file)
