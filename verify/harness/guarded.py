"""A second real engine, set up as in production: with an API key, an admin key and a disk that fills.

Stages that replace its weights, damage its disk or kill it use this one, and leave the shared one alone.
"""

import contextlib
import functools
from dataclasses import dataclass

from harness.clients import EngineClient
from harness.daemons import run_daemon
from harness.engines import AUDITS, SITE, Engine, start_engine
from harness.processes import Process

KEY = "sk-the-key"
"""The one key is also the admin key, so nothing but the proxy stands between a client and the admin routes."""
BEARER = {"authorization": f"Bearer {KEY}"}
AUTHORISED = f"authorization: Bearer {KEY}".encode()
DISK_BYTES = 4_000_000
DAEMON_ENV = {"AGINFER_ENGINE_API_KEY": KEY}
# With one thread it keeps its pace while the harness and a daemon share its cores.
_ENV = {"OMP_NUM_THREADS": "1", "AGINFER_DISK_GB": str(DISK_BYTES / 1e9)}
_ENV |= {"SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES": "1"}


@dataclass
class GuardedEngine(Engine):
    env: dict | None = None

    def connect(self):
        return EngineClient(self.url, headers=BEARER)

    @contextlib.asynccontextmanager
    async def client(self):
        async with self.connect() as client:
            try:
                await client.reset()
                yield client
                await client.settled()
            except BaseException:
                print(f"--- engine\n{self.process.log[-4000:]}")
                raise

    def relaunch(self):
        """Kill it, and start it again on the same port, weights and disk folder, without waiting."""
        self.process.kill()
        self.process = Process(self.process.popen.args, AUDITS | SITE | _ENV | (self.env or {}))


def _start(*flags, env=None, **options):
    engine = start_engine("--api-key", KEY, "--admin-api-key", KEY, *flags, env=_ENV | (env or {}), **options)
    return GuardedEngine(**vars(engine), env=env)


_started = functools.cache(_start)
_stand_ins = []


@contextlib.contextmanager
def guarded_in_place(*flags, **options):
    """Run other harnesses' stages on another shape of engine."""
    _stand_ins.append(_start(*flags, **options))
    try:
        yield _stand_ins[-1]
    finally:
        _stand_ins.pop().process.kill()


def guarded_engine(codec="none"):
    engine = _stand_ins[-1] if _stand_ins else _started(codec=codec)
    if not engine.process.alive:
        engine.relaunch()
    engine.process.wait_for_url(f"{engine.url}/ready")
    return engine


@contextlib.asynccontextmanager
async def guarded_daemon(engine_url, *flags, **options):
    async with run_daemon(engine_url, *flags, env=DAEMON_ENV, **options) as daemon:
        daemon.headers.update(BEARER)
        yield daemon


@contextlib.asynccontextmanager
async def guarded_stack(*flags):
    guarded = guarded_engine()
    async with guarded.client() as engine, guarded_daemon(guarded.url, *flags, port=guarded.daemon_port) as daemon:
        yield daemon, engine


async def served_model(client, key):
    """For a body on Responses, which checks the model's name. SGLang renames its model when it loads other weights."""
    return {"model": (await client.get("/v1/models", headers=key)).json()["data"][0]["id"]}


async def load_weights(engine, model, **options):
    await engine.call("POST", "/update_weights_from_disk", {"model_path": str(model)} | options)
