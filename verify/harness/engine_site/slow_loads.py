"""Loads from DRAM land late, as on a GPU, while the disk tier's folder has a file `hold-loads-RANK`.

A load lands when that file goes or changes, and until then its pages in HBM hold nonsense. Each that is held adds a
line to `held-loads`. A batch waits for the loads that it queued, and `synchronize` for any, so both land them at once.
While the folder has a file `hold-writes`, a copy to DRAM does not say that it has ended.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import os
import sys
from pathlib import Path

_pending = []


def _folder():
    return Path(os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"])


def _hold():
    from sglang.srt.runtime_context import get_parallel

    with contextlib.suppress(FileNotFoundError):
        return (_folder() / f"hold-loads-{get_parallel().tp_rank}").read_text()
    return None


def _land():
    while _pending:
        _pending.pop(0)()


class _Landing:
    def __init__(self, copy):
        _pending.append(copy)
        self._copy, self._hold = copy, _hold()

    def query(self):
        if self._copy in _pending and _hold() != self._hold:
            _land()
        return self._copy not in _pending

    def synchronize(self):
        if self._copy in _pending:
            _land()

    def wait(self, *_):
        self.synchronize()


class _UnendedWrite:
    def query(self):
        return not (_folder() / "hold-writes").exists()

    def synchronize(self):
        pass

    def wait(self, *_):
        pass


def _spoil(transfer):
    for buffer in getattr(transfer.device_pool, "v_buffer", ()):
        buffer[transfer.device_indices] = 1000


def _attach(controller):
    from sglang.srt.mem_cache.l2_transfer import L2TransferEngine, TransferCompletion

    submit, wait_until = L2TransferEngine.submit_host_to_device, controller.LayerDoneCounter.wait_until
    write = L2TransferEngine.submit_device_to_host

    def submit_late(engine, transfers, **options):
        if _hold() is None:
            _land()
            return submit(engine, transfers, **options)
        _spoil(transfers[0])
        landing = _Landing(functools.partial(submit, engine, transfers, **options))
        with (_folder() / "held-loads").open("a") as file:
            print(len(transfers[0].device_indices), file=file)
        return TransferCompletion(landing, landing, False)

    def write_slowly(engine, *args, **options):
        completion = write(engine, *args, **options)
        return completion if (unended := _UnendedWrite()).query() else TransferCompletion(unended, unended, False)

    def wait_for_own(counter, layer):
        if counter.consumer_index >= 0:
            _land()
        wait_until(counter, layer)

    L2TransferEngine.submit_host_to_device, controller.LayerDoneCounter.wait_until = submit_late, wait_for_own
    L2TransferEngine.submit_device_to_host = write_slowly


class _AfterImport(importlib.abc.MetaPathFinder):
    """SGLang cannot be imported before the plugin has chosen its platform."""

    def find_spec(self, name, path, target=None):
        if name != "sglang.srt.managers.cache_controller":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), _attach(module))
        return spec


sys.meta_path.insert(0, _AfterImport())
