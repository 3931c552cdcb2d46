"""uvicorn's HTTP/1 connection, mended where it would misread an ordinary client."""

import asyncio
import functools
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from aginfer.proxy.headers import Headers


class ClientConnection(HttpToolsProtocol):
    _declined: Headers
    """The `Upgrade` fields of the request that is being parsed again without them."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._declined = []
        if self.client:
            # On `::` an IPv4 peer has a mapped address, which the checks for loopback do not know.
            self.client = self.client[0].removeprefix("::ffff:"), self.client[1]

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")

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
        self.headers += self._declined
        super().on_headers_complete()
        # Trailers would otherwise join the request's headers.
        self.headers, self._declined = [], []
        if self.scope["http_version"] == "1.0":
            self.cycle.send = functools.partial(_send_unchunked, self.cycle, self.cycle.send)  # type: ignore[method-assign]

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
