"""Routes each request, and answers one that fails or is cut off.

Starlette's own application would do so in two middlewares, through which every chunk of every stream would pass.
"""

import asyncio
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import RETRY_SOON, SHUTTING_DOWN
from aginfer.proxy.relay import ReplyCut


class App:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._router = Router(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        client = scope["downstream"] = Downstream(request, send)
        # Given an application, the router raises its 404 and 405 and does not answer them in plain text.
        scope["app"] = self
        try:
            if request.method == "GET" and "websocket" in request.headers.get("upgrade", "").lower():
                # On this status Codex turns to HTTP at once.
                raise HTTPException(426, "WebSockets are not served: use HTTP", {"upgrade": "HTTP/1.1"})
            await self._router(scope, receive, client.send)
        except (ClientDisconnect, ReplyCut):
            return
        except HTTPException as error:
            await client.refuse(error)
        except asyncio.CancelledError:
            # The server cancels what is still open when the drain runs out.
            await client.refuse(HTTPException(503, SHUTTING_DOWN, RETRY_SOON))
