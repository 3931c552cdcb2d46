"""The daemon's CPU time for the work that proxy_cost.py gives it. Unlike that one, it can run on a busy machine.

The daemons take turns, round after round, so that they meet the same conditions. docs/overhead.md has the figures.
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import sys
import time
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
from harness.daemons import DaemonClient, run_daemon, serving
from harness.processes import Process, free_port

ROUNDS = 19
STREAMS, EVENTS = 128, 10
CLASSES = 1000
_PROGRAMS = itertools.count()
"""The engine reports no KV for a stream, so one that came back would be held as cold."""


def cpu_s(daemon: DaemonClient) -> float:
    """Of all its threads."""
    threads = Path(f"/proc/{daemon.process.popen.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


async def turns(url: str, program: str, count: int) -> int:
    async with Connection.to(url) as connection:
        for _ in range(count):
            await connection.ask(turn(program, WARM_BYTES[program], tokens=1))
    return count


async def streams(url: str) -> int:
    async def stream(number: int) -> None:
        async with Connection.to(url) as connection:
            await connection.ask(turn(f"stream-{number}", 1000, tokens=EVENTS))

    await asyncio.gather(*map(stream, itertools.islice(_PROGRAMS, STREAMS)))
    return STREAMS


WORK = {
    "A turn of 2 KB": lambda url: turns(url, "small", 250),
    "A turn of 400 KB": lambda url: turns(url, "large", 40),
    f"A stream of {EVENTS} events, among {STREAMS}": streams,
}


async def collect(request: web.Request) -> web.Response:
    await request.read()
    return web.Response()


async def compare(other: Path | None) -> None:
    async with contextlib.AsyncExitStack() as stack:
        engine_url = f"http://127.0.0.1:{(port := free_port())}"
        stack.enter_context(Process([sys.executable, proxy_rig.__file__, port])).wait_for_url(f"{engine_url}/health")
        collector = await stack.enter_async_context(serving(collect, free_port()))
        environments = {str(other): {"PYTHONPATH": str(other / "daemon")}} if other else {}
        traced = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        environments |= {"aginfer": {}, "With traces": traced}
        daemons = {
            name: await stack.enter_async_context(run_daemon(engine_url, "--target-wait-s", 3600, env=env))
            for name, env in environments.items()
        }
        print(f"| CPU time, in ms | {' | '.join(daemons)} |\n|---|{'--:|' * len(daemons)}")
        for row, work in WORK.items():
            samples_s: dict[str, list[float]] = {name: [] for name in daemons}
            for _ in range(ROUNDS):
                for name, daemon in daemons.items():
                    before_s, count = cpu_s(daemon), await work(str(daemon.base_url))
                    # The last records and spans are still to be written.
                    await asyncio.sleep(0.15)
                    samples_s[name].append((cpu_s(daemon) - before_s) / count)
            print(f"| {row} | {' | '.join(f'{statistics.median(each) * 1000:.3f}' for each in samples_s.values())} |")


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
