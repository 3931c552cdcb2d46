"""The command line and environment that start patched SGLang."""

import json
import math
import os
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from aginfer import levels
from aginfer.cli.launch import gpu as gpus
from aginfer.cli.launch import host
from aginfer.errors import DeploymentError
from aginfer.protocol import FURTHER_DISKS_VARIABLE, WEAR_VARIABLE, Support, SupportLevel
from aginfer.rules import UNLIMITED

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class EngineOptions:
    model: str
    host: str
    port: int
    notify_url: str
    device: str
    disk_gb: float
    disk_dir: tuple[Path, ...]
    disk_write_gb_per_day: float | None
    kv_codec: str
    require_level: SupportLevel | None
    sglang_flags: tuple[str, ...]
    one_copy: bool = True


def known_support() -> Support:
    """The most that an engine can have here, whatever its model and flags."""
    return levels.lowest([levels.of_version(metadata.version("sglang")), levels.of_variables()])


def engine_command(options: EngineOptions) -> tuple[list[str], dict[str, str]]:
    why_cpu = gpus.why_none_is_listed() if options.device == "auto" else None
    gpu = options.device != "cpu" and not why_cpu
    if not host.has_sglang():
        raise DeploymentError(f"SGLang is not installed. Install it with:\n\n    {host.install_command(gpu=gpu)}\n")
    if options.device == "gpu" and (fault := gpus.fault()):
        raise DeploymentError(f"the engine needs a GPU, and {fault}\nFix: {gpus.FIX}")
    if why_cpu:
        print(f"aginfer: serving on the CPU, since {why_cpu}", file=sys.stderr, flush=True)
    env = os.environ | {"AGINFER_NOTIFY_URL": options.notify_url, "PATH": host.search_path()}
    # How often SGLang looks whether the client of an unstreamed request has left. Its own default is 4 s.
    env.setdefault("SGLANG_REQUEST_STATE_WAIT_TIMEOUT", "1")
    if not gpu:
        env["SGLANG_PLATFORM"] = "aginfer_cpu"
        # The engine shares its cores with the daemon and the clients, and a spinning thread starves its own peer.
        env.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    flags = ["--host", options.host, "--port", str(options.port), "--enable-cache-report"]

    demands = levels.Demands(options.require_level, options.kv_codec, bool(options.disk_gb), options.one_copy)
    env |= demands.variables()
    if cause := demands.unmet(known_support()):
        raise DeploymentError(cause)
    if options.disk_gb:
        if missing := host.missing_for_disk_tier():
            raise DeploymentError(f"--disk-gb needs {' and '.join(missing)}.\nFix: {host.DISK_FIX}")
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        first, *further = map(str, options.disk_dir or [cache_home / "aginfer" / "kv"])
        env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"], env[FURTHER_DISKS_VARIABLE] = first, json.dumps(further)
        env["SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE"] = str(math.ceil(options.disk_gb * 1e9))
        if (gb_per_day := options.disk_write_gb_per_day) is not None:
            env[WEAR_VARIABLE] = str(gb_per_day) if math.isfinite(gb_per_day) else UNLIMITED
    return [sys.executable, "-m", "aginfer_sglang", options.model, *flags, *options.sglang_flags], env
