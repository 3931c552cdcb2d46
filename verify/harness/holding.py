"""A fake engine so busy that the daemon holds every cold request."""

import asyncio
import contextlib

from harness.apis import request_body
from harness.daemons import run_daemon
from harness.fake_engine import CHAT, fake_engine
from harness.stages import until


@contextlib.asynccontextmanager
async def busy_stack(*flags, **options):
    """Yields (daemon, engine). The turn `engine.occupant` stays in the engine until `engine.finish` is set."""
    async with fake_engine() as engine:
        hbm = engine.state["ranks"][0]["tiers"]["hbm"]
        hbm["used_tokens"] = hbm["locked_tokens"] = hbm["capacity_tokens"]
        engine.finish, answer = asyncio.Event(), engine.generate

        async def answer_when_told(request):
            if request.headers["x-aginfer-program"] == "occupant":
                await engine.finish.wait()
            return await answer(request)

        engine.generate = answer_when_told
        async with run_daemon(engine.url, *flags, **options) as daemon:
            await until(lambda: daemon.answers("/ready"), "the two have met")
            body = CHAT | {"program_id": "occupant"}
            engine.occupant = asyncio.create_task(daemon.post("/v1/chat/completions", json=body, timeout=None))
            await until(lambda: engine.requests, "a turn is in the engine")
            yield daemon, engine
            engine.finish.set()
            await engine.occupant


def cold(daemon, route, name, size_bytes=20_000):
    return asyncio.create_task(daemon.post(route, json=request_body(route, "x" * size_bytes) | {"program_id": name}))


async def hold(daemon, route, name, size_bytes=20_000):
    request = cold(daemon, route, name, size_bytes)
    await until(lambda: daemon.is_in_state(name, "paused"), f"{name} is held")
    return request
