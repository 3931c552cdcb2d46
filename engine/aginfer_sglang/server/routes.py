"""The /aginfer/ routes, added to SGLang's own application."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from aginfer.protocol import TOKEN_HEADER, HintsRequest, MarksRequest, MigrateRequest, Thresholds, control_denial
from aginfer_sglang.server.control import Control
from aginfer_sglang.server.link import Link
from aginfer_sglang.server.notifier import Notifier


def mount(app: Starlette, link: Link) -> Control:
    token = os.environ.get("AGINFER_TOKEN")
    notifier = Notifier(os.environ["AGINFER_NOTIFY_URL"], token)
    control = Control(link, notifier)

    def route(method: str, name: str, handle: Callable[[Any], Awaitable[object]], body_type: Any = None) -> None:
        async def endpoint(request: Request) -> Response:
            if denial := control_denial(
                token, request.headers.get(TOKEN_HEADER), request.client and request.client.host
            ):
                return _json({"error": denial}, 401)
            try:
                body = body_type and msgspec.json.decode(await request.body(), type=body_type)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                return _json({"error": str(error)}, 400)
            except ClientDisconnect:
                return _json({"error": "the caller left before its request was whole"}, 400)
            return _json(await handle(body) or {})

        app.router.routes.append(Route(f"/aginfer/{name}", endpoint, methods=[method]))

    async def thresholds(replacement: Thresholds | None) -> Thresholds:
        control.thresholds = replacement or control.thresholds
        return control.thresholds

    route("GET", "state", lambda _: control.state())
    route("POST", "migrate", control.migrate, MigrateRequest)
    route("PUT", "hints", lambda body: control.put_hints(body.hints), HintsRequest)
    route("PUT", "program_paused", lambda body: control.put_marks(body.programs), MarksRequest)
    route("GET", "thresholds", thresholds)
    route("PUT", "thresholds", thresholds, Thresholds)

    stock_lifespan = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[Any]:
        async with stock_lifespan(app) as state, asyncio.TaskGroup() as group:
            tasks = [group.create_task(control.watch()), group.create_task(notifier.run())]
            yield state
            for task in tasks:
                task.cancel()

    app.router.lifespan_context = lifespan
    return control


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
