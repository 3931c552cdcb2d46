"""Carries one request to the engine, and its reply back, byte for byte and chunk by chunk."""

import asyncio
import contextlib
import string
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

import aiohttp
import structlog
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send
from yarl import URL

from aginfer.protocol import PROGRAM_HEADER, TOKEN_HEADER
from aginfer.proxy.errors import RETRY_SOON
from aginfer.proxy.reply import Reply, ReplyReader

log = structlog.get_logger()

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"content-length", b"expect", TOKEN_HEADER.encode(), PROGRAM_HEADER.encode()}
_NOT_RETURNED = _HOP_BY_HOP | {b"date"}


class ReplyCut(Exception):
    """The engine's reply broke off. Ending the response normally would make it look complete."""


@dataclass(slots=True)
class Progress:
    """How far a request got. It is filled in on the way, so that it is right however the relaying ends."""

    on_first_token: Callable[[], None] = lambda: None
    status: int | None = None
    outcome: Reply | None = None
    """Set if the turn was served."""


@contextlib.asynccontextmanager
async def until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Stop the block, at whatever it awaits, when the client leaves. The request's body must have been read."""
    try:
        async with asyncio.timeout(None) as scope:

            async def watch() -> None:
                await receive()
                scope.reschedule(0)

            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not scope.expired():
            raise


class Relay:
    def __init__(self, engine_url: str) -> None:
        self._base = str(URL(engine_url)).rstrip("/")

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # SGLang closes a connection that idles for 5 s, and a generation must never be sent twice.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2.0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10.0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def forward(
        self, scope: Scope, body: bytes, send: Send, progress: Progress, added: Sequence[tuple[str, str]] = ()
    ) -> None:
        """Cancelling it closes the connection, which stops the turn. `added` headers go on the request and reply."""
        async with await self._request(scope, body, added) as reply:
            progress.status = reply.status
            streamed = reply.content_type == "text/event-stream"
            returned = [(name.lower(), value) for name, value in reply.raw_headers if name.lower() not in _NOT_RETURNED]
            returned += [(name.encode(), value.encode()) for name, value in added]
            if streamed and "x-accel-buffering" not in reply.headers:
                returned.append((b"x-accel-buffering", b"no"))
            await send({"type": "http.response.start", "status": reply.status, "headers": returned})
            reader, on_first_token = ReplyReader(streamed), progress.on_first_token if streamed else None
            try:
                # In a task of its own, each chunk resumes one coroutine and not the handler's whole stack.
                await asyncio.create_task(_pump(reply.content, send, reader, on_first_token))
            except aiohttp.ClientError as error:
                log.warning("reply_cut", path=scope["path"], error=repr(error))
                raise ReplyCut from None
            finally:
                if reply.status == 200 and (reader.has_stopped or reply.content.at_eof()):
                    progress.outcome = reader.outcome()
        await send({"type": "http.response.body"})

    async def _request(self, scope: Scope, body: bytes, added: Sequence[tuple[str, str]]) -> aiohttp.ClientResponse:
        query = quote(scope["query_string"], safe=string.punctuation)
        url = URL(self._base + quote(scope["path"]) + (query and f"?{query}"), encoded=True)
        headers = [(k.decode(), v.decode(errors="replace")) for k, v in scope["headers"] if k not in _NOT_FORWARDED]
        try:
            return await self._session.request(
                scope["method"], url, data=body or None, headers=[*headers, *added], allow_redirects=False
            )
        except aiohttp.ClientError as error:
            detail = f"the engine did not answer ({type(error).__name__})"
            raise HTTPException(502, detail, RETRY_SOON | dict(added)) from None
        except ValueError:
            raise HTTPException(400, "the request has a header that cannot be relayed") from None


async def _pump(
    source: aiohttp.StreamReader, send: Send, reader: ReplyReader, on_first_token: Callable[[], None] | None
) -> None:
    while chunk := await source.readany():
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        reader.feed(chunk)
        if on_first_token and not _is_preamble(chunk):
            on_first_token()
            on_first_token = None


def _is_preamble(chunk: bytes) -> bool:
    """The Messages and Responses APIs announce a reply before its prefill is done."""
    return chunk.startswith((b"event:", b":")) and b"delta" not in chunk
