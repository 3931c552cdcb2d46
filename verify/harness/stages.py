"""A stage is an async function named `stage_*`. It may return a line of findings."""

import asyncio
import inspect
import os
import runpy
import sys
import time
import traceback
import unittest
from pathlib import Path


def only_with_all_engines():
    """For a stage that starts engines of its own. A harness that is run alone skips none."""
    if "PYTEST_CURRENT_TEST" in os.environ and not os.environ.get("VERIFY_ALL_ENGINES"):
        raise unittest.SkipTest("it starts engines of its own: set VERIFY_ALL_ENGINES=1")


def only_when_slow():
    """For a stage that CI has no time for."""
    if not os.environ.get("VERIFY_SLOW"):
        raise unittest.SkipTest("it takes long: set VERIFY_SLOW=1")


def run_stage(stage):
    if findings := asyncio.run(stage()):
        print(f"     {findings}", flush=True)


def main(namespace):
    """Run the stages named on the command line, or all of them."""
    stages = {name.removeprefix("stage_"): value for name, value in namespace.items() if name.startswith("stage_")}
    if unknown := [name for name in sys.argv[1:] if name not in stages]:
        sys.exit(f"no stage named {', '.join(unknown)}; there are: {', '.join(stages)}")
    failures = 0
    for name in sys.argv[1:] or stages:
        started = time.monotonic()
        try:
            verdict, findings = "ok  ", asyncio.run(stages[name]())
        except unittest.SkipTest as reason:
            verdict, findings = "skip", str(reason)
        except Exception:
            traceback.print_exc()
            verdict, findings = "FAIL", None
            failures += 1
        print(f"{verdict} {name} ({time.monotonic() - started:.1f} s){f': {findings}' if findings else ''}", flush=True)
    sys.exit(1 if failures else 0)


async def run_stages(harness, *names):
    """Those named, or all. Returns their findings."""
    found = runpy.run_path(str(Path(__file__).parents[1] / harness))
    stages = [f"stage_{name}" for name in names] or [name for name in found if name.startswith("stage_")]
    assert stages
    return "; ".join(filter(None, [await found[name]() for name in stages]))


async def until(condition, what, timeout_s=30.0):
    """Poll until `condition()`, awaited if need be, is true, and return it. The limit only catches hangs."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        await asyncio.sleep(0.03)
