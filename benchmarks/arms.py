"""The arms of the standard benchmark: which engine each runs, and whether a daemon stands in front of it."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aginfer.protocol import CODEC_BITS, CODEC_VARIABLE, WEAR_VARIABLE
from aginfer.rules import UNLIMITED

STANDARD_ENGINE = (
    "--max-total-tokens 250000 --enable-hierarchical-cache --hicache-ratio 2 --hicache-write-policy write_back"
    " --enable-cache-report"
)
PEERS = {"write-back": "fcfs", "hrrn": "hrrn", "tuned-stock": "shortest-prefill-first"}
"""Unpatched SGLang, with its queue orders."""
BACKENDS = "file", "fast_file", "nixl"
"""SGLang's ways to use a local disk. The plugin's store takes the place of the first."""
READ_WORKERS = 12
"""For `fast_file`, as many as the plugin has. Its default is one."""


@dataclass(frozen=True)
class EngineKind:
    queue_order: str = "fcfs"
    is_patched: bool = False
    codec: str | None = None
    """With none named, the plugin has its default."""
    disk: str | None = None
    """Its backend."""


@dataclass(frozen=True)
class Arm:
    engine: str
    level: str | None = None
    """What its daemon must report. A peer has no daemon."""
    daemon_flags: str = ""


ENGINES = {
    "aginfer": EngineKind(is_patched=True),
    **{peer: EngineKind(order) for peer, order in PEERS.items()},
    **{codec: EngineKind(is_patched=True, codec=codec) for codec in CODEC_BITS},
    "no-codec": EngineKind(is_patched=True, codec="none"),
    "aginfer-disk": EngineKind(is_patched=True, disk="file"),
    "q6-disk": EngineKind(is_patched=True, codec="q6", disk="file"),
    **{f"{peer}-{disk}": EngineKind(order, disk=disk) for peer, order in PEERS.items() for disk in BACKENDS},
}
ARMS = {
    **{name: Arm(name, "managed" if kind.is_patched else None) for name, kind in ENGINES.items()},
    "observe": Arm("aginfer", "managed", "--mode observe"),
    "gated": Arm("write-back", "gated", "--engine-kind stock"),
}


def engine_command(
    kind: EngineKind, *, port: int, daemon_url: str, disk_dir: Path | None, disk_gb: float, flags: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """`flags` come last, and so override the standard ones."""
    ours = f"--port {port} --schedule-policy {kind.queue_order} {STANDARD_ENGINE}".split()
    # An arm is what its name says, whatever the shell has exported.
    env = {name: value for name, value in os.environ.items() if name not in ("AGINFER_NOTIFY_URL", CODEC_VARIABLE)}
    # The plugin needs this tree core, and a peer must differ by the plugin alone.
    env["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
    if kind.is_patched:
        env["AGINFER_NOTIFY_URL"] = daemon_url
    if kind.codec:
        env[CODEC_VARIABLE] = kind.codec
    if kind.disk:
        ours += ["--hicache-storage-backend", kind.disk, "--hicache-storage-prefetch-policy", "wait_complete"]
        ours += ["--hicache-storage-backend-extra-config", json.dumps(_disk_settings(kind.disk, round(disk_gb * 1e9)))]
        env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = env["SGLANG_HICACHE_NIXL_BACKEND_STORAGE_DIR"] = str(disk_dir)
        env[WEAR_VARIABLE] = UNLIMITED
    return [sys.executable, "-m", "sglang.launch_server", *ours, *flags], env


def _disk_settings(backend: str, cap_bytes: int) -> dict[str, object]:
    """Each is told to use all of its cap. `nixl` takes none, and fills the file system to 80%."""
    match backend:
        case "file":
            return {"max_size": cap_bytes, "eviction_ratio": 0.99}
        case "fast_file":
            watermarks = {"evict_high_watermark": 0.99, "evict_low_watermark": 0.97}
            return {"max_size": cap_bytes, "read_workers": READ_WORKERS, **watermarks}
        case _:
            return {}
