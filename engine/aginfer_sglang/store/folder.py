"""The tier's folder: whose each file is, and whether that owner is alive.

An owner is a rank of an engine. It holds a lock file for as long as it runs, and its id starts the name of all that it
writes. Ranks that make the same KV, such as replicas, have ids that differ only in a replica number. A newcomer adds
its id to the others' lock files, so that they learn of it without listing a million pages.
"""

import contextlib
import fcntl
import logging
import os
import re
import secrets
import stat
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

_OURS = re.compile(r"[0-9a-f]{16}-([0-9a-f]{32}|[0-9a-f]{64}_.*)\.bin|\.([0-9a-f]{16}-)?[0-9a-f]{32}\.tmp")
"""Pages and drafts, also as releases that had no owners named them."""
_LOCK = re.compile(r"\.([0-9a-f]{16})\.lock")
_MARK = re.compile(r"\.[0-9a-f]{16}\.(lock|retired)")
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
_GREETINGS_BYTES = 16 * 1024
_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO

_log = logging.getLogger(__name__)


class File(NamedTuple):
    used_at: float
    name: str
    size_bytes: int


def owner_id(kind: str, replica: int) -> str:
    return f"{kind[:12]}{replica:04x}"


def owner_of(name: str) -> str:
    return name.removeprefix(".")[:16]


def replica_of(owner: str) -> int:
    return int(owner[12:], 16)


def retirement_mark(folder: Path, engine_name: str) -> Path:
    """An empty file, which says that no engine is to take this name again."""
    return folder / f".{engine_name}.retired"


class Folder:
    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self.owner = owner_id(kind, 0)
        self._kind = kind
        self._drafts = count(secrets.randbits(127))
        self._lock: int | None = None
        self._lock_status: os.stat_result | None = None

    @property
    def is_claimed(self) -> bool:
        """False at first, and once somebody has removed or replaced the folder."""
        held = self._lock_status
        try:
            return held is not None and os.path.samestat(held, self._lock_path(self.owner).stat())
        except FileNotFoundError:
            return False

    def claim(self) -> None:
        """Take the first free replica number, which after a restart is the one that has our pages."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.release()
        replica = 0
        while (lock := _try_lock(self._lock_path(owner_id(self._kind, replica)), os.O_CREAT, fcntl.LOCK_EX)) is None:
            # A rank that asks whether the number is taken holds its lock for a moment too.
            replica += self.is_alive(owner_id(self._kind, replica))
        self.owner, self._lock, self._lock_status = owner_id(self._kind, replica), lock, os.fstat(lock)
        os.lseek(lock, 0, os.SEEK_END)

    def release(self) -> None:
        lock, self._lock, self._lock_status = self._lock, None, None
        if lock is not None:
            os.close(lock)

    def is_alive(self, owner: str) -> bool:
        try:
            lock = _try_lock(self._lock_path(owner), 0, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False
        except PermissionError:
            return True
        if lock is not None:
            os.close(lock)
        return lock is None

    def greet_others(self) -> set[str]:
        """Tell the live owners of us, and return them."""
        with os.scandir(self.path) as entries:
            owners = {owner_of(entry.name) for entry in entries if _LOCK.fullmatch(entry.name) and entry.is_file()}
        living = set(filter(self.is_alive, owners - {self.owner}))
        for owner in living:
            # Another user's engine could not delete our pages anyway.
            with contextlib.suppress(OSError), open(os.open(self._lock_path(owner), _APPEND), "a") as lock:
                lock.write(self.owner)
        return living

    def take_greetings(self) -> set[str]:
        """The owners that have greeted us since the last call. They may have ended already."""
        unread = b"" if self._lock is None else os.read(self._lock, _GREETINGS_BYTES)
        return {owner.decode() for owner in re.findall(b"[0-9a-f]{16}", unread)}

    def new_draft(self) -> Path:
        return self.path / f".{self.owner}-{next(self._drafts):032x}.tmp"

    def files(self) -> Iterator[File]:
        """All that any owner wrote. On the way they are closed to other users, since KV gives away its prompt."""
        is_shared = bool(self.path.stat().st_mode & stat.S_ISVTX)
        with os.scandir(self.path) as entries:
            for entry in entries:
                if not _OURS.fullmatch(entry.name):
                    is_shared |= entry.name != "lost+found" and not _MARK.fullmatch(entry.name)
                    continue
                # Another rank may have evicted it, and another user's is not ours to touch.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if stat.S_ISREG((status := entry.stat(follow_symlinks=False)).st_mode):
                        _close(entry.path, status)
                        yield File(status.st_mtime, entry.name, status.st_size)
        # A folder that has other uses, such as /tmp, keeps its mode.
        with contextlib.suppress(PermissionError):
            if not is_shared:
                _close(self.path, self.path.stat())
        if self.path.stat().st_mode & _FOR_OTHERS:
            _log.warning("aginfer: other users can list %s. Give the disk tier a folder of its own.", self.path)

    def _lock_path(self, owner: str) -> Path:
        return self.path / f".{owner}.lock"


def _try_lock(path: Path, flags: int, how: int) -> int | None:
    lock = os.open(path, os.O_RDWR | flags, 0o600)
    try:
        fcntl.flock(lock, how | fcntl.LOCK_NB)
    except OSError as error:
        os.close(lock)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock


def _close(path: str | Path, status: os.stat_result) -> None:
    if status.st_mode & _FOR_OTHERS:
        os.chmod(path, stat.S_IMODE(status.st_mode) & ~_FOR_OTHERS)
