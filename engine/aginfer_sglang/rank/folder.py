"""Keeps the disk tier from other users, since a prompt can be recovered from its KV."""

import logging
import os
import re
import stat
from pathlib import Path

_PAGE_OR_DRAFT = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}_.*\.bin|\.[0-9a-f]{32}\.tmp")
_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO

_log = logging.getLogger(__name__)


def make_private(folder: Path) -> None:
    """A folder that has other uses, such as /tmp, keeps its mode. The pages in it are closed all the same."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = set(os.listdir(folder)) - {"lost+found"}
    pages = set(filter(_PAGE_OR_DRAFT.fullmatch, names))
    left_open = sum(not _close(folder / name) for name in pages)
    if left_open:
        _log.warning("aginfer: %d pages in %s are another user's, and others can read them", left_open, folder)
    if names == pages and not folder.stat().st_mode & stat.S_ISVTX:
        _close(folder.resolve())
    if folder.stat().st_mode & _FOR_OTHERS:
        _log.warning("aginfer: other users can list %s. Give the disk tier a folder of its own.", folder)


def _close(path: Path) -> bool:
    try:
        mode = path.lstat().st_mode
        if mode & _FOR_OTHERS and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(mode) & ~_FOR_OTHERS)
    except OSError as error:
        # Another rank may have evicted it.
        return isinstance(error, FileNotFoundError)
    return True
