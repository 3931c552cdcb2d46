"""The slow checks: real imports, the GPU, and a real compilation. Each runs in a subprocess, since it may crash."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import msgspec

from aginfer.cli.doctor.finding import Finding
from aginfer.cli.doctor.folders import sglang_cache
from aginfer.cli.launch import host

_TIME_LIMIT_S = 300
_ERROR_LINE = re.compile(r"^[\w.]+(?:Error|Exception)\b.*", re.MULTILINE)


class Gpu(msgspec.Struct):
    name: str
    sm: int
    memory_bytes: int


class Torch(msgspec.Struct):
    version: str
    cuda: str | None
    architectures: list[str] = []
    gpus: list[Gpu] = []


class Failed(Exception):
    pass


def check_imports(*, gpu: bool) -> tuple[Finding, Torch | None]:
    try:
        output = _run("probe", "gpu" if gpu else "cpu", {} if gpu else {"SGLANG_PLATFORM": "aginfer_cpu"})
    except Failed as error:
        fix = f"mend any failure above, or else reinstall: {host.install_command(gpu=gpu)}"
        return Finding("FAIL", "imports", f"the engine's libraries do not load: {error}", fix), None
    torch = msgspec.json.decode(output.splitlines()[-1], type=Torch)
    return Finding("ok", "imports", "torch, transformers and SGLang load together"), torch


def check_gpus(torch: Torch) -> Finding:
    if not torch.gpus and torch.cuda is None:
        cause = f"torch {torch.version} is built without CUDA"
        return Finding("FAIL", "gpu", cause, "install a CUDA build of torch, or pass --device cpu")
    if not torch.gpus:
        fix = f"check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.cuda} or later; or pass --device cpu"
        return Finding("FAIL", "gpu", f"torch {torch.version} sees no GPU that it can use", fix)
    for gpu in torch.gpus:
        if torch.cuda and not any(_runs_on(architecture, gpu.sm) for architecture in torch.architectures):
            cause = f"{gpu.name} is sm_{gpu.sm}, and torch {torch.version} has code for {' '.join(torch.architectures)}"
            fix = f"install a build of torch that lists sm_{gpu.sm}, or hide this GPU with CUDA_VISIBLE_DEVICES"
            return Finding("FAIL", "gpu", cause, fix)
    return Finding("ok", "gpu", ", ".join(f"{gpu.name} (sm_{gpu.sm})" for gpu in torch.gpus))


def check_kernel(device: str = "cuda") -> Finding:
    """A new cache forces a compilation. The engine's own cache then shows whether that is what is at fault."""
    cache = os.environ.get("TRITON_CACHE_DIR", str(sglang_cache() / "triton"))
    try:
        with tempfile.TemporaryDirectory() as new_cache:
            _run("kernel", device, {"TRITON_CACHE_DIR": new_cache})
    except Failed as error:
        fix = "Triton needs gcc, Python's headers (python3-dev), the driver's libcuda.so.1 and some free GPU memory"
        return Finding("FAIL", "kernel", f"a small Triton kernel fails: {error}", fix)
    try:
        _run("kernel", device, {"TRITON_CACHE_DIR": cache})
    except Failed as error:
        cause = f"a Triton kernel runs with a new cache, and fails with {cache!r}: {error}"
        return Finding("FAIL", "kernel", cause, "set TRITON_CACHE_DIR to a new folder, or clear this one")
    return Finding("ok", "kernel", "a small Triton kernel compiles and runs")


def _runs_on(architecture: str, sm: int) -> bool:
    """PTX runs on any later GPU, a binary on later ones of its own major version, and an `a` build on one alone."""
    kind, _, number = architecture.partition("_")
    built_for = int(number.rstrip("af"))
    if number.endswith("a"):
        return built_for == sm
    return built_for <= sm and (kind == "compute" or built_for // 10 == sm // 10)


def _run(module: str, argument: str, variables: Mapping[str, str]) -> str:
    return run_module(f"aginfer.cli.doctor.{module}", [argument], variables)


def run_module(module: str, arguments: list[str], variables: Mapping[str, str]) -> str:
    command = [sys.executable, "-m", module, *arguments]
    env = {**os.environ, "PATH": host.search_path(), **variables}
    try:
        done = subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=_TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise Failed(f"no result in {_TIME_LIMIT_S} s") from None
    if done.returncode < 0:
        raise Failed(f"killed by signal {-done.returncode}")
    if done.returncode:
        lines = _ERROR_LINE.findall(done.stderr) or done.stderr.strip().splitlines()
        raise Failed(lines[-1] if lines else f"exit status {done.returncode}")
    return done.stdout
