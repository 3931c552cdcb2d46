"""What this machine has, found out without importing torch or SGLang."""

import importlib.metadata
import importlib.util
import os
import resource
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig

from aginfer.cli.launch.gpu import why_none_is_listed
from aginfer.errors import DeploymentError
from aginfer.protocol import SGLANG_VERSION

DISK_FIX = "apt-get install g++ ninja-build libssl-dev, or leave out --disk-gb"
_TORCH_INDEX = "https://download.pytorch.org/whl/cu134"
"""It has the build of torch that SGLang is tested with. PyPI's is for another version of CUDA."""
_CPU_WITHOUT_DEPS = [f"sglang=={SGLANG_VERSION}", "compressed-tensors==0.18.0", "xgrammar==0.2.9"]


def search_path() -> str:
    """PATH, led by this environment's own tools, such as ninja."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def has_gpu() -> bool:
    return why_none_is_listed() is None


def has_sglang() -> bool:
    return importlib.util.find_spec("sglang") is not None


def install_command(*, gpu: bool) -> str:
    """The shell command that installs SGLang into this environment."""
    pip = [sys.executable, "-m", "pip", "install"]
    if gpu:
        return shlex.join([*pip, f"sglang=={SGLANG_VERSION}", "--extra-index-url", _TORCH_INDEX])
    requirements = (line.partition(";") for line in importlib.metadata.requires("aginfer") or ())
    needs = [name.strip() for name, _, marker in requirements if "cpu" in marker]
    return f"{shlex.join([*pip, *needs])} && {shlex.join([*pip, '--no-deps', *_CPU_WITHOUT_DEPS])}"


def missing_for_disk_tier() -> list[str]:
    """SGLang compiles its page hasher when the disk tier starts."""
    missing = [tool for tool in ("g++", "ninja") if not shutil.which(tool, path=search_path())]
    if "g++" not in missing:
        probe = ["g++", "-E", "-x", "c++", "-"]
        if subprocess.run(probe, input=b"#include <openssl/sha.h>", capture_output=True, check=False).returncode:
            missing.append("libssl-dev")
    return missing


def listen(host: str, port: int) -> socket.socket:
    """On `::` it takes IPv4 as well."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise DeploymentError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def raise_file_limit() -> None:
    """A relayed request takes two sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
