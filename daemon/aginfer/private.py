"""Files that tell of users' traffic are for their owner alone, whatever the umask."""

import os
import stat
from pathlib import Path

import structlog

log = structlog.get_logger()

_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def make_private(path: Path) -> None:
    """For a file that was there already."""
    try:
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _FOR_OTHERS:
            path.chmod(mode & ~_FOR_OTHERS)
    except OSError as error:
        log.warning("file_left_readable", path=str(path), error=error.strerror)
