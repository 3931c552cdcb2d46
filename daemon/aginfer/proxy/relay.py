"""Carries one request to the engine, and its reply back, byte for byte and chunk by chunk."""

import asyncio
import contextlib
import string
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

import aiohttp
import structlog
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope

from aginfer.proxy.compression import reply_decoder
from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import RETRY_SOON
from aginfer.proxy.headers import encoded, forwarded, returned
from aginfer.proxy.pacer import Pacer
from aginfer.proxy.reply import Reply, ReplyReader
from aginfer.proxy.upstream import Upstream

log = structlog.get_logger()


class ReplyCut(Exception):
    """The engine's reply broke off. Ending the response normally would make it look complete."""


@dataclass(slots=True)
class Progress:
    """How far a request got. It is filled in on the way, so that it is right however the relaying ends."""

    on_first_token: Callable[[], None] = lambda: None
    added: Mapping[str, str] = field(default_factory=dict)
    """Headers of the daemon's, which go on both the request and its reply."""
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
        self._pacer = Pacer()

    async def forward(self, scope: Scope, body: bytes, client: Downstream, progress: Progress) -> None:
        """Cancelling it closes the connection, which stops the turn."""
        query = quote(scope["query_string"], safe=string.punctuation)
        target = quote(scope["path"]) + (query and f"?{query}")
        headers = forwarded(scope["headers"]) + encoded(progress.added)
        try:
            reply = await self._upstream.send(scope["method"], target, headers, body)
        except aiohttp.ClientError as error:
            detail = f"the engine did not answer ({type(error.__cause__ or error).__name__})"
            raise HTTPException(502, detail, RETRY_SOON) from None
        progress.status = reply.status
        try:
            with contextlib.closing(reply):
                # In a task of its own, each chunk resumes one coroutine and not the handler's whole stack.
                await asyncio.create_task(self._pump(reply, client, progress))
        except aiohttp.ClientError as error:
            log.warning("reply_cut", path=scope["path"], error=repr(error))
            raise ReplyCut from None
        await client.end()

    async def _pump(self, reply: aiohttp.ClientResponse, client: Downstream, progress: Progress) -> None:
        streamed = reply.headers.get("content-type", "").lower().startswith("text/event-stream")
        headers = returned([(name.lower(), value) for name, value in reply.raw_headers]) + encoded(progress.added)
        if streamed and "x-accel-buffering" not in reply.headers:
            headers.append((b"x-accel-buffering", b"no"))
        await client.begin(reply.status, headers)
        content, decode = reply.content, reply_decoder(reply.headers.get("content-encoding", ""))
        reader, awaits_first_token = ReplyReader(streamed), streamed
        try:
            while chunk := await content.readany():
                if delay := self._pacer.delay():
                    await delay
                    chunk += content.read_nowait()
                await client.write(chunk)
                reader.feed(chunk := decode(chunk))
                if awaits_first_token and not _is_preamble(chunk):
                    progress.on_first_token()
                    awaits_first_token = False
        finally:
            if reply.status == 200 and (reader.has_stopped or (content.at_eof() and not content.exception())):
                progress.outcome = reader.outcome()


def _is_preamble(chunk: bytes) -> bool:
    """The Messages and Responses APIs announce a reply before its prefill is done."""
    return chunk.startswith((b"event:", b":")) and b"delta" not in chunk
