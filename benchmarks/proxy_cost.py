"""What the proxy costs, against a fake engine on loopback, and why its client is aiohttp and not httpx."""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "verify"))

import aiohttp
import httpx
import psutil
import uvloop
from aiohttp import web

from harness.daemons import run_daemon
from harness.fake_engine import FakeEngine
from harness.processes import Process, free_port

ROUTE = "/v1/chat/completions"
EVENT = b'data: {"choices":[{"index":0,"delta":{"content":" word"},"finish_reason":null}],"usage":null}\n\n'
STREAMS, EVENTS_PER_S, STREAM_S, SAMPLES = 512, 40, 8, 500


async def serve_engine(port: int) -> None:
    async def stream(request: web.Request) -> web.StreamResponse:
        engine.requests.clear()
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        start = time.monotonic()
        for number in range(int(request.query.get("events", 1))):
            await asyncio.sleep(start + number / EVENTS_PER_S - time.monotonic())
            await reply.write(EVENT)
        return reply

    engine = FakeEngine()
    engine.port, engine.generate = port, stream
    async with engine.up():
        await asyncio.sleep(600)


async def first_byte_ms(session: aiohttp.ClientSession, url: str, size_bytes: int) -> float:
    body = json.dumps({"program_id": "p", "messages": [{"role": "user", "content": "word " * (size_bytes // 5)}]})
    samples = []
    for _ in range(SAMPLES):
        started = time.perf_counter()
        async with session.post(url + ROUTE, data=body) as reply:
            await reply.content.readany()
            samples.append(time.perf_counter() - started)
            await reply.read()
    return statistics.median(samples) * 1000


async def read_streams(url: str, library: str) -> tuple[float, float]:
    """Returns the seconds taken, and this process's CPU seconds."""
    url += f"{ROUTE}?events={EVENTS_PER_S * STREAM_S}"
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        httpx.AsyncClient(limits=httpx.Limits(max_connections=None), timeout=120, trust_env=False) as client,
    ):

        async def read() -> int:
            if library == "httpx":
                async with client.stream("POST", url, json={}) as reply:
                    return sum([len(chunk) async for chunk in reply.aiter_raw()])
            async with session.post(url, json={}) as response:
                return sum([len(chunk) async for chunk in response.content.iter_any()])

        started, started_cpu = time.monotonic(), time.process_time()
        sizes = await asyncio.gather(*(read() for _ in range(STREAMS)))
        assert set(sizes) == {len(EVENT) * EVENTS_PER_S * STREAM_S}
        return time.monotonic() - started, time.process_time() - started_cpu


async def main() -> None:
    port = free_port()
    engine_url = f"http://127.0.0.1:{port}"
    with Process([sys.executable, __file__, port]) as engine:
        engine.wait_for_url(f"{engine_url}/aginfer/state")
        async with run_daemon(engine_url) as daemon, aiohttp.ClientSession() as session:
            daemon_url = str(daemon.base_url)
            for size_bytes in (2_000, 400_000):
                direct, relayed = [await first_byte_ms(session, url, size_bytes) for url in (engine_url, daemon_url)]
                print(f"first byte at p50, {size_bytes} bytes: {direct:.2f} ms direct, {relayed:.2f} ms relayed")
            process = psutil.Process(daemon.process.popen.pid)
            before = sum(process.cpu_times()[:2])
            took_s, _ = await read_streams(daemon_url, "aiohttp")
            used_s = sum(process.cpu_times()[:2]) - before
            print(
                f"{STREAMS} streams of {STREAM_S} s, relayed: {took_s:.1f} s, with {used_s:.1f} s of the daemon's CPU"
            )
        for library in ("aiohttp", "httpx"):
            took_s, used_s = await read_streams(engine_url, library)
            print(f"the same, read directly by {library}: {took_s:.1f} s, with {used_s:.1f} s of its CPU")


if __name__ == "__main__":
    uvloop.run(serve_engine(int(sys.argv[1])) if sys.argv[1:] else main())
