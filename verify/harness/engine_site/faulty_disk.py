"""An engine's disk goes wrong while the tier's folder has a file that names the fault."""

import errno
import os
import time

from aginfer_sglang.store.io_pool import IoPool
from aginfer_sglang.store.store import _PATIENCE_S


def _is_asked(fault):
    return os.path.exists(os.path.join(os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"], fault))


def _faulty(transfer, fault, code):
    def call(*args):
        while _is_asked("stalled") or _is_asked("slow"):
            time.sleep(0.01)
        if _is_asked(fault):
            raise OSError(code, os.strerror(code))
        return transfer(*args)

    return call


def _run(pool, jobs, run=IoPool.run):
    """A slow disk is as a stalled one, but the store does not give up on it."""
    pool._patience_s = 600 if _is_asked("slow") else _PATIENCE_S
    return run(pool, jobs)


IoPool.run = _run
os.readv, os.writev = _faulty(os.readv, "unreadable", errno.EIO), _faulty(os.writev, "full", errno.ENOSPC)
