"""The daemon's own routes: probes, metrics, and control under /aginfer/."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
import structlog
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from aginfer.link.driver import Driver
from aginfer.link.reader import StateReader
from aginfer.protocol import TOKEN_HEADER, ApplyFailedEvent, Event, Thresholds, control_denial
from aginfer.proxy.body import Uploads
from aginfer.proxy.errors import json_response
from aginfer.proxy.identity import canonical_id
from aginfer.settings import Mode
from aginfer.status.health import Health
from aginfer.status.page.overview import overview
from aginfer.status.programs import describe
from aginfer.status.sizing import sizing
from aginfer.telemetry.metrics import Metrics

log = structlog.get_logger()
Handler = Callable[[Request], Awaitable[Response]]
T = TypeVar("T")

_MAX_BODY_BYTES = 1 << 20


class _AnyText(PathConvertor):
    """A path parameter that may hold line breaks too, as an id may."""

    regex = "(?s:.*)"


register_url_convertor("text", _AnyText())


class _ModeBody(msgspec.Struct):
    mode: Mode


class ControlRoutes:
    def __init__(
        self,
        token: str | None,
        driver: Driver,
        reader: StateReader,
        health: Health,
        metrics: Metrics,
        uploads: Uploads,
    ) -> None:
        self._token = token
        self._driver = driver
        self._loop = driver.loop
        self._reader = reader
        self._health = health
        self._metrics = metrics
        self._uploads = uploads

    def routes(self) -> list[Route]:
        guarded: list[tuple[str, list[str], Handler]] = [
            ("event", ["POST"], self._event),
            ("state", ["GET"], self._state),
            ("sizing", ["GET"], self._sizing),
            ("thresholds", ["GET", "PUT"], self._thresholds),
            ("mode", ["GET", "PUT"], self._mode),
            ("overview", ["GET"], self._overview),
            ("programs", ["GET"], self._programs),
            ("programs/{id:text}", ["DELETE"], self._end_program),
            ("abort_held", ["POST"], self._abort_held),
        ]
        return [
            Route("/health", self._health_probe),
            Route("/ready", self._ready_probe),
            Route("/metrics", self._metrics_page),
            *(Route(f"/aginfer/{path}", self.guard(handler), methods=methods) for path, methods, handler in guarded),
        ]

    def guard(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            peer = request.client.host if request.client else None
            if denial := control_denial(self._token, request.headers.get(TOKEN_HEADER), peer):
                raise HTTPException(401, denial)
            # A browser on this host is on loopback too, and sends a plain POST for any site without asking first.
            origin = request.headers.get("origin")
            if not self._token and origin and origin.partition("://")[2] != request.headers.get("host"):
                raise HTTPException(401, "control routes are closed to other origins")
            return await handler(request)

        return guarded

    async def _health_probe(self, _: Request) -> Response:
        return json_response(self._health.report())

    async def _ready_probe(self, _: Request) -> Response:
        ready = self._health.engine_ready
        return json_response({"ready": ready}, 200 if ready else 503)

    async def _metrics_page(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _event(self, request: Request) -> Response:
        event: Event = await self._decode(request, Event)  # type: ignore[arg-type]
        if isinstance(event, ApplyFailedEvent):
            self._metrics.migrations.labels("failed", event.reason).inc()
        self._metrics.webhook_events.labels(event.__struct_config__.tag).inc()
        self._reader.wake()
        return json_response({})

    async def _state(self, _: Request) -> Response:
        if self._reader.last_body is None:
            raise HTTPException(503, "the engine has not answered yet")
        return Response(self._reader.last_body, media_type="application/json")

    async def _sizing(self, _: Request) -> Response:
        if (view := self._loop.view) is None:
            raise HTTPException(503, "the engine is not answering")
        return json_response(sizing(self._loop, view.state))

    async def _thresholds(self, request: Request) -> Response:
        if request.method == "PUT":
            self._driver.set_thresholds(await self._decode(request, Thresholds))
            log.info("thresholds_replaced", **msgspec.structs.asdict(self._loop.policy.settings.thresholds))
        return json_response(self._loop.policy.settings.thresholds)

    async def _mode(self, request: Request) -> Response:
        if request.method == "PUT":
            self._loop.mode = (await self._decode(request, _ModeBody)).mode
            self._loop.wake()
            log.info("mode_changed", mode=self._loop.mode)
        return json_response(_ModeBody(self._loop.mode))

    async def _overview(self, _: Request) -> Response:
        return json_response(overview(self._loop, time.monotonic()))

    async def _programs(self, _: Request) -> Response:
        now = time.monotonic()
        return json_response({"programs": [describe(p, self._loop, now) for p in self._loop.tracker.programs.values()]})

    async def _end_program(self, request: Request) -> Response:
        # The decoded path has lost any bytes that are not UTF-8. The id in it is an encoded name, or a plain one.
        given = unquote_to_bytes(request.scope["raw_path"]).partition(b"/programs/")[2]
        program_id = canonical_id(unquote_to_bytes(given))
        if not self._loop.end_program(program_id):
            raise HTTPException(404, "no such program")
        return json_response({"ended": program_id})

    async def _abort_held(self, _: Request) -> Response:
        return json_response({"aborted": self._loop.dismiss_held("aborted")})

    async def _decode(self, request: Request, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(await self._uploads.read(request, _MAX_BODY_BYTES), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise HTTPException(400, str(error)) from None
