"""SGLang's gateway, started by the script in deploy/gateway."""

import contextlib
import sys
from pathlib import Path

import httpx

from harness.clients import Client
from harness.processes import Process, free_port
from harness.stages import until

SMG = Path(sys.executable).with_name("smg")
_LAUNCH = Path(__file__).parents[2] / "deploy/gateway/launch"


def pinning_headers():
    """Those by which the gateway keeps a program on one replica."""
    return _LAUNCH.read_text().partition("--routing-key-headers")[2].partition(" --")[0].replace("\\", "").split()


class GatewayClient(Client):
    process: Process

    async def loads(self):
        """By the URL of each replica that it sends requests to."""
        return {load["worker"]: load["utilization"] for load in (await self.call("GET", "/loads"))["loads"]}

    async def has_replicas(self, count):
        assert self.process.alive, "the gateway has exited"
        with contextlib.suppress(httpx.TransportError):
            return sum(worker["is_healthy"] for worker in (await self.call("GET", "/workers"))["workers"]) == count
        return False

    async def add(self, url):
        await self.call("POST", "/workers", {"url": url})

    async def remove(self, url):
        (worker,) = (each for each in (await self.call("GET", "/workers"))["workers"] if each["url"] == url)
        await self.call("DELETE", f"/workers/{worker['id']}")


@contextlib.asynccontextmanager
async def run_gateway(urls, *flags, smg=SMG, port=None):
    port = port or free_port()
    command = [_LAUNCH, "--worker-urls", *urls, "--port", port, "--prometheus-port", free_port(), *flags]
    with Process(command, {"SMG": str(smg)}) as process:
        async with GatewayClient(f"http://127.0.0.1:{port}") as gateway:
            gateway.process = process
            await until(lambda: gateway.has_replicas(len(urls)), "the gateway has met every replica")
            yield gateway
