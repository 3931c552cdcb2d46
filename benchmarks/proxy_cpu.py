"""The instructions that the daemon runs for the work that proxy_cost.py gives it, and the time that a scrape takes.

Valgrind counts the instructions, so a busy machine hardly moves them. docs/overhead.md has the figures.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Awaitable
from pathlib import Path
from unittest.mock import Mock

import proxy_rig
import uvloop
from aiohttp import web
from proxy_rig import WARM_BYTES, Connection, turn

from aginfer.link.queue import IntentQueue
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.tracker import Tracker
from aginfer.status.metrics import Gauges, Metrics
from harness.daemons import serving
from harness.processes import AGINFER, Process, free_port, scratch

STREAMS, EVENTS = 64, 40
CLASSES = 1000


async def turns(url: str, program: str, count: int) -> int:
    async with Connection.to(url) as connection:
        for _ in range(count):
            await connection.ask(turn(program, WARM_BYTES[program], tokens=1))
    return count


async def streams(url: str) -> int:
    async def stream(number: int) -> None:
        async with Connection.to(url) as connection:
            await connection.ask(turn(f"stream-{number}", 1000, tokens=EVENTS))

    await asyncio.gather(*map(stream, range(STREAMS)))
    return STREAMS


WORK = {
    "A turn of 2 KB": lambda url: turns(url, "small", 250),
    "A turn of 400 KB": lambda url: turns(url, "large", 20),
    f"A stream of {EVENTS} events, among {STREAMS}": streams,
}


async def collect(request: web.Request) -> web.Response:
    await request.read()
    return web.Response()


async def instructions(engine_url: str, env: dict[str, str]) -> list[float]:
    """For each kind of work, in all threads, less what the daemon would have run in that time with nothing to do."""
    port, folder = free_port(), scratch()
    url = f"http://127.0.0.1:{port}"
    valgrind = "valgrind", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/counts"
    command = *valgrind, *AGINFER, "daemon", "--engine-url", engine_url, "--port", port, "--target-wait-s", 3600

    async def control(flag: str) -> None:
        tool = ["callgrind_control", flag, str(daemon.popen.pid)]
        await asyncio.to_thread(subprocess.run, tool, capture_output=True, check=True)

    async def counted(work: Awaitable[int]) -> tuple[int, float, int]:
        await control("--zero")
        started_at, count = time.monotonic(), await work
        # The last records and spans are still to be written.
        await asyncio.sleep(0.2)
        await control("--dump")
        dump = max(folder.glob("counts.*"), key=os.path.getmtime).read_text()
        return int(dump.partition("\nsummary: ")[2].split()[0]), time.monotonic() - started_at, count

    with Process(command, env) as daemon:
        await asyncio.to_thread(daemon.wait_for_url, f"{url}/ready")
        await turns(url, "small", 30)
        await control("--instr=on")
        await turns(url, "small", 10)
        idle, idle_s, _ = await counted(asyncio.sleep(2, 1))
        counts = [await counted(work(url)) for work in WORK.values()]
    return [(total - idle * seconds / idle_s) / count for total, seconds, count in counts]


async def compare(other: Path | None) -> None:
    engine_url = f"http://127.0.0.1:{(port := free_port())}"
    with Process([sys.executable, proxy_rig.__file__, port]) as engine:
        engine.wait_for_url(f"{engine_url}/health")
        async with serving(collect, free_port()) as collector:
            traced = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": "200"}
            environments = {str(other): {"PYTHONPATH": str(other / "daemon")}} if other else {}
            environments |= {"aginfer": {}, "With traces": traced}
            columns = [await instructions(engine_url, env) for env in environments.values()]
    print(f"| Millions of instructions | {' | '.join(environments)} |\n|---|{'--:|' * len(columns)}")
    for row, *counts in zip(WORK, *columns, strict=True):
        print(f"| {row} | {' | '.join(f'{count / 1e6:.2f}' for count in counts)} |")


async def scrape() -> None:
    metrics, classes = Metrics(), [TrafficClass(f"class-{number}") for number in range(CLASSES)]
    loop = ControlLoop(Policy(PolicySettings(), Tracker(3600, 1, 60)), Mock(time=time.monotonic), Mock())
    metrics.registry.register(Gauges(loop, IntentQueue(1), Mock(consecutive_failures=0), metrics, lambda: classes))
    for each in classes:
        metrics.add_class(each.name)
    steps_s, scraping = [], asyncio.create_task(metrics.exposition())
    while not scraping.done():
        before_s = time.thread_time()
        await asyncio.sleep(0)
        steps_s.append(time.thread_time() - before_s)
    size_mb, total_ms, longest_ms = len(scraping.result()) / 1e6, sum(steps_s) * 1000, max(steps_s) * 1000
    print(f"\n/metrics with {CLASSES:,} classes: {size_mb:.1f} MB in {total_ms:.0f} ms, {longest_ms:.1f} ms at a time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout, whose daemon gets a column too")
    uvloop.run(compare(parser.parse_args().against))
    uvloop.run(scrape())
