"""The released daemon works with this plugin, and this daemon with the released plugin, as in a rolling upgrade."""

import functools
import os
import subprocess
import sys
import unittest
from pathlib import Path

from harness.clients import tokens
from harness.daemons import stack
from harness.engines import HBM_TOKENS, Engine, shared_engine
from harness.models import random_model
from harness.processes import AGINFER, NO_TOKEN, Process, free_port, scratch
from harness.stages import main, only_with_all_engines, until

RELEASE = "2986db3"
SIZE = HBM_TOKENS // 16


@functools.cache
def released():
    """The environment in which `aginfer` is the release."""
    source, site = scratch() / "release.tar.gz", scratch()
    archive = ["git", "archive", "--prefix", "release/", "--output", source, RELEASE]
    if subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True).returncode:
        raise unittest.SkipTest(f"this checkout lacks the commit {RELEASE}")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


async def check_they_schedule(daemon, engine):
    stamp = (await engine.state())["max_stamp"]
    prompts = {f"p{number}": tokens(SIZE + 3) for number in range(15)}
    answers = {name: await daemon.turn(name, prompt) for name, prompt in prompts.items()}
    await until(lambda: daemon.metric("migrations_total", outcome="applied"), "the daemon has migrated")
    await engine.until_hinted(after=stamp)
    for name, prompt in prompts.items():
        again = await daemon.turn(name, prompt)
        assert again.cached == SIZE and again.same_as(answers[name])
    assert not await daemon.metric("outbound_failures_total")


async def stage_released_daemon():
    async with stack(shared_engine(disk=False), env=released()) as (daemon, engine):
        assert (await daemon.get("/aginfer/mode?unknown")).is_success, "this is not the release"
        await check_they_schedule(daemon, engine)
        await until(lambda: daemon.metric("webhook_events_total", kind="threshold"), "the webhook has come")


async def stage_released_plugin():
    """As the release ran by default, with no token. Its webhooks are then refused, and polling does their work."""
    only_with_all_engines()
    port, daemon_port = free_port(), free_port()
    command = [*AGINFER, "engine", "--device", "cpu", "--model", random_model(), "--port", port, "--disk-gb", 0]
    command += ["--aginfer-notify-url", f"http://127.0.0.1:{daemon_port}", "--", "--max-total-tokens", HBM_TOKENS]
    url, stranger = f"http://127.0.0.1:{port}", {"x-aginfer-token": ""}
    with Process(command, released() | NO_TOKEN) as process:
        process.wait_for_url(f"{url}/ready")
        async with stack(Engine(url, daemon_port, process), env=NO_TOKEN) as (daemon, engine):
            assert (await engine.get("/aginfer/state", headers=stranger)).is_success, "this is not the release"
            await check_they_schedule(daemon, engine)
            assert (await daemon.call("GET", "/health"))["level"] == "managed"


if __name__ == "__main__":
    main(globals())
