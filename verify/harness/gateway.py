"""SGLang's gateway, started by the script in deploy/gateway."""

import contextlib
import sys
from pathlib import Path

import httpx

from harness.clients import Client
from harness.processes import Process, free_port
from harness.stages import until
from harness.tenants import bearer

SMG = Path(sys.executable).with_name("smg")
LAUNCH = Path(__file__).parents[2] / "deploy/gateway/launch"
_ADMIN_KEY = "sk-admin"


def pinning_headers():
    """Those by which the gateway keeps a program on one replica."""
    return LAUNCH.read_text().partition("--routing-key-headers")[2].partition(" --")[0].replace("\\", "").split()


class GatewayClient(Client):
    process: Process
    keepalive_s = 0
    """After refusing a request whose body it has not read, the gateway may close the connection without a word."""

    async def loads(self):
        """By the URL of each replica that it sends requests to."""
        return {load["worker"]: load["utilization"] for load in (await self.call("GET", "/loads"))["loads"]}

    async def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return (await self.get("/readiness")).is_success
        return False

    async def has_replicas(self, count):
        assert self.process.alive, "the gateway has exited"
        with contextlib.suppress(httpx.TransportError):
            return sum(worker["is_healthy"] for worker in await self._workers()) == count
        return False

    async def add(self, url):
        await self._as_admin("POST", "/workers", json={"url": url})

    async def remove(self, url):
        (worker,) = (each for each in await self._workers() if each["url"] == url)
        await self._as_admin("DELETE", f"/workers/{worker['id']}")

    async def _workers(self):
        return (await self._as_admin("GET", "/workers"))["workers"]

    async def _as_admin(self, method, route, **options):
        return (await self.request(method, route, headers=bearer(_ADMIN_KEY), **options)).raise_for_status().json()


@contextlib.asynccontextmanager
async def launched(urls, *flags, smg=SMG, port=None):
    """With only these flags. It may not be listening yet."""
    port = port or free_port()
    command = [LAUNCH, "--worker-urls", *urls, "--port", port, "--prometheus-port", free_port(), *flags]
    with Process(command, {"SMG": str(smg)}) as process:
        async with GatewayClient(f"http://127.0.0.1:{port}") as gateway:
            gateway.process = process
            yield gateway


@contextlib.asynccontextmanager
async def run_gateway(urls, *flags, **options):
    async with launched(urls, "--control-plane-api-keys", f"a:a:admin:{_ADMIN_KEY}", *flags, **options) as gateway:
        await until(lambda: gateway.has_replicas(len(urls)), "the gateway has met every replica")
        yield gateway
