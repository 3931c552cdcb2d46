"""Installed outside the checkout, from a git URL and from a wheel, `aginfer serve` works."""

import functools
import os
import re
import signal
import subprocess
import sys
import sysconfig
import unittest
from pathlib import Path

import psutil

from harness.daemons import DaemonClient
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, until

ROOT = Path(__file__).resolve().parents[2]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@functools.cache
def environment():
    folder = scratch()
    run(sys.executable, "-m", "venv", folder)
    return folder


def check_files_match_the_checkout():
    written = [scratch(), scratch()]
    run("env", "--unset=PYTHONPATH", environment() / "bin/aginfer", "files", written[0])
    run(*AGINFER, "files", written[1])
    run("diff", "--recursive", *written)
    assert os.access(written[0] / "deploy/gateway/launch", os.X_OK)


async def stage_git_url_without_sglang():
    if not (ROOT / ".git").exists():
        raise unittest.SkipTest("this is not a git checkout")
    run(environment() / "bin/pip", "install", "--no-compile", f"git+file://{ROOT}")
    with Process([environment() / "bin/aginfer", "serve", "--device", "cpu"], cwd=scratch()) as serve:
        assert serve.popen.wait() == 78
        assert f"{environment()}/bin/python" in serve.log and "torch==" in serve.log
        assert "-m pip install --no-deps sglang==1.0.1" in serve.log


async def stage_wheel_serves_the_default_model():
    pip, wheels = environment() / "bin/pip", scratch()
    run(pip, "wheel", "--no-deps", "--wheel-dir", wheels, ROOT)
    run(pip, "uninstall", "--yes", "aginfer")
    run(pip, "install", "--no-compile", *wheels.iterdir())
    check_files_match_the_checkout()
    # SGLang and torch are lent by this environment, behind the new one's own packages.
    (next(environment().glob("lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))

    port = free_port()
    command = [environment() / "bin/aginfer", "serve", "--device", "cpu", "--port", port, "--engine-port", free_port()]
    with Process([*command, "--disk-gb", 1, "--disk-dir", scratch()], cwd=scratch()) as serve:
        serve.wait_for_url(f"http://127.0.0.1:{port}/ready")
        async with DaemonClient(f"http://127.0.0.1:{port}") as daemon:
            daemon.process = serve
            question = {"role": "user", "content": "What is the capital of France?"}
            body = {"model": "default", "messages": [question], "temperature": 0, "max_tokens": 12, "program_id": "p"}
            reply = await daemon.call("POST", "/v1/chat/completions", body)
            assert "Paris" in reply["choices"][0]["message"]["content"]
            tiers = (await daemon.call("GET", "/aginfer/state"))["ranks"][0]["tiers"]
            assert tiers.keys() == {"hbm", "dram", "disk"}
            await until(lambda: f"Live page  http://127.0.0.1:{port}/\n" in serve.log, "the summary is printed")
            assert "Level      managed" in serve.log and f"DRAM {tiers['dram']['capacity_tokens']:,}," in serve.log
            assert '"POST /v1/chat/completions' in serve.log
            assert not re.search(r'/aginfer/\w+ HTTP/1.1" 200', serve.log), "the daemon's polls bury the summary"

            def daemons_launched():
                return [
                    int(re.search(r'"pid": (\d+)', line)[1])
                    for line in serve.log.splitlines()
                    if "daemon_launched" in line
                ]

            os.kill(daemons_launched()[0], signal.SIGKILL)
            await until(lambda: len(daemons_launched()) == 2, "the daemon is restarted")
            await until(lambda: daemon.answers("/ready"), "it serves again")
            assert (await daemon.programs())["p"]["cached_tokens"] > 0

        children = psutil.Process(serve.popen.pid).children(recursive=True)
        serve.popen.terminate()
        assert serve.popen.wait() == 0
        await until(lambda: not any(is_running(child) for child in children), "no child is left")


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    main(globals())
