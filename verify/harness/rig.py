"""A daemon and a real engine, with the links between them in the harness's hands."""

import asyncio
import contextlib

import httpx
from aiohttp import web

from harness.daemons import serving
from harness.guarded import DAEMON_ENV, guarded_daemon, guarded_engine
from harness.processes import Process, free_port
from harness.stages import until
from harness.tenants import tenants_file
from harness.wire import reset

_FLAGS = "--max-wait-s", 5


class Cable:
    """Carries connections to a port, as the daemon's to the engine."""

    def __init__(self, engine_port, watch=lambda chunk: None):
        self._engine_port, self._watch, self._ends = engine_port, watch, set()

    async def carry(self, near_reader, near):
        try:
            far_reader, far = await asyncio.open_connection("127.0.0.1", self._engine_port)
        except OSError:
            return reset(near)
        self._ends |= {near, far}
        await asyncio.gather(self._copy(near_reader, far), self._copy(far_reader, near))
        return None

    async def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while chunk := await source.read(1 << 16):
                target.write(chunk)
                self._watch(chunk)
                await target.drain()
        target.close()
        self._ends.discard(target)

    def reset_all(self):
        for end in list(self._ends):
            reset(end)


class Rig:
    def __init__(self, guarded, engine, daemon, cable):
        self.guarded, self.engine, self.daemon, self.cable = guarded, engine, daemon, cable
        self.intercepted = None
        """While this is a list, the engine's webhooks go into it and not to the daemon."""

    async def take_webhook(self, request):
        if request.method != "POST":
            return web.Response(status=503)
        event = await request.json()
        if self.intercepted is not None:
            self.intercepted.append(event)
        else:
            with contextlib.suppress(httpx.TransportError):
                await self.daemon.post("/aginfer/event", json=event)
        return web.json_response({})

    async def kill_and_restart_daemon(self):
        dead = self.daemon.process
        assert dead.alive and "Traceback" not in dead.log, dead.log[-4000:]
        dead.kill()
        self.daemon.process = Process(dead.popen.args, DAEMON_ENV)
        await until(lambda: self.daemon.answers("/ready"), "the daemon is back", 120)

    async def engine_is_back(self):
        await asyncio.to_thread(self.guarded.process.wait_for_url, f"{self.guarded.url}/ready")


@contextlib.asynccontextmanager
async def fault_rig(codec="none"):
    guarded, port = guarded_engine(codec), free_port()
    cable = Cable(httpx.URL(guarded.url).port)
    async with (
        guarded.client() as engine,
        await asyncio.start_server(cable.carry, "127.0.0.1", port),
        guarded_daemon(f"http://127.0.0.1:{port}", *_FLAGS, "--classes", tenants_file(), healthy=False) as daemon,
    ):
        rig = Rig(guarded, engine, daemon, cable)
        try:
            async with serving(rig.take_webhook, guarded.daemon_port):
                await until(lambda: daemon.answers("/ready"), "the two have met")
                yield rig
            assert daemon.process.alive and "Traceback" not in daemon.process.log, daemon.process.log[-4000:]
        except BaseException:
            print(f"--- the latest daemon\n{daemon.process.log[-4000:]}")
            raise
        finally:
            daemon.process.kill()
            cable.reset_all()
