"""uvicorn's HTTP/1 connection, mended where it would misread an ordinary client or keep what a stranger sends."""

import asyncio
import functools
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from aginfer.proxy.headers import Headers

_MAX_HEAD_BYTES = 64 << 10
_MAX_HEADERS = 256
_MAX_PIPELINED = 64


class ClientConnection(HttpToolsProtocol):
    _declined: Headers
    """The `Upgrade` fields of the request that is being parsed again without them."""
    _head_bytes = 0
    """What has come since the last whole head or piece of a body."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._declined = []
        # This timer runs until a whole head has come, so sending little or nothing holds no connection.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        if self.client:
            # On `::` an IPv4 peer has a mapped address, which the checks for loopback do not know.
            self.client = self.client[0].removeprefix("::ffff:"), self.client[1]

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
