"""One HTTP/1.1 connection to the engine. It reads a reply only as fast as that is taken from it."""

import asyncio
from typing import cast

import httptools

from aginfer.proxy.pacer import Pacer

Headers = list[tuple[bytes, bytes]]

_MAX_UNREAD_BYTES = 64 << 10


class Connection(asyncio.Protocol):
    """Each exchange is `send`, `read_head`, then `read` until it gives nothing. A broken one raises OSError."""

    _transport: asyncio.Transport

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._fault = ""
        self._unread = bytearray()
        self._headers: Headers = []
        self._status = 0
        self._is_due = False
        """Whether any of a reply has yet to come."""
        self._wants_body = self._keeps_alive = self._ends_at_close = False

    def send(self, head: bytes, body: bytes) -> None:
        self._headers, self._status, self._is_due = [], 0, True
        self._wants_body = not head.startswith(b"HEAD ")
        self._keeps_alive = self._ends_at_close = False
        if not self._transport.is_closing():
            self._transport.writelines((head, body))

    async def read_head(self) -> tuple[int, Headers]:
        """The status, and the headers with their names in lower case."""
        while not self._status:
            await self._more()
        return self._status, self._headers

    async def read(self) -> bytes:
        """All of the body that has come since the last call."""
        while self._is_due and not self._unread:
            await self._more()
        chunk = bytes(self._unread)
        self._unread.clear()
        if len(chunk) > _MAX_UNREAD_BYTES:
            self._transport.resume_reading()
        return chunk

    @property
    def at_end(self) -> bool:
        return not self._is_due and not self._unread

    @property
    def is_reusable(self) -> bool:
        # An engine that refuses a request may answer before it has taken the body.
        is_idle = self.at_end and not self._transport.is_closing() and not self._transport.get_write_buffer_size()
        return is_idle and self._keeps_alive

    def close(self) -> None:
        self._transport.abort()

    def _more(self) -> asyncio.Future[None]:
        if self._fault:
            raise ConnectionError(self._fault)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter:
            self._pacer.wake(self._waiter)
            self._waiter = None

    # Called by the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fault = f"the reply is not valid HTTP: {error}"
            self.close()
        # A paused TLS transport drops what it still holds if the engine closes.
        if len(self._unread) > _MAX_UNREAD_BYTES and not self._transport.get_extra_info("sslcontext"):
            self._transport.pause_reading()
        self._wake()

    def eof_received(self) -> None:
        """The transport would wait to send the rest of a body that the engine will never read."""
        if self._transport.get_write_buffer_size():
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        if self._ends_at_close and not error and not self._fault:
            self._is_due = False
        self._fault = self._fault or (repr(error) if error else "the engine closed the connection")
        # The parser refers back to this object, which would otherwise wait for the collector.
        del self._parser
        self._wake()

    # Called by the parser

    def on_message_begin(self) -> None:
        if not self._is_due:
            raise ValueError("a reply to no request")

    def on_header(self, name: bytes, value: bytes) -> None:
        is_trailer = bool(self._status)
        if not is_trailer:
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            # An interim reply: the real one follows.
            self._headers.clear()
            return
        self._status = status
        self._ends_at_close = not any(name in (b"content-length", b"transfer-encoding") for name, _ in self._headers)
        # The parser cannot be told that a reply to HEAD has no body, so such a connection is not used again.
        self._keeps_alive = self._wants_body and self._parser.should_keep_alive()
        self._is_due = self._wants_body

    def on_body(self, piece: bytes) -> None:
        self._unread += piece

    def on_message_complete(self) -> None:
        self._is_due = not self._status
