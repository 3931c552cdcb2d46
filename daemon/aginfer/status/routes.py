"""The daemon's own routes: health, metrics, and control under /aginfer/."""

import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
import structlog
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from aginfer.control_token import DENIAL, is_valid
from aginfer.link.driver import Driver
from aginfer.link.reader import StateReader
from aginfer.protocol import TOKEN_HEADER, ApplyFailedEvent, Event, Thresholds
from aginfer.proxy.errors import json_response
from aginfer.proxy.naming import canonical_id
from aginfer.proxy.server import Uploads
from aginfer.scheduler.programs import TrafficClass
from aginfer.settings import Mode
from aginfer.status.health import Health
from aginfer.status.metrics import Metrics
from aginfer.status.programs import listing, overview
from aginfer.status.sizing import sizing

log = structlog.get_logger()
Handler = Callable[[Request], Awaitable[Response]]
_Action = Callable[[Request, Any], Awaitable[Response]]
T = TypeVar("T")

_MAX_BODY_BYTES = 1 << 20


class _AnyText(PathConvertor):
    """A path parameter that may hold line breaks too, as an id may."""

    regex = "(?s:.*)"


register_url_convertor("text", _AnyText())


class _Fields(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The body of an operator's request. To ignore a field, such as a filter, would be to do what was not asked."""


class _ModeFields(_Fields, frozen=True):
    mode: Mode


class _AbortFields(_Fields, frozen=True):
    class_name: str | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="class")


class _ThresholdFields(Thresholds, frozen=True, forbid_unknown_fields=True):
    pass


class ControlRoutes:
    def __init__(
        self,
        token: str,
        driver: Driver,
        reader: StateReader,
        health: Health,
        metrics: Metrics,
        uploads: Uploads,
        classes: Callable[[], Iterable[TrafficClass]],
    ) -> None:
        self._token = token
        self._driver = driver
        self._loop = driver.loop
        self._reader = reader
        self._health = health
        self._metrics = metrics
        self._uploads = uploads
        self._classes = classes

    def routes(self) -> list[Route]:
        for_operators: list[tuple[str, str, type, _Action]] = [
            ("GET", "state", _Fields, self._state),
            ("GET", "sizing", _Fields, self._sizing),
            ("GET", "thresholds", _Fields, self._thresholds),
            ("PUT", "thresholds", _ThresholdFields, self._put_thresholds),
            ("GET", "mode", _Fields, self._mode),
            ("PUT", "mode", _ModeFields, self._put_mode),
            ("GET", "overview", _Fields, self._overview),
            ("GET", "programs", _Fields, self._programs),
            ("DELETE", "programs/{id:text}", _Fields, self._end_program),
            ("POST", "abort_held", _AbortFields, self._abort_held),
        ]
        return [
            Route("/health", self._health_probe),
            Route("/metrics", self._metrics_page),
            Route("/aginfer/event", self.guard(self._event), methods=["POST"]),
            *(
                Route(f"/aginfer/{path}", self.guard(partial(self._act, kind, action)), methods=[method])
                for method, path, kind, action in for_operators
            ),
        ]

    def guard(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            if not is_valid(request.headers.get(TOKEN_HEADER), self._token):
                raise HTTPException(401, DENIAL)
            return await handler(request)

        return guarded

    async def _health_probe(self, _: Request) -> Response:
        return json_response(self._health.report())

    async def _metrics_page(self, _: Request) -> Response:
        return Response(await self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def _event(self, request: Request) -> Response:
        event: Event = await self._decode(request, Event)  # type: ignore[arg-type]
        if isinstance(event, ApplyFailedEvent):
            self._metrics.migrations.labels("failed", event.reason).inc()
        self._metrics.webhook_events.labels(event.__struct_config__.tag).inc()
        self._reader.wake()
        return json_response({})

    async def _act(self, kind: type, action: _Action, request: Request) -> Response:
        if request.query_params:
            raise HTTPException(400, "this route takes no query. Fields go in a JSON body")
        return await action(request, await self._decode(request, kind))

    async def _state(self, *_: object) -> Response:
        if self._reader.last_body is None:
            raise HTTPException(503, "the engine has not answered yet")
        return Response(self._reader.last_body, media_type="application/json")

    async def _sizing(self, *_: object) -> Response:
        if (view := self._loop.view) is None:
            raise HTTPException(503, "the engine is not answering")
        return json_response(sizing(self._loop, view, self._classes()))

    async def _thresholds(self, *_: object) -> Response:
        return json_response(self._loop.policy.settings.thresholds)

    async def _put_thresholds(self, _: Request, fields: _ThresholdFields) -> Response:
        values = msgspec.structs.asdict(fields)
        self._driver.set_thresholds(Thresholds(**values))
        log.info("thresholds_replaced", **values)
        return await self._thresholds()

    async def _mode(self, *_: object) -> Response:
        return json_response(_ModeFields(self._loop.mode))

    async def _put_mode(self, _: Request, fields: _ModeFields) -> Response:
        self._loop.mode = fields.mode
        self._loop.wake()
        log.info("mode_changed", mode=fields.mode)
        return await self._mode()

    async def _overview(self, *_: object) -> Response:
        return json_response(overview(self._loop, self._metrics.reuse, time.monotonic()))

    async def _programs(self, *_: object) -> Response:
        return json_response({"programs": await listing(self._loop, time.monotonic)})

    async def _end_program(self, request: Request, _: _Fields) -> Response:
        # The decoded path has lost any bytes that are not UTF-8. The id in it is an encoded name, or a plain one.
        given = unquote_to_bytes(request.scope["raw_path"]).partition(b"/programs/")[2]
        program_id = canonical_id(unquote_to_bytes(given))
        if not self._loop.end_program(program_id):
            raise HTTPException(404, "no such program")
        return json_response({"ended": program_id})

    async def _abort_held(self, _: Request, fields: _AbortFields) -> Response:
        if (name := fields.class_name) is msgspec.UNSET:
            return json_response({"aborted": self._loop.dismiss_held("aborted")})
        aborted = self._loop.dismiss_held("aborted", lambda turn: turn.terms.traffic_class.name == name)
        # A class that a reload has removed may still have had held turns.
        if not aborted and name not in (names := [each.name for each in self._classes()]):
            raise HTTPException(400, f"there is no class {name!r}. The classes are {', '.join(names)}")
        return json_response({"aborted": aborted})

    async def _decode(self, request: Request, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(await self._uploads.read(request, _MAX_BODY_BYTES) or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise HTTPException(400, str(error)) from None
