"""Carries one request to the engine, and its reply back, byte for byte and chunk by chunk."""

import asyncio
import contextlib
import string
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

import structlog
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from aginfer.protocol import PROGRAM_HEADER, TOKEN_HEADER
from aginfer.proxy.connection import Connection, Headers
from aginfer.proxy.errors import RETRY_SOON
from aginfer.proxy.reply import Reply, ReplyReader
from aginfer.proxy.upstream import UnfitHeader, Upstream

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
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    async def forward(
        self, scope: Scope, body: bytes, send: Send, progress: Progress, added: Sequence[tuple[str, str]] = ()
    ) -> None:
        """Cancelling it closes the connection, which stops the turn. `added` headers go on the request and reply."""
        query = quote(scope["query_string"], safe=string.punctuation)
        target = quote(scope["path"]) + (query and f"?{query}")
        own = [(name.encode(), value.encode()) for name, value in added]
        forwarded = [header for header in scope["headers"] if header[0] not in _NOT_FORWARDED]
        try:
            connection = await self._upstream.send(scope["method"], target, forwarded + own, body)
            try:
                # In a task of its own, each chunk resumes one coroutine and not the handler's whole stack.
                await asyncio.create_task(_pump(connection, send, progress, own))
            finally:
                self._upstream.release(connection)
        except UnfitHeader:
            raise HTTPException(400, "the request has a header that cannot be relayed") from None
        except OSError as error:
            if progress.status is None:
                detail = f"the engine did not answer ({type(error).__name__})"
                raise HTTPException(502, detail, RETRY_SOON | dict(added)) from None
            log.warning("reply_cut", path=scope["path"], error=repr(error))
            raise ReplyCut from None
        await send({"type": "http.response.body"})


async def _pump(connection: Connection, send: Send, progress: Progress, own: Headers) -> None:
    progress.status, headers = await connection.read_head()
    named = dict(headers)
    streamed = named.get(b"content-type", b"").lower().startswith(b"text/event-stream")
    returned = [header for header in headers if header[0] not in _NOT_RETURNED] + own
    if streamed and b"x-accel-buffering" not in named:
        returned.append((b"x-accel-buffering", b"no"))
    await send({"type": "http.response.start", "status": progress.status, "headers": returned})
    reader, awaits_first_token = ReplyReader(streamed), streamed
    try:
        while chunk := await connection.read():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            reader.feed(chunk)
            if awaits_first_token and not _is_preamble(chunk):
                progress.on_first_token()
                awaits_first_token = False
    finally:
        if progress.status == 200 and (reader.has_stopped or connection.at_end):
            progress.outcome = reader.outcome()


def _is_preamble(chunk: bytes) -> bool:
    """The Messages and Responses APIs announce a reply before its prefill is done."""
    return chunk.startswith((b"event:", b":")) and b"delta" not in chunk
