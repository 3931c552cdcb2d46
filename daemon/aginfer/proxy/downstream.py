"""The way back to one request's client. It keeps a waiting stream alive, by beginning the reply for the engine."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from aginfer.proxy.errors import error_response, failure_events, named_event, own_error
from aginfer.proxy.headers import ID_HEADER, Headers, encoded
from aginfer.proxy.reply import KEEP_ALIVE_ID

_KEEP_ALIVE_EVERY_S = 15.0
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_EMPTY_CHUNKS: dict[str, tuple[str, dict[str, object]]] = {
    "/v1/chat/completions": ("chat.completion.chunk", {"delta": {}}),
    "/v1/completions": ("text_completion", {"text": ""}),
}


class Downstream:
    def __init__(self, request: Request, send: Send) -> None:
        self._request = request
        self._send = send
        self._keep_alive_at: float | None = None
        self._keep_alive_every_s = _KEEP_ALIVE_EVERY_S
        self._stream_headers = _STREAM_HEADERS
        self._model: str | None = None
        self._may_begin: Callable[[], bool] = lambda: True
        self._has_begun = False
        self.is_standing_in = False
        """The client has the head of a stream and keep-alives, and nothing yet of the engine's."""
        self.response_id: str | None = None
        """While a turn on Responses is held, the id under which the daemon may announce it."""
        self.is_announced = False
        """The client has had an event, which on Responses is `response.created`."""
        self.own_headers: dict[str, str] = {}
        """For a reply that the daemon begins."""
        self.request_id: str | None = None
        """Of a turn. It goes on the reply, whoever begins that."""

    def send(self, message: Message) -> Awaitable[None]:
        """For handlers that return a Response."""
        self._has_begun = True
        return self._send(message)

    async def begin(self, status: int, headers: Headers) -> None:
        if self.request_id:
            headers = [*headers, (ID_HEADER, self.request_id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._has_begun = True

    def write(self, chunk: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def end(self, chunk: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": chunk})

    async def answer(self, response: Response) -> None:
        await self.begin(response.status_code, response.raw_headers + encoded(self.own_headers))
        await self.end(bytes(response.body))

    async def refuse(self, error: HTTPException) -> None:
        """A reply of the engine's is left unfinished, which makes the server drop the connection."""
        if self.is_standing_in:
            await self.write_failure(error.status_code, own_error(error))
            await self.end()
        elif not self._has_begun:
            await self.answer(error_response(self._request, error))

    async def write_failure(self, status: int, error: dict[str, object]) -> None:
        await self.write(failure_events(self._request, status, error))
        self.is_standing_in = False

    def keep_alive(
        self, after_s: float, headers: dict[str, str], model: str | None, may_begin: Callable[[], bool]
    ) -> None:
        """From `after_s` on, whenever it is `waiting`. `own_headers` override these.

        Unless it `may_begin`, a client that has had nothing still gets nothing, so that its status is left to tell.
        """
        self._model, self._may_begin = model, may_begin
        self._keep_alive_at = time.monotonic() + after_s
        self._keep_alive_every_s = min(after_s, _KEEP_ALIVE_EVERY_S)
        self._stream_headers = _STREAM_HEADERS | headers

    @contextlib.contextmanager
    def waiting(self, may_write: bool = True) -> Iterator[None]:
        """For a block that writes nothing. Keep-alives may be written before a reply, or between two of its events."""
        if self._keep_alive_at is None or not may_write:
            yield
            return
        # Most waits end first, and a timer costs far less than a task.
        beating: asyncio.Handle | asyncio.Task[None]

        def start() -> None:
            nonlocal beating
            beating = asyncio.create_task(self._beat())

        beating = asyncio.get_running_loop().call_later(self._keep_alive_at - time.monotonic(), start)
        try:
            yield
        finally:
            beating.cancel()

    async def _beat(self) -> None:
        while self._has_begun or self._may_begin():
            if not self._has_begun:
                await self.begin(200, encoded(self._stream_headers | self.own_headers))
                self.is_standing_in = True
            await self.write(self._keep_alive())
            self._keep_alive_at = time.monotonic() + self._keep_alive_every_s
            await asyncio.sleep(self._keep_alive_every_s)

    def _keep_alive(self) -> bytes:
        """An event that says nothing, where the API has one: some clients time events, and some parse every line."""
        route = self._request.scope["path"]
        if route in _EMPTY_CHUNKS:
            kind, nothing = _EMPTY_CHUNKS[route]
            choices = [{"index": 0, **nothing, "finish_reason": None}]
            chunk = {"id": KEEP_ALIVE_ID, "object": kind, "created": 0, "model": self._model or "", "choices": choices}
            return b"data: %b\n\n" % msgspec.json.encode(chunk)
        if route == "/v1/messages":
            return named_event("ping")
        if route == "/v1/responses":
            return self._responses_keep_alive()
        # SGLang's clients for /generate take any event for a result, and its benchmark any line that is not blank.
        return b"\n\n"

    def _responses_keep_alive(self) -> bytes:
        """LangChain times the events of OpenAI's Python SDK, whose stream helper needs `response.created` first.

        The gateway drops whatever names a client, so a nameless one may be that SDK.
        """
        headers = self._request.headers
        wants_events = headers.get("x-stainless-lang") == "python" or "user-agent" not in headers
        if _is_codex(self._request) or (wants_events and self.is_announced):
            return named_event("keepalive", sequence_number=0)
        if not (wants_events and self.response_id):
            return b": keep-alive\n\n"
        self.is_announced = True
        response = {"id": self.response_id, "object": "response", "created_at": int(time.time()), "output": []}
        response |= {"model": self._model or "", "status": "queued"}
        return named_event("response.created", sequence_number=0, response=response)


def _is_codex(request: Request) -> bool:
    """Codex's idle timer sees only events. OpenAI's SDKs reject any before `response.created`, whatever they send."""
    headers = request.headers
    says_so = headers.get("originator", "").lower().startswith("codex") or "x-codex-turn-metadata" in headers
    is_sdk = "x-stainless-lang" in headers or "openai" in headers.get("user-agent", "").lower().partition("/")[0]
    return says_so and not is_sdk
