"""Which checks run, and when."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from aginfer.cli.doctor.caches import check_caches
from aginfer.cli.doctor.finding import Finding
from aginfer.cli.doctor.folders import check_folders
from aginfer.cli.doctor.level import check_level
from aginfer.cli.doctor.memory import available_bytes, check_memory
from aginfer.cli.doctor.network import check_port
from aginfer.cli.doctor.runtime import check_gpus, check_imports, check_kernel
from aginfer.cli.doctor.system import check_system
from aginfer.cli.doctor.versions import check_versions
from aginfer.cli.launch import host
from aginfer.cli.launch.gpu import why_none_is_listed
from aginfer.errors import DeploymentError
from aginfer.levels import Demands
from aginfer.protocol import SupportLevel

_QUICK_CACHE_PATHS = 5000


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `aginfer serve` is about to start."""

    host: str
    port: int
    engine_port: int
    model: str
    require_level: SupportLevel | None
    device: str
    kv_codec: str
    disk_gb: float
    disk_dir: tuple[Path, ...]
    sglang_flags: tuple[str, ...]

    def uses_gpu(self) -> bool:
        return self.device == "gpu" or (self.device == "auto" and host.has_gpu())


def preflight(plan: Plan) -> None:
    """The checks that take a moment. Only a failure that is certain stops the start."""
    gpu = plan.uses_gpu()
    findings = [*_basics(plan, gpu), *check_caches(_QUICK_CACHE_PATHS)]
    findings.append(check_memory(plan.sglang_flags, available_bytes(), gpu=gpu))
    for finding in findings:
        if finding.level != "ok":
            click.echo(finding, err=True)
    if any(finding.level == "FAIL" and finding.is_certain for finding in findings):
        raise DeploymentError("nothing was started. `aginfer doctor` runs these checks and more.")


def all_checks(plan: Plan) -> Iterator[Finding]:
    gpu = plan.uses_gpu()
    yield from _basics(plan, gpu)
    yield from check_caches()
    torch = None
    if host.has_sglang():
        finding, torch = check_imports(gpu=gpu)
        yield finding
        if torch:
            demands = Demands(plan.require_level, plan.kv_codec, bool(plan.disk_gb))
            yield from check_level(plan.model, plan.sglang_flags, demands, gpu=gpu and bool(torch.gpus))
    gpu_bytes = torch.gpus[0].memory_bytes if torch and torch.gpus else 0
    yield check_memory(plan.sglang_flags, available_bytes(), gpu_bytes, gpu=gpu)
    if not gpu and plan.device == "auto" and shutil.which("nvidia-smi"):
        cause = f"the engine will run on the CPU, since {why_none_is_listed()}"
        yield Finding("warn", "gpu", cause, "mend that, or pass --device cpu")
    elif not gpu:
        yield Finding("ok", "gpu", "none is used: the engine will run on the CPU")
    elif torch:
        yield (finding := check_gpus(torch))
        if finding.level == "ok":
            yield check_kernel()


def _basics(plan: Plan, gpu: bool) -> Iterator[Finding]:
    yield from check_system(gpu=gpu)
    yield from check_versions(gpu=gpu)
    if plan.port == plan.engine_port:
        yield Finding("FAIL", "ports", f"the daemon and the engine both want port {plan.port}", "change --engine-port")
    else:
        yield check_port(plan.host, plan.port, "--port")
        yield check_port("127.0.0.1", plan.engine_port, "--engine-port")
    yield from check_folders(plan.disk_dir if plan.disk_gb else (), gpu=gpu)
    if plan.disk_gb:
        yield _check_disk_tier()


def _check_disk_tier() -> Finding:
    if not (missing := host.missing_for_disk_tier()):
        return Finding("ok", "disk", "the disk tier's compiler and headers are here")
    return Finding("FAIL", "disk", f"the disk tier needs {' and '.join(missing)}", host.DISK_FIX)
