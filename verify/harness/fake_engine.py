"""A stand-in for the engine's HTTP surface, for stages about the daemon alone. It has no KV.

t45_contract runs one set of checks against it and against the real engine, to keep the two alike.
"""

import asyncio
import contextlib

from aiohttp import web

from harness.daemons import serving
from harness.processes import free_port

CHAT = {"model": "default", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
_FIXED_REPLIES = {
    "/health": {},
    "/ready": {},
    "/v1/models": {"object": "list", "data": [{"id": "default", "object": "model", "owned_by": "sglang"}]},
    "/model_info": {"is_generation": True},
}
"""What SGLang's gateway asks of a replica."""


def _tier(capacity):
    return {"capacity_tokens": capacity, "used_tokens": 0, "locked_tokens": 0, "unowned_tokens": 0}


class FakeEngine:
    def __init__(self, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        rank = {"rank": 0, "running": 0, "queued": 0, "tiers": {"hbm": _tier(4096), "dram": _tier(8192)}, "units": []}
        self.state = {"protocol": 1, "epoch": "fake.1", "page_size": 16, "bytes_per_token": 512, "max_stamp": 0}
        self.state |= {"paused": [], "ranks": [rank]}
        self.thresholds = {"theta_lo": 0.8, "theta_hi": 0.9, "theta_crit": 0.97}
        self.orders = []
        """(endpoint, body) of each control request but the state."""
        self.requests = []
        self.orders_in_flight = self.most_orders_in_flight = 0
        self.awake = asyncio.Event()
        """While it is clear, requests are read and not answered."""
        self.awake.set()
        self.control_status = 200
        self.generate = self._generate

    def up(self):
        return serving(self._handle, self.port)

    async def _handle(self, request):
        if request.path == "/aginfer/state":
            await self.awake.wait()
            return web.json_response(self.state, status=self.control_status)
        if request.path.startswith("/aginfer/"):
            return await self._order(request.path.removeprefix("/aginfer/"), request)
        if request.path in _FIXED_REPLIES:
            return web.json_response(_FIXED_REPLIES[request.path])
        if request.path.endswith(("server_info", "/metrics")):
            raise web.HTTPNotFound
        await request.read()
        self.requests.append(request)
        await self.awake.wait()
        return await self.generate(request)

    async def _order(self, endpoint, request):
        body = await request.json() if request.can_read_body else None
        self.orders.append((endpoint, body))
        self.orders_in_flight += 1
        self.most_orders_in_flight = max(self.most_orders_in_flight, self.orders_in_flight)
        try:
            await self.awake.wait()
        finally:
            self.orders_in_flight -= 1
        reply = {}
        if endpoint == "migrate":
            reason = "unknown" if body["epoch"] == self.state["epoch"] else "stale"
            reply = {"applied": [], "skipped": [{"hash": a["hash"], "reason": reason} for a in body["actions"]]}
        elif endpoint == "hints":
            self.state["max_stamp"] = max([self.state["max_stamp"], *(hint["stamp"] for hint in body["hints"])])
        elif endpoint == "program_paused":
            for mark in body["programs"]:
                others = [pid for pid in self.state["paused"] if pid != mark["pid"]]
                self.state["paused"] = others + [mark["pid"]] * (mark["state"] == "paused")
        elif endpoint == "thresholds":
            reply = self.thresholds = body or self.thresholds
        return web.json_response(reply, status=self.control_status)

    async def _generate(self, request):
        size = len(await request.read())
        choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "length"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": size // 4, "completion_tokens": 4}})


@contextlib.asynccontextmanager
async def fake_engine():
    engine = FakeEngine()
    async with engine.up():
        yield engine
