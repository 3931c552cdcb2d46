"""What the proxy costs, beside no proxy and SGLang's gateway. docs/overhead.md has its figures.

The proxy under test has one core to itself. The client and a fake engine share another.
"""

import argparse
import asyncio
import contextlib
import gc
import os
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import proxy_rig
import psutil
import uvloop
from proxy_rig import STEPS_PER_S, WARM_BYTES, Connection, turn

from aginfer.cli.launch.host import raise_file_limit
from aginfer.lab.bench.score import percentile
from harness.daemons import DaemonClient, run_daemon
from harness.gateway import SMG, run_gateway
from harness.processes import Process, free_port
from harness.stages import until

SAMPLES, PAUSE_S = 300, 0.005
STREAMS, STREAM_S, RAMP_S, PROBE_PAUSE_S = 512, 9, 3, 0.01
WAITING, WAITING_BYTES = 2000, 20_000

Column = dict[str, str]


def milliseconds(samples_s: list[float]) -> str:
    return " / ".join(f"{percentile(sorted(samples_s), rank) * 1000:.2f}" for rank in (50, 99))


def cpu_s(proxy: Process | None) -> float:
    return sum(psutil.Process(proxy.popen.pid).cpu_times()[:2]) if proxy else 0.0


async def first_byte(url: str, program: str, *, is_warm: bool = True, pause_s: float = PAUSE_S) -> str:
    """A cold turn is the first of a new program, and waits for a pass of the policy."""
    samples_s = []
    async with Connection.to(url) as connection:
        for number in range(SAMPLES):
            request = turn(program if is_warm else f"new-{number}", WARM_BYTES[program], tokens=1)
            await asyncio.sleep(pause_s)
            samples_s.append(await connection.ask(request))
    return milliseconds(samples_s)


def probe_health(url: str) -> list[float]:
    """From the end of the ramp, over which the streams start, until the first of them ends."""
    ends_at, samples_s = time.monotonic() + STREAM_S, []
    time.sleep(RAMP_S)
    with contextlib.closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        while (started_s := time.monotonic()) < ends_at:
            connection.request("GET", "/health")
            connection.getresponse().read()
            samples_s.append(time.monotonic() - started_s)
            time.sleep(PROBE_PAUSE_S)
    return samples_s


async def streams(url: str, proxy: Process | None) -> Column:
    async def stream(number: int) -> Connection:
        await asyncio.sleep(RAMP_S * number / STREAMS)
        async with Connection.to(url) as connection:
            starts_s.append(await connection.ask(turn(f"stream-{number}", 1000, tokens=STEPS_PER_S * STREAM_S)))
        return connection

    started_s, started_cpu_s, starts_s = time.monotonic(), cpu_s(proxy), []
    # In this process a probe would also wait for the client to read the streams.
    with ProcessPoolExecutor(1) as prober:
        probing = prober.submit(probe_health, url)
        connections = await asyncio.gather(*map(stream, range(STREAMS)))
    took_s, used_s = time.monotonic() - started_s, cpu_s(proxy) - started_cpu_s
    delays_s = [delay_s for connection in connections for delay_s in connection.token_delays_s()]
    return {
        f"Streams: events delivered, of {STREAMS * STEPS_PER_S * STREAM_S:,}": f"{len(delays_s):,}",
        f"Streams: time taken, of {STREAM_S + RAMP_S} s at full pace": f"{took_s:.1f} s",
        "Streams: the proxy's CPU time": f"{used_s:.1f} s" if proxy else "",
        "Streams: first byte, on a new connection": milliseconds(starts_s),
        "Streams: an event's delay": milliseconds(delays_s),
        "Streams: `/health`": milliseconds(probing.result()),
    }


@contextlib.asynccontextmanager
async def waiting(url: str, daemon: DaemonClient | None) -> AsyncIterator[None]:
    """The daemon holds these cold requests behind one that is in the engine. Without it they all wait in the engine."""

    async def all_held() -> bool:
        return daemon is None or await daemon.metric("held_requests") == WAITING

    async with contextlib.AsyncExitStack() as connections:
        for number in range(WAITING + 1):
            connection = await connections.enter_async_context(Connection.to(url))
            connection.transport.write(turn(f"waiting-{number}", WAITING_BYTES, tokens=0))
        await until(all_held, "the requests are held")
        await asyncio.sleep(2)
        yield
        assert await all_held()


async def measure(url: str, proxy: Process | None = None, daemon: DaemonClient | None = None) -> Column:
    column = {
        "First byte, 2 KB, back to back": await first_byte(url, "small", pause_s=0),
        "First byte, 400 KB, back to back": await first_byte(url, "large", pause_s=0),
        "First byte, 2 KB": await first_byte(url, "small"),
        "First byte, 400 KB": await first_byte(url, "large"),
        "First byte, 400 KB, cold": await first_byte(url, "large", is_warm=False),
    }
    column |= await streams(url, proxy)
    async with waiting(url, daemon):
        return column | {f"First byte, 2 KB, beside {WAITING:,} waiting requests": await first_byte(url, "small")}


def pin(proxy: Process, core: int) -> None:
    for thread in psutil.Process(proxy.popen.pid).threads():
        os.sched_setaffinity(thread.id, {core})


async def main(smg: Path) -> None:
    own_core, proxy_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {own_core})
    port = free_port()
    engine_url = f"http://127.0.0.1:{port}"
    with Process([sys.executable, proxy_rig.__file__, port]) as engine:
        engine.wait_for_url(f"{engine_url}/health")
        columns = {"No proxy": await measure(engine_url)}
        async with run_gateway([engine_url], "--log-level=warn", "--policy=cache_aware", smg=smg) as gateway:
            pin(gateway.process, proxy_core)
            columns["SGLang's gateway"] = await measure(str(gateway.base_url), gateway.process)
        async with run_daemon(engine_url, "--target-wait-s", 3600) as daemon:
            pin(daemon.process, proxy_core)
            columns["aginfer"] = await measure(str(daemon.base_url), daemon.process, daemon)
    print(f"| Pairs are p50 / p99, in ms | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in columns["aginfer"]:
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gateway", type=Path, default=SMG, help="the `smg` executable (default: this environment's)")
    raise_file_limit()
    # A collection in the client would be taken for the proxy's delay.
    gc.disable()
    uvloop.run(main(parser.parse_args().gateway))
