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

from aginfer.protocol import PROGRAM_HEADER
from aginfer.proxy.background import Background
from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import RETRY_SOON
from aginfer.proxy.headers import encoded, forwarded
from aginfer.proxy.pacer import Pacer
from aginfer.proxy.pump import Pump
from aginfer.proxy.reply import Reply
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
    owner: str | None = None
    """Whose KV the engine is told that this is."""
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
        self.background = Background(upstream)

    async def forward(self, scope: Scope, body: bytes, client: Downstream, progress: Progress) -> None:
        """Cancelling it closes the connection, which stops the turn."""
        query = quote(scope["query_string"], safe=string.punctuation)
        target = quote(scope["path"]) + (query and f"?{query}")
        owner = {PROGRAM_HEADER: progress.owner} if progress.owner else {}
        headers = forwarded(scope["headers"]) + encoded({**progress.added, **owner})
        try:
            with client.waiting():
                reply = await self._upstream.send(scope["method"], target, headers, body)
            progress.status = reply.status
            with contextlib.closing(reply):
                pump = Pump(reply, client, self._pacer)
                try:
                    await pump.run(encoded(progress.added), progress.on_first_token)
                finally:
                    progress.outcome = pump.outcome()
        except aiohttp.ClientError as error:
            if progress.status is None or client.is_standing_in:
                detail = f"the engine did not answer ({type(error.__cause__ or error).__name__})"
                raise HTTPException(502, detail, RETRY_SOON) from None
            log.warning("reply_cut", path=scope["path"], error=repr(error))
            raise ReplyCut from None
        await client.end()
