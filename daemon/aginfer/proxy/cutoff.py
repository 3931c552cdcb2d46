"""What becomes of the requests that are still open when the drain runs out."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aginfer.proxy.errors import RETRY_SOON, render_error

SHUTTING_DOWN = "the daemon is shutting down"


class Cutoff:
    """The server cancels such a request, and would answer it with a bare 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply_started = False

        async def note_start(message: Message) -> None:
            nonlocal reply_started
            reply_started = True
            await send(message)

        try:
            await self._app(scope, receive, note_start)
        except asyncio.CancelledError:
            # Returning with a reply unfinished makes the server drop the connection.
            if not reply_started:
                refusal = await render_error(Request(scope), HTTPException(503, SHUTTING_DOWN, RETRY_SOON))
                await refusal(scope, receive, send)
