"""Whether torch, triton, transformers and SGLang fit together, by what their own metadata requires."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from aginfer import levels
from aginfer.cli.doctor.finding import Finding
from aginfer.cli.launch import host
from aginfer.protocol import SGLANG_VERSION

_PACKAGES = ("sglang", "torch", "torchvision", "triton", "transformers")


def check_versions(*, gpu: bool) -> list[Finding]:
    installed = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    if "sglang" not in installed:
        return [Finding("FAIL", "versions", "SGLang is not installed", host.install_command(gpu=gpu))]
    summary = Finding("ok", "versions", ", ".join(f"{name} {version}" for name, version in installed.items()))
    return list(_misfits(installed, gpu)) or [summary]


def _misfits(installed: dict[str, str], gpu: bool) -> Iterator[Finding]:
    if installed["sglang"] != SGLANG_VERSION:
        cause = f"SGLang {installed['sglang']} is installed, and the plugin is tested with {SGLANG_VERSION} only"
        fix = f"for more than the level `gated`, {host.install_command(gpu=gpu)}"
        yield Finding("warn", "versions", cause, fix if levels.of_version(installed["sglang"]).reason else "")
    # SGLang's own pins are for CUDA hosts. On a CPU, ours replace them, and nothing runs Triton.
    for owner in ("sglang" if gpu else "aginfer", *(name for name in ("torch", "torchvision") if name in installed)):
        for need in map(Requirement, metadata.requires(owner) or ()):
            if need.name not in _PACKAGES or (need.name == "triton" and not gpu):
                continue
            if need.marker and not need.marker.evaluate({"extra": "cpu" if owner == "aginfer" else ""}):
                continue
            found = installed.get(need.name)
            if found is None or not need.specifier.contains(found, prereleases=True):
                wanted = f"{need.name}{need.specifier}"
                cause = f"{owner} {metadata.version(owner)} needs {wanted}, and {found or 'none'} is installed"
                fix = shlex.join([sys.executable, "-m", "pip", "install", wanted])
                yield Finding("FAIL", "versions", cause, fix, is_certain=False)
