"""The way back to one request's client."""

from collections.abc import Awaitable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from aginfer.proxy.errors import error_response
from aginfer.proxy.headers import Headers, encoded


class Downstream:
    def __init__(self, request: Request, send: Send) -> None:
        self._request = request
        self._send = send
        self.has_begun = False
        self.own_headers: dict[str, str] = {}
        """For a reply that the daemon begins in the engine's place."""

    def send(self, message: Message) -> Awaitable[None]:
        """For handlers that answer with a Response."""
        self.has_begun = True
        return self._send(message)

    async def begin(self, status: int, headers: Headers) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self.has_begun = True

    def write(self, chunk: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def end(self, chunk: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": chunk})

    async def answer(self, response: Response) -> None:
        await self.begin(response.status_code, response.raw_headers + encoded(self.own_headers))
        await self.end(bytes(response.body))

    async def refuse(self, error: HTTPException) -> None:
        """A reply that has begun is left unfinished, which makes the server drop the connection."""
        if not self.has_begun:
            await self.answer(error_response(self._request, error))
