"""A replica's dealings with the gateway: whether it is ready, its own load, and the loads of the others."""

import asyncio
from collections.abc import Callable
from typing import Annotated

import httpx
import msgspec
import structlog
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from aginfer.proxy.errors import json_response
from aginfer.proxy.routes import Proxy
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.placement import REVIEW_INTERVAL_S, Report
from aginfer.scheduler.settings import READ_INTERVAL_S
from aginfer.status.health import Health
from aginfer.status.routes import Handler

log = structlog.get_logger()

_LEAVING = Report(load=1000.0)
"""So that nothing more is sent here while the gateway has yet to notice."""
_MAX_BODY_BYTES = 1024
_TIMEOUT_S = 2 * REVIEW_INTERVAL_S


class _Load(msgspec.Struct):
    """The fields of SGLang's `/v1/loads` that the gateway goes by. Its own `/loads` has them for all replicas."""

    utilization: float
    dp_rank: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_waiting_uncached_tokens: int = 0
    token_usage: float = 0.0

    @classmethod
    def of(cls, report: Report) -> "_Load":
        # The gateway wants a share u that is under 1, and weighs it as u / (1 - u).
        return cls(report.load, 0, report.running, report.held, report.queued_tokens, report.load / (1 + report.load))


class _Loads(msgspec.Struct):
    loads: list[_Load]


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


class Replica:
    def __init__(
        self,
        loop: ControlLoop,
        health: Health,
        proxy: Proxy,
        engine: httpx.AsyncClient,
        gateway_url: str | None,
        drain: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._health = health
        self._holding = proxy.holding
        self._gateway = proxy.gateway
        self._uploads = proxy.uploads
        self._engine = engine
        self._gateway_url = gateway_url
        self._begin_drain = drain
        self._trouble: str | None = None

    def routes(self, guard: Callable[[Handler], Handler]) -> list[Route]:
        return [
            Route("/ready", self._ready),
            Route("/v1/loads", self._loads),
            Route("/aginfer/drain", guard(self._drain), methods=["POST"]),
            *([Route("/server_info", self._server_info)] if self._gateway_url else []),
        ]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(self._follow_engine())
            if self._gateway_url:
                jobs.create_task(self._follow_fleet(self._gateway_url))

    async def _follow_engine(self) -> None:
        """An engine that is stopping exits whenever it idles, so its line is better served by the other replicas."""
        while True:
            await asyncio.sleep(READ_INTERVAL_S)
            if self._holding.engine_is_stopping:
                self._holding.empty(lambda ticket: ticket.is_from_gateway)

    async def _follow_fleet(self, gateway_url: str) -> None:
        async with httpx.AsyncClient(base_url=gateway_url, timeout=_TIMEOUT_S, trust_env=False) as client:
            while True:
                await asyncio.sleep(REVIEW_INTERVAL_S)
                self._holding.placement.review(await self._read_loads(client))

    async def _read_loads(self, client: httpx.AsyncClient) -> list[float]:
        """With none, nobody is moved."""
        try:
            reply = (await client.get("/loads")).raise_for_status()
            loads = msgspec.json.decode(reply.content, type=_Loads).loads
        # Under uvloop, httpx raises errors that are not its own, and no fault of the gateway's may end the daemon.
        except Exception as error:
            trouble = type(error).__name__
            if trouble != self._trouble:
                log.warning("gateway_loads_unavailable", cause=trouble, hint="check --gateway-url")
            self._trouble = trouble
            return []
        self._trouble = None
        return [load.utilization for load in loads]

    async def _ready(self, _: Request) -> Response:
        is_ready = self._health.engine_ready and not self._holding.is_draining
        return json_response({"ready": is_ready, "has_tenants": self._gateway.has_tenants}, 200 if is_ready else 503)

    async def _loads(self, request: Request) -> Response:
        self._gateway.on_asked_for_load(request.headers)
        is_leaving = self._holding.is_draining or self._holding.engine_is_stopping or self._loop.view is None
        report = _LEAVING if is_leaving else self._holding.placement.report()
        return json_response(_Loads([_Load.of(report)] if report else []))

    async def _server_info(self, _: Request) -> Response:
        """The gateway must learn the model's name, and has no key to ask /v1/models with."""
        try:
            reply = (await self._engine.get("/v1/models", timeout=_TIMEOUT_S)).raise_for_status()
            return json_response({"served_model_name": msgspec.json.decode(reply.content, type=_Models).data[0].id})
        except (httpx.HTTPError, msgspec.DecodeError):
            raise HTTPException(503, "the engine has not named its model") from None

    async def _drain(self, request: Request) -> Response:
        """It answers once the engine is no longer needed. The daemon exits when the engine has gone, or on SIGTERM."""
        if request.query_params or (await self._uploads.read(request, _MAX_BODY_BYTES)).strip() not in (b"", b"{}"):
            raise HTTPException(400, "this route stops the whole daemon, and takes no fields")
        self._begin_drain()
        await self._gateway.until_it_has_noticed()
        while self._loop.tracker.in_engine:
            await asyncio.sleep(READ_INTERVAL_S)
        return json_response({"drained": True})
