"""Moves one reply from the engine to its client, and reads it on the way."""

import asyncio
import re
from collections.abc import Callable

import aiohttp
from starlette.exceptions import HTTPException

from aginfer.proxy.compression import reply_decoder
from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import engine_error
from aginfer.proxy.headers import Headers, returned
from aginfer.proxy.pacer import Pacer
from aginfer.proxy.reply import Reply, ReplyReader

_DELTA_EVENT = re.compile(rb"^event: ?\S*delta", re.MULTILINE)


class Pump:
    def __init__(self, reply: aiohttp.ClientResponse, client: Downstream, pacer: Pacer) -> None:
        self._reply = reply
        self._client = client
        self._pacer = pacer
        self._is_stream = reply.headers.get("content-type", "").lower().startswith("text/event-stream")
        self._is_late = client.is_standing_in
        """The client already has the daemon's head, which says 200 and names no encoding."""
        self._decode = reply_decoder(reply.headers.get("content-encoding", ""))
        self._reader = ReplyReader(self._is_stream)
        self._is_whole = False

    async def run(self, added: Headers, on_first_token: Callable[[], None]) -> None:
        """Raises aiohttp.ClientError if the reply breaks off."""
        if not self._is_late:
            await self._client.begin(self._reply.status, self._head() + added)
        elif self._reply.status != 200 or not self._is_stream:
            await self._fail_late()
            return
        if self._is_stream and await self._until_first_token():
            on_first_token()
        # In a task of its own, each chunk resumes one coroutine and not the handler's whole stack.
        await asyncio.create_task(self._until_end())

    async def _until_end(self) -> None:
        while chunk := await self._reply.content.readany():
            await self._pass(chunk)
        if self._client.is_standing_in:
            raise HTTPException(502, "the engine's stream held nothing that could be read")
        self._is_whole = True

    def outcome(self) -> Reply | None:
        """None unless the turn was served."""
        has_ended = self._is_whole or self._reader.has_stopped
        return self._reader.outcome() if self._reply.status == 200 and has_ended else None

    def _head(self) -> Headers:
        headers = returned([(name.lower(), value) for name, value in self._reply.raw_headers])
        if self._is_stream and "x-accel-buffering" not in self._reply.headers:
            headers.append((b"x-accel-buffering", b"no"))
        return headers

    async def _until_first_token(self) -> bool:
        """SGLang may send a head, and announce a reply in named events, while the turn is still in its queue."""
        fixed = any(name in self._reply.headers for name in ("content-encoding", "content-length"))
        tail = b"\n\n"
        while True:
            is_between_events = tail.endswith((b"\n\n", b"\r\n\r\n"))
            with self._client.waiting(is_between_events and (self._is_late or not fixed)):
                chunk = await self._reply.content.readany()
            if not chunk:
                return False
            if plain := await self._pass(chunk):
                self._client.is_standing_in, tail = False, (tail + plain[-4:])[-4:]
                if _DELTA_EVENT.search(plain) or (is_between_events and not plain.startswith((b"event:", b":"))):
                    return True

    async def _pass(self, chunk: bytes) -> bytes:
        if delay := self._pacer.delay():
            await delay
            chunk += self._reply.content.read_nowait()
        plain = self._decode(chunk)
        await self._client.write(plain if self._is_late else chunk)
        self._reader.feed(plain)
        return plain

    async def _fail_late(self) -> None:
        if (status := self._reply.status) < 400:
            raise HTTPException(502, f"the engine answered {status}, and not with a stream")
        with self._client.waiting():
            body = self._decode(await self._reply.read())
        await self._client.write_failure(status, engine_error(status, body))
