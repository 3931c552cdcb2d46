"""What SGLang's builds need of the host. These checks need no SGLang, so they can be run before it is installed."""

import os
import platform
import re
import shutil
from collections.abc import Iterator

from packaging.version import Version

from aginfer.cli.doctor.finding import Finding
from aginfer.cli.launch import gpu as gpus

_GLIBC = Version("2.34")
_CUDA = Version("13.0")
_SHARED_MEMORY_BYTES = 1 << 30


def check_system(*, gpu: bool) -> Iterator[Finding]:
    yield check_glibc(*platform.libc_ver())
    if gpu:
        yield check_driver()
        yield check_shared_memory(shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0)


def check_glibc(library: str, version: str) -> Finding:
    if library == "glibc" and Version(version) >= _GLIBC:
        return Finding("ok", "system", f"glibc {version}")
    found = f"glibc {version}" if library == "glibc" else "another C library"
    cause = f"SGLang's wheels need glibc {_GLIBC} or later, and this system has {found}"
    fix = "use Ubuntu 22.04, Debian 12, RHEL 9 or later, or the image of deploy/Dockerfile"
    return Finding("FAIL", "system", cause, fix, is_certain=False)


def check_driver() -> Finding:
    if fault := gpus.fault():
        return Finding("FAIL", "driver", fault, gpus.FIX)
    try:
        found = re.search(r"CUDA (?:UMD )?Version\s*: (\d+\.\d+)", gpus.nvidia_smi())
    except gpus.NoAnswer:
        found = None
    if not found:
        return Finding("warn", "driver", f"nvidia-smi does not say whether the driver runs CUDA {_CUDA}")
    if Version(found[1]) < _CUDA:
        cause = f"the driver runs CUDA {found[1]} at most, and SGLang's wheels need CUDA {_CUDA}"
        return Finding("FAIL", "driver", cause, "install NVIDIA's driver 580 or later", is_certain=False)
    return Finding("ok", "driver", f"it runs CUDA {found[1]}")


def check_shared_memory(free_bytes: int) -> Finding:
    room = f"/dev/shm has {free_bytes >> 20} MiB free"
    if free_bytes >= _SHARED_MEMORY_BYTES:
        return Finding("ok", "system", room)
    cause = f"{room}, and the engine's processes need {_SHARED_MEMORY_BYTES >> 20} MiB to talk through"
    fix = "give Docker --shm-size 8g, or in Kubernetes mount an emptyDir with `medium: Memory` there"
    return Finding("FAIL", "system", cause, fix, is_certain=False)
