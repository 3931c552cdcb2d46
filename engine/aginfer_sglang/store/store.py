"""One rank's pages on disk. No fault raises or blocks for long: the page is a miss, and `fault` says why."""

import contextlib
import ctypes
import errno
import hashlib
import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aginfer.rules import WriteAllowance
from aginfer_sglang.store.folder import Folder, owner_id, replica_of
from aginfer_sglang.store.io_pool import Batch, IoPool, Job
from aginfer_sglang.store.lru import DiskLru, NoRoom, Share
from aginfer_sglang.store.page_file import PageFile, Pieces

_THREADS = 12
"""Each way. After every call a thread waits for the scheduler to let go of the interpreter's lock, and meanwhile the
others keep the drive busy.
"""
_PATIENCE_S = 5.0
_UPKEEP_S = 1.0
_PROBE = "probe"
_MOST_FREED = 4
"""Times a write's size. Deleting may free nothing, as under a snapshot, and one write must not empty the tier."""
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM
"""Errors that say nothing about the file."""

_log = logging.getLogger(__name__)


class Page(NamedTuple):
    key: str
    """Stands for everything that shapes its bytes."""
    kind: str
    """That of the ranks that write it. The others only read it."""


class PageStore:
    def __init__(self, path: Path, kind: str, share: Share, *, replicas: int = 1, patience_s: float = _PATIENCE_S):
        """`kind` is a digest that is the same for ranks that make the same KV: `replicas` of them, and restarts."""
        self._kind = kind
        self._replicas = replicas
        self._patience_s = patience_s
        self._folder = Folder(path, kind)
        self._lru = DiskLru(self._folder, share)
        self._readers = IoPool("read", _THREADS, patience_s, self._note)
        self._writers = IoPool("write", _THREADS, patience_s, self._note)
        self._metadata = IoPool("metadata", 1, patience_s, self._note)
        """Does the small jobs in order. Lookups and writes wait their turn here, and so see earlier erasures."""
        self._error: str | None = None
        self._probe_bytes = 1
        """Those of the page whose write failed last."""
        self._is_scanned, self._wake, self._is_closed = threading.Event(), threading.Event(), False
        self._is_clear_due = False
        self._writing = threading.Lock()
        self.written_bytes = 0
        bytes_per_day = share.host_bytes_per_day / share.ranks
        self._allowance = WriteAllowance(bytes_per_day, time.monotonic()) if math.isfinite(bytes_per_day) else None
        self._upkeep = threading.Thread(target=self._keep_up, name="aginfer-upkeep", daemon=True)
        self._upkeep.start()

    @property
    def used_bytes(self) -> int:
        return self._lru.used_bytes

    @property
    def allowance_bytes(self) -> float | None:
        return self._allowance.left_bytes(time.monotonic()) if self._allowance else None

    @property
    def fault(self) -> str | None:
        return "the disk does not answer" if self._is_stalled else self._error

    def has(self, pages: Sequence[Page]) -> list[bool]:
        def look(page: Page, _batch: Batch) -> bool:
            paths = (self._folder.path / name for name in self._names(page))
            return not self._is_clear_due and any(map(os.path.isfile, paths))

        return self._run(self._metadata, [partial(look, page) for page in pages])

    def read(self, pages: Sequence[Page], memory: Sequence[Pieces]) -> list[bool]:
        return self._run(self._readers, [partial(self._read, *each) for each in zip(pages, memory, strict=True)])

    def write(self, pages: Sequence[Page], memory: Sequence[Pieces]) -> list[bool]:
        """A page that other ranks write counts as written."""
        if not self._await_scan() or not self._writing.acquire(timeout=self._patience_s):
            return [False] * len(pages)
        try:
            return self._run(self._writers, [partial(self._write, *each) for each in zip(pages, memory, strict=True)])
        finally:
            self._writing.release()

    def erase(self, pages: Sequence[Page]) -> None:
        """The scheduler asks for this, so it never waits. A stalled disk goes without."""

        def job(_batch: Batch) -> bool:
            # With no replica number, the names would be another owner's.
            for name in self._own_names(pages) if self._folder.is_claimed else ():
                self._lru.retire(name)
            return True

        if not self._is_stalled:
            self._metadata.start([job])

    def clear(self) -> None:
        """It takes effect once the folder has been counted. Until then, lookups find nothing."""
        self._is_clear_due = True
        self._metadata.start([self._is_open])

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._upkeep.join(self._patience_s)
        self._folder.release()

    @property
    def _is_stalled(self) -> bool:
        return any(pool.is_stalled for pool in (self._readers, self._writers, self._metadata))

    def _run(self, pool: IoPool, jobs: list[Job]) -> list[bool]:
        return [False] * len(jobs) if self._is_stalled else pool.run(jobs)

    def _await_scan(self) -> bool:
        """On the caller's thread, since lookups would queue behind a wait on the metadata thread."""
        if all(self._run(self._metadata, [self._is_open])):
            return True
        return not self.fault and self._is_scanned.wait(_UPKEEP_S) and all(self._run(self._metadata, [self._is_open]))

    # Names

    def _names(self, page: Page) -> Iterator[str]:
        """Where it may be, since a replica's copy serves as well as our own."""
        for replica in range(max(self._replicas, self._lru.replicas_seen, replica_of(self._folder.owner) + 1)):
            yield _name(owner_id(page.kind, replica), page)

    def _own_names(self, pages: Sequence[Page]) -> list[str]:
        return [_name(self._folder.owner, page) for page in pages if page.kind == self._kind]

    # On the readers' and writers' threads

    def _read(self, page: Page, pieces: Pieces, batch: Batch) -> bool:
        file = PageFile(pieces)
        # First, so that it is not the file that a write picks to reuse.
        for name in filter(self._lru.touch, self._names(page)):
            try:
                if file.read(self._folder.path / name, page.key):
                    return batch.while_wanted(file.scatter)
            except FileNotFoundError:
                continue
            except OSError as error:
                if error.errno in _SHORTAGES:
                    raise
                self._note(error)
            # A write skips a file that exists, so a damaged one would never be replaced.
            self._lru.erase(name)
        return False

    def _write(self, page: Page, pieces: Pieces, batch: Batch) -> bool:
        name, lru, file = _name(self._folder.owner, page), self._lru, PageFile(pieces)
        if page.kind != self._kind or lru.touch(name):
            return True
        with batch.changed:
            is_allowed = (
                page.key == _PROBE or not self._allowance or self._allowance.spend(file.size_bytes, time.monotonic())
            )
        if not is_allowed or not batch.while_wanted(file.gather):
            return False
        try:
            self._shelve(file, name, page)
        except OSError:
            self._probe_bytes = sum(size_bytes for _, size_bytes in pieces)
            raise
        with batch.changed:
            self.written_bytes += file.size_bytes
        return True

    def _shelve(self, file: PageFile, name: str, page: Page) -> None:
        """While the tier is degraded, only the probe evicts for a full file system, and one file at a time."""
        lru, size_bytes = self._lru, file.size_bytes
        may_free_bytes = int(page.key == _PROBE) if self._error else _MOST_FREED * size_bytes
        draft = lru.reserve(size_bytes)
        try:
            while not _fits(file, draft, page):
                if may_free_bytes <= 0:
                    raise NoRoom("the disk is full, and deleting pages makes no room")
                may_free_bytes -= lru.evict()
            lru.commit(draft, name, size_bytes)
        except OSError:
            lru.abort(draft, size_bytes)
            raise

    def _is_open(self, _batch: Batch) -> bool:
        """Writes need the count of what is there, which for a large folder goes on behind serving."""
        if self._is_scanned.is_set() and not self._folder.is_claimed:
            self._is_scanned.clear()
        if not self._is_scanned.is_set():
            self._wake.set()
            return False
        if self._is_clear_due:
            self._is_clear_due = False
            self._lru.clear()
        return True

    def _note(self, error: Exception) -> None:
        if self._error is None:
            _log.warning("aginfer: the disk tier is degraded: %r", error)
        self._error = getattr(error, "strerror", None) or str(error)

    # On the upkeep thread

    def _keep_up(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            try:
                self._open()
                self._lru.tidy()
                if self._error:
                    self._probe()
            except OSError as error:
                self._note(error)
            self._wake.wait(_UPKEEP_S)

    def _open(self) -> None:
        if not self._is_scanned.is_set() or not self._folder.is_claimed or self._lru.has_orphans:
            self._is_scanned.clear()
            started_at = time.monotonic()
            with self._writing:
                # A write that was given up on is still in flight, and the count would miss it.
                if self._writers.is_stalled:
                    return
                if not self._folder.is_claimed:
                    self._folder.claim()
                self._lru.scan()
                # Not at the next round of upkeep, so that no write has to make up for a lowered cap.
                with contextlib.suppress(OSError):
                    self._lru.tidy()
            self._is_scanned.set()
            self._metadata.start([self._is_open])
            _log.info("aginfer: counted %d bytes of pages in %.1f s", self.used_bytes, time.monotonic() - started_at)

    def _probe(self) -> None:
        page, zeros = Page(_PROBE, self._kind), ctypes.create_string_buffer(self._probe_bytes)
        if all(self.write([page], [[(ctypes.addressof(zeros), len(zeros))]])):
            self._lru.erase(*self._own_names([page]))
            self._error = None
            _log.info("aginfer: the disk tier has recovered")


def _name(owner: str, page: Page) -> str:
    return f"{owner}-{hashlib.sha256(page.key.encode()).hexdigest()[:32]}.bin"


def _fits(file: PageFile, draft: Path, page: Page) -> bool:
    """The file system may fill before the cap does."""
    try:
        file.write(draft, page.key)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True
