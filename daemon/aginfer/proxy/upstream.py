"""Sends requests to the engine, never twice, on connections that it keeps for a short while."""

import asyncio
import base64
import functools
import re
import ssl

from yarl import URL

from aginfer.proxy.connection import Connection, Headers
from aginfer.proxy.pacer import Pacer

_CONNECT_S = 10.0
_KEEP_ALIVE_S = 2.0
"""SGLang closes a connection that idles for 5 s, and a request that met that close could not be sent again."""
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class UnfitHeader(Exception):
    """The engine could read it as more than one header."""


class Upstream:
    def __init__(self, engine_url: str) -> None:
        url = URL(engine_url)
        self._host, self._port = url.raw_host or "", url.port or 0
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._prefix = url.raw_path.rstrip("/")
        self._authority = str(url.origin()).partition("://")[2].encode()
        login = f"{url.user or ''}:{url.password or ''}"
        self._login = base64.b64encode(login.encode()) if login != ":" else None
        self._new_connection = functools.partial(Connection, Pacer())
        self._idle: dict[Connection, asyncio.TimerHandle] = {}

    async def send(self, method: str, target: str, headers: Headers, body: bytes) -> Connection:
        """Raises UnfitHeader or OSError. The reply is read from the connection, which must then be released."""
        head = self._head(method, target, headers, len(body))
        connection = self._take_idle() or await self._connect()
        connection.send(head, body)
        return connection

    def release(self, connection: Connection) -> None:
        if connection.is_reusable:
            self._idle[connection] = asyncio.get_running_loop().call_later(_KEEP_ALIVE_S, self._expire, connection)
        else:
            connection.close()

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _head(self, method: str, target: str, headers: Headers, size_bytes: int) -> bytes:
        lines = [f"{method} {self._prefix}{target} HTTP/1.1".encode(), b"host: " + self._authority]
        lines += map(b": ".join, headers)
        if self._login and all(name != b"authorization" for name, _ in headers):
            lines.append(b"authorization: Basic " + self._login)
        if size_bytes or method == "POST":
            lines.append(b"content-length: %d" % size_bytes)
        if _CONTROL_CHARACTER.search(b"".join(lines)):
            raise UnfitHeader
        return b"\r\n".join([*lines, b"", b""])

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection, expiry = self._idle.popitem()
            expiry.cancel()
            if connection.is_reusable:
                return connection
        return None

    def _expire(self, connection: Connection) -> None:
        del self._idle[connection]
        connection.close()

    async def _connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(_CONNECT_S):
            _, connection = await loop.create_connection(self._new_connection, self._host, self._port, ssl=self._tls)
        return connection
