"""Daemons as real subprocesses, and small servers that stand in for one side."""

import contextlib

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from harness.clients import Client
from harness.processes import AGINFER, TOKEN, Process, free_port, printed_token, scratch
from harness.stages import until


class DaemonClient(Client):
    process: Process

    async def programs(self):
        return {program["id"]: program for program in (await self.call("GET", "/aginfer/programs"))["programs"]}

    async def is_in_state(self, name, state):
        return (await self.programs()).get(name, {}).get("state") == state

    async def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families((await self.get("/metrics")).text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == f"aginfer_{name}" and labels.items() <= s.labels.items())

    async def answers(self, path):
        assert self.process.alive, "the daemon has exited"
        with contextlib.suppress(Exception):
            return (await self.get(path)).status_code == 200
        return False

    async def is_unready(self):
        return (await self.get("/ready")).status_code == 503

    async def has_counted(self, name, more):
        wanted = await self.metric(name) + more

        async def has_risen():
            return await self.metric(name) >= wanted

        await until(has_risen, f"{name} has risen by {more}")

    async def has_read_the_state(self):
        """As it is from now on. A reading that is under way may be of an earlier one, and the gate needs a pass."""
        await self.has_counted("state_read_seconds_count", 2)
        await self.has_counted("policy_pass_seconds_count", 1)

    async def settled(self):
        async def quiet():
            return not any([await self.metric(name) for name in ("held_requests", "engine_requests", "outbound_depth")])

        await until(quiet, "the daemon has no request or intent left")


@contextlib.asynccontextmanager
async def run_daemon(engine_url, *flags, port=None, env=None, healthy=True):
    """A healthy daemon is ready before the block, and must be settled after it."""
    port, dump_dir = port or free_port(), scratch()
    command = [*AGINFER, "daemon", "--engine-url", engine_url, "--port", port, "--dump-dir", dump_dir, *flags]
    token = (env or {}).get("AGINFER_TOKEN", TOKEN) or printed_token(env)
    with Process(command, env) as process:
        async with DaemonClient(f"http://127.0.0.1:{port}", token) as daemon:
            daemon.process, daemon.dump_dir = process, dump_dir
            await until(lambda: daemon.answers("/ready" if healthy else "/health"), "the daemon is up")
            yield daemon
            if healthy:
                await daemon.settled()
                assert "Traceback" not in process.log


@contextlib.asynccontextmanager
async def stack(shared, *flags, **options):
    """A daemon in front of a real engine, as (daemon, engine)."""
    async with shared.client() as engine, run_daemon(shared.url, *flags, port=shared.daemon_port, **options) as daemon:
        yield daemon, engine


@contextlib.asynccontextmanager
async def serving(handler, port):
    app = web.Application(client_max_size=1 << 27)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def webhook_sink(port):
    events = []

    async def receive(request):
        events.append(await request.json())
        return web.json_response({})

    async with serving(receive, port):
        yield events
