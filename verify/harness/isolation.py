"""Runs a stage in namespaces of its own, where loopback is the only network and no process outlives it."""

import functools
import inspect
import os
import subprocess
import sys
import unittest

from harness.processes import Process, scratch
from harness.stages import until

_INSIDE = "VERIFY_IS_ISOLATED"
_UNSHARE = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && "$@"', "sh"),
]


def isolated(check_needs, timeout_s=300):
    """`check_needs` may skip the stage."""

    def decorate(stage):
        @functools.wraps(stage)
        async def run():
            if os.environ.get(_INSIDE):
                return await stage()
            check_needs()
            if (trial := subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)).returncode:
                raise unittest.SkipTest(f"it needs a network namespace: {trial.stderr.strip()}")
            command = [*_UNSHARE, sys.executable, inspect.getfile(stage), stage.__name__.removeprefix("stage_")]
            with Process(command, {_INSIDE: "1", "TMPDIR": str(scratch())}) as process:
                await until(lambda: not process.alive, "the stage ends", timeout_s)
                assert process.popen.returncode == 0, process.log[-12000:]
                return process.log.splitlines()[-1].partition(": ")[2]

        return run

    return decorate
