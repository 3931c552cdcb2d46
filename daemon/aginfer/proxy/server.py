"""The daemon's HTTP server: its connections, the application that routes them, and the bodies that arrive."""

import asyncio
import functools
import io
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httptools
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import RETRY_SOON, SHUTTING_DOWN, ReplyCut
from aginfer.proxy.headers import Headers
from aginfer.proxy.request import MAX_BODY_BYTES, check_size

_MAX_HEAD_BYTES = 64 << 10
_MAX_HEADERS = 256
_MAX_PIPELINED = 64


class ClientConnection(HttpToolsProtocol):
    """uvicorn's HTTP/1 connection, mended where it would misread an ordinary client or keep what a stranger sends."""

    _declined: Headers
    """The `Upgrade` fields of the request that is being parsed again without them."""
    _head_bytes = 0
    """What has come since the last whole head or piece of a body."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._declined = []
        # This timer runs until a whole head has come, so sending little or nothing holds no connection.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        if self._head_bytes > _MAX_HEAD_BYTES or len(self.headers or ()) > _MAX_HEADERS:
            self.send_400_response("aginfer: the request's headers are too large.")
        elif len(self.pipeline) > _MAX_PIPELINED:
            self.transport.abort()

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to parse. No upgrade is made, but the parser skips the body of a request for one."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._declined = [header for header in self.headers if header[0] == b"upgrade"]
            if not self._declined:
                raise httptools.HttpParserError("CONNECT is not served") from None
            start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            fields = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([start, *fields, b"", data[upgrade.args[0] :]])
        return b""

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._unset_keepalive_if_required()
        self._head_bytes = 0
        self.headers += self._declined
        super().on_headers_complete()
        # Trailers would otherwise join the request's headers.
        self.headers, self._declined = [], []
        if self.scope["http_version"] == "1.0":
            self.cycle.send = functools.partial(_send_unchunked, self.cycle, self.cycle.send)  # type: ignore[method-assign]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            # The start of a body that was refused unread.
            self.cycle.body = bytearray()
        super().on_response_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


async def _send_unchunked(cycle: RequestResponseCycle, send: Callable[[Any], Awaitable[None]], message: Any) -> None:
    """HTTP/1.0 has no chunks, so a stream ends at the close. Until it is whole, any close is made a reset."""
    if message["type"] == "http.response.start":
        if all(name != b"content-length" for name, _ in message["headers"]):
            cycle.chunked_encoding = False
        _reset_on_close(cycle.transport, True)
    else:
        cycle.expected_content_length = len(message.get("body", b""))
        if not message.get("more_body"):
            _reset_on_close(cycle.transport, False)
    await send(message)


def _reset_on_close(transport: asyncio.Transport, resets: bool) -> None:
    if not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


class App:
    """Routes each request, and answers one that fails or is cut off.

    Starlette's own application would do so in two middlewares, through which every chunk of every stream would pass.
    """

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


@dataclass(eq=False, slots=True)
class _Upload:
    deadline: asyncio.Timeout
    content: io.BytesIO = field(default_factory=io.BytesIO)


class Uploads:
    """The bodies that are still arriving. Past the cap the largest is dropped, so stalled ones lock nobody out."""

    def __init__(self, max_bytes: int, timeout_s: float) -> None:
        self._max_bytes = max_bytes
        self._timeout_s = timeout_s
        self._open: set[_Upload] = set()
        self._size_bytes = 0

    async def read(self, request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        max_bytes = min(max_bytes, self._max_bytes)
        check_size(int(request.headers.get("content-length", "").lstrip("0") or 0), max_bytes)
        self._open.add(upload := _Upload(asyncio.timeout(self._timeout_s)))
        try:
            async with upload.deadline:
                # `request.stream()` would keep its latest chunk, uncounted, while it waits for the next.
                while self._add(upload, await request.receive(), max_bytes):
                    pass
            if upload in self._open:
                return upload.content.getvalue()
        except TimeoutError:
            if upload in self._open:
                detail = f"the request body did not arrive within {self._timeout_s:g} s"
                raise HTTPException(408, detail, {"connection": "close"}) from None
        finally:
            self._drop(upload)
        raise HTTPException(429, "too many large request bodies are arriving at once", RETRY_SOON)

    def _add(self, upload: _Upload, message: Message, max_bytes: int) -> bool:
        """Returns whether to read on."""
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if upload not in self._open:
            return False
        chunk = message.get("body", b"")
        check_size(upload.content.tell() + len(chunk), max_bytes)
        self._size_bytes += upload.content.write(chunk)
        while self._size_bytes > self._max_bytes:
            self._drop(largest := max(self._open, key=lambda each: each.content.tell()))
            if not largest.deadline.expired():
                largest.deadline.reschedule(0)
        return bool(message.get("more_body"))

    def _drop(self, upload: _Upload) -> None:
        if upload in self._open:
            self._open.remove(upload)
            self._size_bytes -= upload.content.tell()
            upload.content.close()
