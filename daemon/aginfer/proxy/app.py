"""Routes each request, and answers one that fails or is cut off.

Starlette's own application would do so in two middlewares, through which every chunk of every stream would pass.
"""

import asyncio
from collections.abc import Awaitable, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from aginfer.proxy.errors import RETRY_SOON, SHUTTING_DOWN, error_response
from aginfer.proxy.relay import ReplyCut


class App:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply_started = False

        def note_start(message: Message) -> Awaitable[None]:
            nonlocal reply_started
            reply_started = True
            return send(message)

        # Given an application, the router raises its 404 and 405 and does not answer them in plain text.
        scope["app"] = self
        try:
            await self._router(scope, receive, note_start)
            return
        except (ClientDisconnect, ReplyCut):
            return
        except HTTPException as error:
            refusal = error_response(Request(scope), error)
        except asyncio.CancelledError:
            # The server cancels what is still open when the drain runs out.
            refusal = error_response(Request(scope), HTTPException(503, SHUTTING_DOWN, RETRY_SOON))
        # Returning with a reply unfinished makes the server drop the connection.
        if not reply_started:
            await refusal(scope, receive, send)
