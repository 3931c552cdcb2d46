"""Keeps one rank's files within its share of the cap. The least recently used go first, after any of dead owners."""

import contextlib
import heapq
import math
import os
import shutil
import threading
import time
import zlib
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from aginfer_sglang.store.folder import Folder, owner_id, owner_of, replica_of

_LATE_START_S = 300.0
"""How long after one rank the others of its engine may start."""
_SORTED_AT_ONCE = 4096
"""A sort keeps the interpreter's lock, and so holds up the scheduler."""
_FULL_SHARE = 0.9
_NOTHING_TO_FREE = "the disk is full, and none of it is this rank's to free"


@dataclass(frozen=True)
class Share:
    """A rank's part of the host. Ranks divide the cap evenly, and dead owners' files by a hash of their names."""

    host_cap_bytes: int
    ranks: int = 1
    index: int = 0
    min_free_bytes: int = 0
    host_bytes_per_day: float = math.inf
    """A limit on wear."""

    @property
    def cap_bytes(self) -> int:
        return self.host_cap_bytes // self.ranks

    def adopts(self, name: str) -> bool:
        return zlib.crc32(name.encode()) % self.ranks == self.index


class NoRoom(OSError):
    pass


class DiskLru:
    """Its methods touch the disk, and may be called from any thread.

    None touches it with the lock held. A thread that comes back from the disk waits for the interpreter's lock, and
    would make all the others wait with it.
    """

    def __init__(self, folder: Folder, share: Share) -> None:
        self._folder = folder
        self._share = share
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._adopted: set[str] = set()
        self._living: set[str] = set()
        self._trim_at = math.inf
        self._lock = threading.Lock()
        self._leaving: set[str] = set()
        """Files that a write has picked to make room, and may not have removed yet."""
        self._have_left = threading.Condition(self._lock)
        self.used_bytes = 0
        """With the writes in flight."""
        self.replicas_seen = 1
        """How many owners of our kind have left files."""

    @property
    def has_orphans(self) -> bool:
        """Whether an owner has died since the count, as the old engine of a rolling restart does."""
        return not all(map(self._folder.is_alive, self._living))

    def scan(self) -> None:
        """With no write in flight."""
        folder, share = self._folder, self._share
        kept, adopted, living, own_bytes, all_bytes = [], set(), folder.greet_others(), 0, 0
        for file in folder.files():
            owner = owner_of(file.name)
            all_bytes += file.size_bytes
            if owner_id(owner, 0) == owner_id(folder.owner, 0):
                self.replicas_seen = max(self.replicas_seen, replica_of(owner) + 1)
            if owner == folder.owner:
                own_bytes += file.size_bytes
                kept.append((file.name.endswith(".bin"), file))
            elif share.adopts(file.name) and owner not in living:
                adopted.add(owner)
                kept.append((False, file))
        runs = [sorted(kept[start : start + _SORTED_AT_ONCE]) for start in range(0, len(kept), _SORTED_AT_ONCE)]
        sizes = OrderedDict((file.name, file.size_bytes) for _, file in heapq.merge(*runs))
        with self._lock:
            self._sizes, self._living = sizes, living
            self.used_bytes = sum(self._sizes.values())
        # After a restart, owners that look dead may be ranks that are yet to start. No write comes before they have.
        can_wait = 0 < own_bytes <= share.cap_bytes and all_bytes <= share.host_cap_bytes
        self._adopted, self._trim_at = adopted, time.monotonic() + can_wait * _LATE_START_S

    def tidy(self) -> None:
        """Hand back the files of owners that have started since the count, and evict what it found over the cap."""
        self._living |= self._folder.take_greetings()
        if returned := set(filter(self._folder.is_alive, self._adopted)):
            self._adopted -= returned
            self._living |= returned
            with self._lock:
                for name in [name for name in self._sizes if owner_of(name) in returned]:
                    self.used_bytes -= self._sizes.pop(name)
        if time.monotonic() >= self._trim_at:
            # If this fails, the next write carries on with it.
            self._trim_at = math.inf
            while self.used_bytes > self._share.cap_bytes:
                self.evict()

    def reserve(self, size_bytes: int) -> Path:
        """Returns the draft to write, which `commit` or `abort` must follow."""
        draft, share = self._folder.new_draft(), self._share
        if size_bytes > share.cap_bytes:
            raise NoRoom(f"a page of {size_bytes} bytes is larger than this rank's share of the cap")
        is_short = share.min_free_bytes and shutil.disk_usage(draft.parent).free < share.min_free_bytes + size_bytes
        victims: list[tuple[str, int]] = []
        with self._lock:
            self.used_bytes += size_bytes
            while self._sizes and (self.used_bytes > share.cap_bytes or (is_short and not victims)):
                victims.append(self._take_oldest())
            self._leaving.update(name for name, _ in victims)
            fits = self.used_bytes <= share.cap_bytes and bool(victims or not is_short)
        try:
            # One of the draft's size becomes it, since freeing blocks is as slow as writing them.
            self._remove(victims, draft if victims and victims[-1][1] == size_bytes else None)
            if not fits:
                raise NoRoom(_NOTHING_TO_FREE)
        except OSError:
            self.abort(draft, size_bytes)
            raise
        finally:
            with self._lock:
                self._leaving.difference_update(name for name, _ in victims)
                self._have_left.notify_all()
        return draft

    def commit(self, draft: Path, name: str, size_bytes: int) -> None:
        os.replace(draft, self._folder.path / name)
        with self._lock:
            self.used_bytes -= self._sizes.pop(name, 0)
            self._sizes[name] = size_bytes

    def abort(self, draft: Path, size_bytes: int) -> None:
        """A draft that cannot be removed stays on the count, as the first to go."""
        with self._lock:
            self.used_bytes -= size_bytes
        try:
            self._remove([(draft.name, size_bytes)])
        except OSError:
            with self._lock:
                if draft.name in self._sizes:
                    self._sizes.move_to_end(draft.name, last=False)

    def evict(self) -> int:
        """Returns the file's size."""
        with self._lock:
            if not self._sizes:
                raise NoRoom(_NOTHING_TO_FREE)
            victim = self._take_oldest()
        self._remove([victim])
        return victim[1]

    def touch(self, name: str) -> bool:
        """Make it the last to go, after a restart too. Returns whether it is there."""
        with self._lock:
            # A write would take a file that is about to go for its page, and skip it.
            while name in self._leaving:
                self._have_left.wait()
            if name in self._sizes:
                self._sizes.move_to_end(name)
        try:
            os.utime(self._folder.path / name)
        except FileNotFoundError:
            return False
        except OSError:
            # A file system that has turned read-only still serves.
            return os.path.isfile(self._folder.path / name)
        return True

    def retire(self, name: str) -> None:
        """Erase it. A store that is nearly full keeps the file as a draft, for a write that would have to evict."""
        if name not in self._sizes or self.used_bytes < _FULL_SHARE * self._share.cap_bytes:
            self.erase(name)
            return
        draft = self._folder.new_draft()
        with contextlib.suppress(FileNotFoundError):
            os.replace(self._folder.path / name, draft)
        with self._lock:
            # A write may have taken it as a victim meanwhile, and found it gone.
            size_bytes = self._sizes.pop(name, 0)
            self._sizes[draft.name] = size_bytes
            self._sizes.move_to_end(draft.name, last=False)
        if not size_bytes:
            self.erase(draft.name)

    def erase(self, name: str) -> None:
        (self._folder.path / name).unlink(missing_ok=True)
        with self._lock:
            self.used_bytes -= self._sizes.pop(name, 0)

    def clear(self) -> None:
        with self._lock:
            victims = [self._take_oldest() for _ in range(len(self._sizes))]
        self._remove(victims)

    def _take_oldest(self) -> tuple[str, int]:
        """With the lock held. It is off the count from now on, and `_remove` must follow."""
        name, size_bytes = self._sizes.popitem(last=False)
        self.used_bytes -= size_bytes
        return name, size_bytes

    def _remove(self, victims: list[tuple[str, int]], draft: Path | None = None) -> None:
        """The last becomes the draft, if there is one. A file that turns out to be somebody else's is left alone."""
        for at, (name, _) in enumerate(victims):
            owner, path = owner_of(name), self._folder.path / name
            is_own = owner == self._folder.owner
            try:
                # An engine that was dead when its files were counted may have come back.
                if is_own or not self._folder.is_alive(owner):
                    with contextlib.suppress(FileNotFoundError, *(() if is_own else (PermissionError,))):
                        if draft and at == len(victims) - 1:
                            os.replace(path, draft)
                        else:
                            path.unlink()
            except OSError:
                # As the newest, so that a file that cannot be removed does not stand in the way of every later write.
                with self._lock:
                    for left, size_bytes in victims[at:]:
                        self.used_bytes += size_bytes - self._sizes.pop(left, 0)
                        self._sizes[left] = size_bytes
                raise
