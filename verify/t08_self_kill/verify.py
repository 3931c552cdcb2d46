"""The daemon, as a subprocess, exits only when failures are both many and old."""

import asyncio
import contextlib
import json
import signal
from pathlib import Path

import httpx
from aiohttp import web

from harness.daemons import run_daemon
from harness.engines import shared_engine
from harness.fake_engine import CHAT, FakeEngine
from harness.stages import main, until

SECRET_PROMPT, SECRET_KEY = "the launch codes", "sk-very-secret"


def limits(fails, age_s):
    return "--sustained-escalate-fails", fails, "--sustained-escalate-age-s", age_s


async def ask(daemon):
    body = CHAT | {"messages": [{"role": "user", "content": SECRET_PROMPT}], "program_id": "p"}
    with contextlib.suppress(httpx.TransportError):
        return await daemon.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {SECRET_KEY}"})


class DyingEngine(FakeEngine):
    is_readable = True

    async def _handle(self, request):
        if request.path == "/aginfer/state" and not self.is_readable:
            raise web.HTTPServiceUnavailable
        return await super()._handle(request)


@contextlib.asynccontextmanager
async def daemon_whose_engine_died(*flags, traffic):
    async def keep_asking():
        for _ in range(1000):
            await ask(daemon)
            await asyncio.sleep(0.1)

    engine = DyingEngine()
    async with run_daemon(engine.url, *flags, env={"AGINFER_TOKEN": SECRET_KEY}, healthy=False) as daemon:
        async with engine.up():
            await until(lambda: daemon.answers("/ready"), "the two have met")
            assert (await ask(daemon)).status_code == 200
            # Any reading may lead to a hint, so the readings end first, and the engine dies with no order on its way.
            engine.is_readable = False
            await until(daemon.is_unready, "a reading has failed")
            await daemon.settled()
        task = asyncio.create_task(keep_asking() if traffic else asyncio.sleep(0))
        yield daemon
        task.cancel()


async def check_killed_itself(daemon, fails, age_s):
    await until(lambda: not daemon.process.alive, "the daemon exits", 60)
    assert daemon.process.popen.returncode == 1 and "sglang_sustained_unreachable" in daemon.process.log
    (path,) = daemon.dump_dir.iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    dump = json.loads(path.read_text())
    assert dump["counters"]["outbound_consecutive_failures"] >= fails
    assert dump["counters"]["outbound_oldest_age_ms"] >= age_s * 1000
    assert dump["version"] == 1 and dump["recent_errors"] and sum(dump["queue"]["depth"].values())
    assert dump["settings"]["sustained_escalate_fails"] == fails
    first = json.loads((Path(__file__).parents[2] / "tests/samples/dump-v1.json").read_text())
    assert first.keys() <= dump.keys()
    assert all(first[part].keys() <= dump[part].keys() for part in ("counters", "queue", "settings"))
    for text in (path.read_text(), daemon.process.log):
        assert SECRET_PROMPT not in text and SECRET_KEY not in text


async def check_survives(daemon, counter, reaching):
    async def reached():
        return (await daemon.call("GET", "/health"))[counter] >= reaching

    await until(reached, f"{counter} reaches {reaching}")
    assert (await daemon.call("GET", "/health"))["status"] == "degraded"
    assert (await daemon.get("/ready")).status_code == 503
    assert daemon.process.alive and not list(daemon.dump_dir.iterdir())


async def stage_dead_engine_under_traffic():
    async with daemon_whose_engine_died(*limits(4, 2), traffic=True) as daemon:
        await check_killed_itself(daemon, 4, 2)


async def stage_hung_engine_with_all_clients_waiting():
    shared = shared_engine()
    async with shared.client(), run_daemon(shared.url, *limits(2, 4), healthy=False) as daemon:
        await until(lambda: daemon.answers("/ready"), "the two have met")
        shared.process.signal_all(signal.SIGSTOP)
        try:
            clients = asyncio.gather(*(ask(daemon) for _ in range(3)))
            await check_killed_itself(daemon, 2, 4)
            assert all(reply is None or reply.status_code >= 500 for reply in await clients)
        finally:
            shared.process.signal_all(signal.SIGCONT)


async def stage_failures_alone_do_not():
    async with daemon_whose_engine_died(*limits(2, 3600), traffic=True) as daemon:
        await check_survives(daemon, "outbound_consecutive_failures", 6)


async def stage_age_alone_does_not():
    async with daemon_whose_engine_died(*limits(10_000, 0.5), traffic=True) as daemon:
        await check_survives(daemon, "outbound_oldest_age_ms", 2000)


async def stage_dead_engine_with_no_traffic_does_not():
    async with daemon_whose_engine_died(*limits(2, 1), "--program-idle-s", 1, traffic=False) as daemon:

        async def expired():
            return not await daemon.programs()

        await until(expired, "the idle program expires, which would otherwise be news for the engine")
        await asyncio.sleep(2)
        await check_survives(daemon, "outbound_oldest_age_ms", 0)


async def stage_engine_upgraded_under_us():
    engine = FakeEngine()
    async with engine.up(), run_daemon(engine.url) as daemon:
        engine.state["protocol"] = 2
        await check_survives(daemon, "outbound_consecutive_failures", 2)
        assert (await ask(daemon)).status_code == 200
        assert await daemon.metric("gate_wait_seconds_count", grounds="open") == 1
        engine.state["protocol"] = 1


if __name__ == "__main__":
    main(globals())
