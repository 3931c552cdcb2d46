"""However the daemon or `aginfer serve` ends, every client is answered and no process is left."""

import asyncio
import contextlib
import json
import os
import signal
import sys

import httpx
import psutil
import pytest
from aiohttp import web

from harness.apis import ROUTES
from harness.daemons import DaemonClient, run_daemon
from harness.fake_engine import CHAT, fake_engine
from harness.holding import busy_stack, hold
from harness.models import random_model
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, only_when_slow, until
from harness.stand_in import folder_with_stand_in
from harness.wire import check_refusal, connection, head, read_reply

WITH_A_BROKEN_POLICY = """
from aginfer.cli import main
from aginfer.scheduler.policy import Policy

# A turn is held until the next pass, which crashes.
Policy.on_arrival = lambda *_, **__: []
decide = Policy.decide
Policy.decide = lambda self, *rest: 1 / 0 if self.tracker.programs else decide(self, *rest)
main()
"""


async def exit_status(process):
    await until(lambda: not process.alive, "it exits", 300)
    return process.popen.returncode


async def stage_sigterm_answers_the_held_and_lets_replies_finish():
    async with busy_stack("--drain-s", 600, healthy=False) as (daemon, engine):
        held = {route: await hold(daemon, route, route) for route in ROUTES}
        daemon.process.popen.terminate()
        for route, request in held.items():
            check_refusal(await request, route, 503)
        assert daemon.process.alive and len(engine.requests) == 1
        engine.finish.set()
        assert (await engine.occupant).json()["usage"]
        assert await exit_status(daemon.process) == 0


async def stage_the_drain_runs_out():
    async def never_finish(request):
        if request.query:
            reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await reply.prepare(request)
            await reply.write(b"data: {}\n\n")
        await asyncio.Event().wait()

    async with fake_engine() as engine, run_daemon(engine.url, "--drain-s", 0.2, healthy=False) as daemon:
        engine.generate = never_finish
        # With room for six replies of unknown length, the gate holds none of them.
        engine.state["ranks"][0]["tiers"]["hbm"]["capacity_tokens"] = 10**6
        await daemon.has_read_the_state()
        async with connection(daemon) as (reader, writer), daemon.stream("POST", "/generate?begun", json={}) as begun:
            writer.write(head(b"/generate", b"content-length: 100") + b"{")
            unanswered = {route: asyncio.create_task(daemon.post(route, json=CHAT)) for route in ROUTES}
            await until(lambda: len(engine.requests) == len(ROUTES) + 1, "all are in the engine")
            daemon.process.popen.send_signal(signal.SIGINT)
            for route, request in unanswered.items():
                check_refusal(await request, route, 503)
            check_refusal(await read_reply(reader), "/generate", 503)
            with pytest.raises(httpx.RemoteProtocolError):
                await begun.aread()
        assert await exit_status(daemon.process) == 0 and "Traceback" not in daemon.process.log


async def stage_a_crashed_task_ends_the_process():
    port = free_port()
    async with fake_engine() as engine, DaemonClient(f"http://127.0.0.1:{port}") as daemon:
        command = [sys.executable, "-c", WITH_A_BROKEN_POLICY, "daemon", "--engine-url", engine.url, "--port", port]
        with Process(command) as daemon.process:
            await until(lambda: daemon.answers("/ready"), "the daemon is up")
            check_refusal(await daemon.post("/generate", json={"text": "cold" * 5000}), "/generate", 503)
            assert await exit_status(daemon.process) == 1
            assert "background_task_crashed" in daemon.process.log and "ZeroDivisionError" in daemon.process.log


@contextlib.asynccontextmanager
async def serve(model, cwd=None):
    port = free_port()
    flags = "--device", "cpu", "--model", model, "--port", port, "--engine-port", free_port(), "--disk-gb", 0
    with Process([*AGINFER, "serve", *flags], cwd=cwd) as process:
        async with DaemonClient(f"http://127.0.0.1:{port}") as client:
            client.process = process
            yield client


def launched(process, name):
    lines = [line for line in process.log.splitlines() if f'"{name}_launched"' in line]
    return [json.loads(line[line.index("{") :])["pid"] for line in lines]


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


async def check_all_end(processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    await until(lambda: not any(map(is_running, processes)), "no process is left")


async def check_serves(client, times_launched):
    async def answers():
        assert client.process.alive
        with contextlib.suppress(httpx.TransportError):
            return (await client.post(ROUTES[0], json=CHAT)).is_success

    await until(lambda: len(launched(client.process, "engine")) == times_launched, "the engine is launched")
    await until(lambda: client.answers("/ready"), "the pair is ready", 600)
    await until(answers, "the pair serves", 600)


async def kill_the_engine(client):
    """Returns once it and its workers are gone."""
    await until(lambda: "engine_is_up" in client.process.log, "it is known to have started")
    pid = launched(client.process, "engine")[-1]
    workers = descendants(pid)
    assert workers
    os.kill(pid, signal.SIGKILL)
    await check_all_end(workers)


async def stage_serve_restarts_a_dead_engine():
    async with serve("any", folder_with_stand_in()) as client:
        await check_serves(client, 1)
        await kill_the_engine(client)
        await check_serves(client, 2)
        assert len(launched(client.process, "daemon")) == 1


async def stage_sighup_with_no_classes_stops_nothing():
    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        daemon.process.popen.send_signal(signal.SIGHUP)
        await until(lambda: "nothing_to_reload" in daemon.process.log, "the daemon has taken the signal")
        assert (await daemon.post(ROUTES[0], json=CHAT)).is_success
    async with serve("any", folder_with_stand_in()) as client:
        await until(lambda: launched(client.process, "daemon"), "the daemon is launched, and is still starting")
        client.process.popen.send_signal(signal.SIGHUP)
        await until(lambda: "nothing_to_reload" in client.process.log, "the signal is passed on")
        await check_serves(client, 1)
        assert len(launched(client.process, "daemon")) == 1


async def stage_serve_leaves_no_child():
    for number, status in ((signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)):
        async with serve("any", folder_with_stand_in()) as client:
            await check_serves(client, 1)
            children = descendants(client.process.popen.pid)
            assert "sleep" in {child.name() for child in children}
            client.process.popen.send_signal(number)
            assert await exit_status(client.process) == status
            await check_all_end(children)


async def stage_serve_gives_up_with_the_engines_own_error():
    model = scratch()
    (model / "config.json").write_text('{"model_type": "no_such_architecture"}')
    async with serve(model) as client:
        await until(lambda: launched(client.process, "engine"), "the engine is launched")
        children = descendants(client.process.popen.pid)
        assert await exit_status(client.process) > 0
        log = client.process.log
        assert log.index("no_such_architecture") < log.index("engine_cannot_start")
        assert len(launched(client.process, "engine")) == 1
        await check_all_end(children)


async def stage_serve_with_real_sglang():
    only_when_slow()
    async with serve(random_model()) as client:
        await check_serves(client, 1)
        await kill_the_engine(client)
        await check_serves(client, 2)
        await kill_the_engine(client)
        # Workers that are still importing have no guard of SGLang's against their parent's death.
        await until(lambda: len(launched(client.process, "engine")) == 3, "it is launched again")
        await until(lambda: len(descendants(launched(client.process, "engine")[-1])) > 2, "it has workers", 600)
        children = descendants(client.process.popen.pid)
        client.process.popen.kill()
        await check_all_end(children)


if __name__ == "__main__":
    main(globals())
