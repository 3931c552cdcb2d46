"""Follows a response made with `background: true`, which the engine goes on with after it has answered "queued"."""

import asyncio
import contextlib
from collections.abc import Callable
from urllib.parse import quote

import aiohttp

from aginfer.proxy.headers import Headers, forwarded
from aginfer.proxy.reply import Reply, ReplyReader
from aginfer.proxy.upstream import Upstream

_POLL_S = 0.5
_ABOUT_THE_BODY = (b"content-", b"accept-encoding", b"x-body-compressed")


class Background:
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
