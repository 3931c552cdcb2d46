"""Child processes, each in its own group and with its own log."""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

AGINFER = [sys.executable, "-m", "aginfer"]
TOKEN = os.environ.get("AGINFER_TOKEN") or "the-token"
"""What every process is given, and every client sends, unless it is told otherwise."""
NO_TOKEN = {"AGINFER_TOKEN": ""}
_PASSED_ON = ("AGINFER_ALLOW_UNTESTED_SGLANG",)
_PORTS = range(10300, 22000)
_ports_given = set()


@functools.cache
def _scratch_root():
    root = tempfile.mkdtemp(prefix="aginfer-verify-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def scratch():
    return Path(tempfile.mkdtemp(dir=_scratch_root()))


def free_port(count=1):
    """The first of so many in a row, below the ranges that SGLang and outgoing connections draw from."""
    # Each of pytest-xdist's workers keeps to its own block, since a port that is given out may lie unbound for long.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    size = len(_PORTS) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    firsts = _PORTS[worker * size : (worker + 1) * size - count + 1]
    # Harnesses that are run side by side begin at different places.
    start = os.getpid() * 100 % len(firsts)
    for first in (*firsts[start:], *firsts[:start]):
        if _ports_given.isdisjoint(ports := range(first, first + count)):
            with contextlib.suppress(OSError):
                for port in ports:
                    with socket.socket() as probe:
                        probe.bind(("127.0.0.1", port))
                _ports_given.update(ports)
                return first
    raise RuntimeError("no free port")


class Process:
    def __init__(self, command, env=None, cwd=None):
        self._log = scratch() / "log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AGINFER_")}
        inherited |= {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        # A process that is given no token must not come upon the real user's.
        inherited |= {"AGINFER_TOKEN": TOKEN, "XDG_STATE_HOME": str(Path(_scratch_root(), "state"))}
        with self._log.open("wb") as log:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                env=inherited | {"PYTHONUNBUFFERED": "1"} | (env or {}),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        atexit.register(self.kill)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.kill()
        if error_type:
            print(f"--- {' '.join(self.popen.args[1:5])}\n{self.log[-4000:]}", file=sys.stderr)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        atexit.unregister(self.kill)
        self.signal_all(signal.SIGKILL)
        self.popen.wait()

    def wait_for_url(self, url, timeout_s=600):
        deadline = time.monotonic() + timeout_s
        with httpx.Client(trust_env=False) as client:
            while self.alive and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(url).status_code == 200:
                        return self
                time.sleep(0.05)
        raise AssertionError(f"{url} never answered 200:\n{self.log[-4000:]}")


def printed_token(env):
    """What an operator gets from `aginfer token`, with these variables."""
    with Process([*AGINFER, "token"], env) as process:
        assert process.popen.wait(60) == 0
        return process.log.strip()
