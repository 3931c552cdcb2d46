"""The /aginfer/ routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from aginfer.control_token import DENIAL, is_valid
from aginfer.protocol import TOKEN_HEADER, HintsRequest, MarksRequest, MigrateRequest, Thresholds
from aginfer_sglang.server.control import Control

_PREFIX = "/aginfer/"
_STOPPING_PATIENCE_S = 3.0
"""A stopping SGLang ends its schedulers, and then waits for every open call. None may wait for them for ever."""


def routes(control: Control, token: str) -> list[Route]:
    def route(method: str, name: str, handle: Callable[[Any], Awaitable[object]], body_type: Any = None) -> Route:
        async def endpoint(request: Request) -> Response:
            if not is_valid(request.headers.get(TOKEN_HEADER), token):
                return _json({"error": DENIAL}, 401)
            try:
                body = body_type and msgspec.json.decode(await request.body(), type=body_type)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                return _json({"error": str(error)}, 400)
            except ClientDisconnect:
                return _json({"error": "the caller left before its request was whole"}, 400)
            try:
                async with asyncio.timeout(_STOPPING_PATIENCE_S if control.is_stopping else None):
                    return _json(await handle(body) or {})
            except TimeoutError:
                return _json({"error": "the engine is stopping"}, 503)

        return Route(_PREFIX + name, endpoint, methods=[method])

    return [
        route("GET", "state", lambda _: control.state()),
        route("POST", "migrate", control.migrate, MigrateRequest),
        route("PUT", "hints", lambda body: control.put_hints(body.hints), HintsRequest),
        route("PUT", "program_paused", lambda body: control.put_marks(body.marks), MarksRequest),
        route("GET", "thresholds", lambda _: control.thresholds()),
        route("PUT", "thresholds", control.put_thresholds, Thresholds),
    ]


def is_worth_logging(access: logging.LogRecord) -> bool:
    """For uvicorn's access log, which the daemon's polls would fill. One that fails is still logged."""
    match access.args:
        case (_client, _method, str(path), _version, 200):
            return not path.startswith(_PREFIX)
    return True


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
