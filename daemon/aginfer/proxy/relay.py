"""Carries one request to the engine, and its reply back, chunk by chunk."""

import asyncio
import contextlib
import re
import string
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

import aiohttp
import structlog
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope

from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import RETRY_SOON, ReplyCut, engine_error
from aginfer.proxy.headers import Headers, encoded, forwarded, returned
from aginfer.proxy.isolation import Untagger
from aginfer.proxy.reply import Reply, ReplyReader, reply_decoder
from aginfer.proxy.upstream import Upstream

log = structlog.get_logger()
_DELTA_EVENT = re.compile(rb"^event: ?\S*delta", re.MULTILINE)
_STREAMS_PER_ROUND = 32
_POLL_S = 0.5
_ABOUT_THE_BODY = (b"content-", b"accept-encoding", b"x-body-compressed")


@dataclass(slots=True)
class Progress:
    """How far a request got. It is filled in on the way, so that it is right however the relaying ends."""

    on_first_token: Callable[[], None] = lambda: None
    on_whole: Callable[[], None] = lambda: None
    """A stream is whole at its last event. Its client may then send the next turn, before the engine has closed it."""
    added: Mapping[str, str] = field(default_factory=dict)
    """Headers of the daemon's, which go on both the request and its reply."""
    to_engine: dict[str, str] = field(default_factory=dict)
    """Those that go on the request alone."""
    tag: str = ""
    """What the request's ids have gained, and its reply must lose."""
    status: int | None = None
    outcome: Reply | None = None
    """Set if the turn was served."""
    events: int = 0
    """Of a stream, served or not."""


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
        headers = forwarded(scope["headers"]) + encoded({**progress.added, **progress.to_engine})
        if progress.tag:
            headers = [header for header in headers if header[0] != b"accept-encoding"]
        try:
            with client.waiting():
                reply = await self._upstream.send(scope["method"], target, headers, body)
            progress.status = reply.status
            with contextlib.closing(reply):
                pump = Pump(reply, client, self._pacer, progress.tag)
                try:
                    await pump.run(encoded(progress.added), progress.on_first_token)
                finally:
                    progress.outcome, progress.events = pump.outcome(), pump.events
                if pump.is_whole:
                    progress.on_whole()
                    await pump.run_out()
        except aiohttp.ClientError as error:
            if progress.status is None or client.is_standing_in:
                detail = f"the engine did not answer ({type(error.__cause__ or error).__name__})"
                raise HTTPException(502, detail, RETRY_SOON) from None
            log.warning("reply_cut", path=scope["path"], error=repr(error))
            raise ReplyCut from None
        await client.end()


class Pacer:
    """Keeps each round of the event loop short, however many streams have something to write.

    The engine writes to all of its streams at each step. Were they all served in one round, a probe or a new request
    would wait that long at each of its own steps. A stream that waits here gathers its events, and writes them at once.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._served = 0

    def delay(self) -> asyncio.Future[None] | None:
        """What to wait for, if this round is full. With no timer, a stream waits only for earlier ones' work."""
        if not self._served:
            self._loop.call_soon(self._next_round)
        if self._served < _STREAMS_PER_ROUND:
            self._served += 1
            return None
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def _next_round(self) -> None:
        self._served = min(len(self._waiters), _STREAMS_PER_ROUND)
        for _ in range(self._served):
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
        if self._served:
            self._loop.call_soon(self._next_round)


class Pump:
    """Moves one reply from the engine to its client, and reads it on the way."""

    def __init__(self, reply: aiohttp.ClientResponse, client: Downstream, pacer: Pacer, tag: str) -> None:
        self._reply = reply
        self._client = client
        self._pacer = pacer
        self._is_stream = reply.headers.get("content-type", "").lower().startswith("text/event-stream")
        self._is_late = client.is_standing_in
        """The client already has the daemon's head, which says 200 and names no encoding."""
        self._decode = reply_decoder(reply.headers.get("content-encoding", ""))
        self._untagger = Untagger(tag) if tag else None
        self._reader = ReplyReader(self._is_stream)
        self.is_whole = False

    async def run(self, added: Headers, on_first_token: Callable[[], None]) -> None:
        """To the reply's end, or to a stream's last event. Raises aiohttp.ClientError if it breaks off."""
        if not self._is_late:
            await self._client.begin(self._reply.status, self._head() + added)
        elif self._reply.status != 200 or not self._is_stream:
            await self._fail_late()
            return
        if self._is_stream and await self._until_first_token():
            on_first_token()
        # A task takes a round of the loop, in which a client that has the last event could be back.
        if not self._reader.is_done:
            await asyncio.create_task(self._until_end())
        if self._client.is_standing_in:
            raise HTTPException(502, "the engine's stream held nothing that could be read")
        self.is_whole = True

    async def _until_end(self) -> None:
        """In a task of its own, each chunk resumes one coroutine and not the handler's whole stack."""
        while not self._reader.is_done and (chunk := await self._reply.content.readany()):
            await self._pass(chunk)

    async def run_out(self) -> None:
        """Whatever follows a stream's last event."""
        while chunk := await self._reply.content.readany():
            await self._pass(chunk)
        if self._untagger and self._untagger.withheld:
            await self._client.write(self._untagger.withheld)

    @property
    def events(self) -> int:
        return self._reader.events

    def outcome(self) -> Reply | None:
        """None unless the turn was served."""
        has_ended = self.is_whole or self._reader.has_stopped
        return self._reader.outcome() if self._reply.status == 200 and has_ended else None

    def _head(self) -> Headers:
        headers = returned([(name.lower(), value) for name, value in self._reply.raw_headers])
        if self._untagger:
            headers = [header for header in headers if header[0] not in (b"content-length", b"content-encoding")]
        if self._is_stream and "x-accel-buffering" not in self._reply.headers:
            headers.append((b"x-accel-buffering", b"no"))
        return headers

    async def _until_first_token(self) -> bool:
        """SGLang may send a head, and announce a reply in named events, while the turn is still in its queue."""
        fixed = any(name in self._reply.headers for name in ("content-encoding", "content-length"))
        tail = b"\n\n"
        while not self._reader.is_done:
            is_between_events = tail.endswith((b"\n\n", b"\r\n\r\n"))
            # A reply can end before its first token, and a client may take the last event for its outcome.
            is_over = self._reader.has_stopped or self._reader.error is not None
            with self._client.waiting(is_between_events and not is_over and (self._is_late or not fixed)):
                chunk = await self._reply.content.readany()
            if not chunk:
                return False
            if plain := await self._pass(chunk):
                self._client.is_standing_in, tail = False, (tail + plain[-4:])[-4:]
                self._client.is_announced |= plain.startswith(b"event:")
                if _DELTA_EVENT.search(plain) or (is_between_events and not plain.startswith((b"event:", b":"))):
                    return True
        return False

    async def _pass(self, chunk: bytes) -> bytes:
        if delay := self._pacer.delay():
            await delay
            chunk += self._reply.content.read_nowait()
        plain = self._decode(chunk)
        await self._client.write(self._untagger.feed(plain) if self._untagger else plain if self._is_late else chunk)
        self._reader.feed(plain)
        return plain

    async def _fail_late(self) -> None:
        if (status := self._reply.status) < 400:
            raise HTTPException(502, f"the engine answered {status}, and not with a stream")
        with self._client.waiting():
            body = self._decode(await self._reply.read())
        body = self._untagger.feed(body) + self._untagger.withheld if self._untagger else body
        await self._client.write_failure(status, engine_error(status, body))


class Background:
    """Follows a response made with `background: true`, which the engine goes on with after it has answered "queued"."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._followed: dict[str, tuple[asyncio.Task[None], Callable[[Reply | None], None]]] = {}

    def follow(self, response_id: str, headers: Headers, on_end: Callable[[Reply | None], None]) -> None:
        """`on_end` is called once, with None if the response failed, was cancelled or is lost."""
        # A client may choose the id, and so use one twice.
        self._end(response_id, None)
        headers = [header for header in forwarded(headers) if not header[0].startswith(_ABOUT_THE_BODY)]
        self._followed[response_id] = asyncio.create_task(self._poll(response_id, headers)), on_end

    def note(self, reply: Reply | None) -> None:
        """A client that sees the end first must not find its turn still open when it sends the next."""
        if reply and not reply.is_pending:
            self._end(reply.response_id, reply)

    async def _poll(self, response_id: str, headers: Headers) -> None:
        reply: Reply | None = Reply(is_pending=True)
        while reply and reply.is_pending:
            await asyncio.sleep(_POLL_S)
            reply = await self._fetch(response_id, headers)
        self._end(response_id, reply)

    async def _fetch(self, response_id: str, headers: Headers) -> Reply | None:
        reader = ReplyReader(streamed=False)
        with contextlib.suppress(aiohttp.ClientError):
            answer = await self._upstream.send("GET", f"/v1/responses/{quote(response_id, safe='')}", headers, b"")
            with contextlib.closing(answer):
                async for chunk in answer.content.iter_any():
                    reader.feed(chunk)
            return reader.outcome() if answer.status == 200 else None
        return None

    def _end(self, response_id: str, reply: Reply | None) -> None:
        if followed := self._followed.pop(response_id, None):
            polling, on_end = followed
            polling.cancel()
            on_end(reply)
