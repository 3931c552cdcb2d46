"""Sends requests to the engine, never twice, on connections that it keeps for a short while."""

import asyncio
import functools
import ssl
from typing import cast

import aiohttp
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from aginfer.proxy.headers import Headers

_CONNECT_S = 10.0
_KEEP_ALIVE_S = 2.0
"""SGLang closes a connection that idles for 5 s, and a request that met that close could not be sent again."""
_MAX_UNREAD_BYTES = 64 << 10
_MAX_HEADER_BYTES = 64 << 10


class Upstream:
    """It must be made while the event loop runs."""

    def __init__(self, engine_url: str) -> None:
        url = URL(engine_url)
        self._base = str(url.origin()) + url.raw_path.rstrip("/")
        self._login = (url.user or url.password) and aiohttp.encode_basic_auth(url.user or "", url.password or "")
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=ssl.create_default_context())
        connector._factory = functools.partial(_Connection, asyncio.get_running_loop())  # type: ignore[assignment]
        self._session = aiohttp.ClientSession(
            connector=connector,
            middlewares=[_never_retried],
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["accept", "accept-encoding", "content-type", "user-agent"],
            auto_decompress=False,
            read_bufsize=_MAX_UNREAD_BYTES // 2,
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def send(self, method: str, target: str, headers: Headers, body: bytes) -> aiohttp.ClientResponse:
        """Returns once the reply's head has come, or raises aiohttp.ClientError. The reply must be closed."""
        fields = [(name.decode(), _text(value)) for name, value in headers]
        if self._login and all(name != "authorization" for name, _ in fields):
            fields.append(("authorization", self._login))
        url = URL(self._base + target, encoded=True)
        return await self._session.request(method, url, headers=fields, data=body or None, allow_redirects=False)

    async def aclose(self) -> None:
        await self._session.close()


def _text(value: bytes) -> str:
    """aiohttp writes only UTF-8, so a value in Latin-1 keeps its letters and not its bytes."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


async def _never_retried(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """On these two errors aiohttp would send a GET or a PUT again, and `PUT /generate` is a turn."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(repr(error)) from error


class _Connection(ResponseHandler):
    """aiohttp's connection, mended where it would lose the end of a whole reply, or miss that one was cut."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if transport.get_extra_info("sslcontext"):
            # A paused TLS transport drops what it still holds when it sees the close. Now it stops short of that.
            transport.set_read_buffer_limits(high=1)  # type: ignore[attr-defined]

    def pause_reading(self) -> None:
        """The parser goes on to the end of what was read, since it too would drop the rest at a close."""
        self._reading_paused = True
        self._pause_transport_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._reading_paused:
            super().resume_reading(resume_parser=False)

    def eof_received(self) -> None:
        """The transport would wait to send the rest of a body that the engine will never read."""
        transport = cast(asyncio.Transport, self.transport)
        if transport and transport.get_write_buffer_size():
            transport.abort()

    def close(self) -> None:
        """Nor is the rest of a body sent for a client that has left."""
        self.abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        """A reset must not end a reply that has no length, nor bad framing leave its reader waiting."""
        if (fault := exc or self.exception()) and self._payload and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError(repr(fault)))
        super().connection_lost(exc)
