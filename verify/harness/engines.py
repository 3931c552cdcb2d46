"""Real, patched SGLang for the stages. One engine is shared, since each takes long to start.

To run stages against an engine of your own, as on a GPU, set VERIFY_ENGINE_URL, and set VERIFY_DAEMON_PORT to the
port in its AGINFER_NOTIFY_URL.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from harness.clients import EngineClient
from harness.models import random_model
from harness.processes import AGINFER, Process, free_port, scratch

HBM_TOKENS = 4096
A_CORE_A_RANK = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
A_DISK = {"AGINFER_DISK_GB": "2", "AGINFER_DISK_WRITE_GB_PER_DAY": "unlimited"}
NO_DISK = {"AGINFER_DISK_GB": "0"}
SMALL_WINDOW_POOL = "--max-total-tokens", 8192, "--swa-full-tokens-ratio", 0.1875, "--chunked-prefill-size", 512
STATE_SLOTS = 12
SMALL_STATE_POOL = "--max-mamba-cache-size", STATE_SLOTS
AUDITS = {"SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "1"}
"""With this an engine checks its tree, both pools and the ledger whenever it idles, and dies of any fault."""
_PATHS = str(Path(__file__).with_name("engine_site")), os.environ.get("PYTHONPATH")
SITE = {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS)), "VERIFY_FORK": os.environ.get("VERIFY_FORK", "1")}
"""Gives an engine a disk that can go wrong, and a start in a third of the time."""
SPAWNING = {"VERIFY_FORK": ""}
"""With this an engine starts its workers as a user's does, so that they inherit no state."""


@dataclass
class Engine:
    url: str
    daemon_port: int
    process: Process | None = None
    disk_dir: os.PathLike | None = None

    @contextlib.asynccontextmanager
    async def client(self):
        """Starts from an empty cache, and ends by checking that nothing is left running or locked."""
        async with EngineClient(self.url) as client:
            try:
                await client.reset()
                yield client
                await client.settled()
            except BaseException:
                if self.process:
                    print(f"--- engine\n{self.process.log[-4000:]}")
                raise


def start_engine(
    *flags, model=None, env=None, disk_dir=None, further_dirs=(), codec="none", response_store=True, device="cpu"
):
    """With another `device`, it starts as a user's does: with no audits, and no stand-ins made for a CPU."""
    port, daemon_port, disk_dir = free_port(), free_port(), disk_dir or scratch()
    options = ["--device", device, "--model", model or random_model(), "--port", port, "--disk-dir", disk_dir]
    options += ["--aginfer-notify-url", f"http://127.0.0.1:{daemon_port}", "--kv-codec", codec]
    options += [word for folder in further_dirs for word in ("--disk-dir", folder)]
    flags = "--served-model-name", "default", *["--enable-response-store"] * response_store, *flags
    command = [*AGINFER, "engine", *options, "--", "--max-total-tokens", HBM_TOKENS, *flags]
    process = Process(command, (AUDITS | SITE if device == "cpu" else {}) | A_DISK | (env or {}))
    process.wait_for_url(f"http://127.0.0.1:{port}/ready")
    return Engine(f"http://127.0.0.1:{port}", daemon_port, process, disk_dir)


@contextlib.contextmanager
def own_engine(*flags, **options):
    engine = start_engine(*flags, **options)
    with engine.process:
        yield engine


_shared = {}
_stand_ins = []


@contextlib.contextmanager
def in_place_of_shared(*flags, **options):
    """Run other harnesses' stages on another shape of engine."""
    with own_engine(*flags, **options) as engine:
        _stand_ins.append(engine)
        try:
            yield engine
        finally:
            _stand_ins.pop()


def shared_engine(*, disk=True):
    if _stand_ins:
        return _stand_ins[-1]
    if url := os.environ.get("VERIFY_ENGINE_URL"):
        return Engine(url, int(os.environ["VERIFY_DAEMON_PORT"]))
    if disk not in _shared or not _shared[disk].process.alive:
        _shared[disk] = start_engine(env=(SPAWNING if os.environ.get("CI") else {}) if disk else NO_DISK)
    return _shared[disk]
