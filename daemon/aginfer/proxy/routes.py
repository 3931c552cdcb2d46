"""The routes that agents use. SGLang's admin routes are not among them."""

import contextlib
import time
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from aginfer.control.loop import ControlLoop
from aginfer.programs.model import Turn
from aginfer.programs.tracker import TooManyPrograms
from aginfer.protocol import PROGRAM_HEADER
from aginfer.proxy.cutoff import SHUTTING_DOWN
from aginfer.proxy.directory import Directory
from aginfer.proxy.errors import RETRY_SOON, json_response
from aginfer.proxy.fingerprint import Fingerprint, prompt_bytes
from aginfer.proxy.identity import identify
from aginfer.proxy.relay import Progress, Relay, ReplyCut, until_disconnect
from aginfer.proxy.request import read_body, read_fields
from aginfer.telemetry.metrics import Metrics

_SCHEDULED = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/generate")
_RELAYED = {
    "/v1/models": "GET",
    "/v1/models/{model:path}": "GET",
    "/model_info": "GET",
    "/get_model_info": "GET",
    "/v1/messages/count_tokens": "POST",
    "/v1/tokenize": "POST",
    "/v1/detokenize": "POST",
    "/tokenize": "POST",
    "/detokenize": "POST",
    "/v1/embeddings": "POST",
    "/v1/responses/{id}": "GET",
    "/v1/responses/{id}/cancel": "POST",
}
_DISMISSALS = {"draining": SHUTTING_DOWN, "aborted": "an operator aborted the held requests"}


class _Streaming:
    """An endpoint that writes its own response. Starlette tells one from a handler by its not being a function."""

    def __init__(self, serve: Callable[[Request, bytes, Send], Awaitable[None]]) -> None:
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await read_body(request)
        # Returning with the response unfinished makes the server drop the connection.
        with contextlib.suppress(ReplyCut):
            async with until_disconnect(receive):
                await self._serve(request, body, send)


class Proxy:
    def __init__(self, loop: ControlLoop, relay: Relay, metrics: Metrics, max_held: int, max_held_bytes: int) -> None:
        self._loop = loop
        self._relay = relay
        self._metrics = metrics
        self._directory = Directory(loop.tracker.programs)
        self._max_held, self._max_held_bytes = max_held, max_held_bytes
        self._held_bytes = 0
        self.draining = False

    def routes(self) -> list[Route]:
        return [
            *(Route(path, _Streaming(self._schedule), methods=["POST"]) for path in _SCHEDULED),
            *(Route(path, _Streaming(self._pass_on), methods=[method]) for path, method in _RELAYED.items()),
            *(Route(path, self._release, methods=["POST"]) for path in ("/programs/release", "/close_session")),
        ]

    async def _schedule(self, request: Request, body: bytes, send: Send) -> None:
        turn, is_final = self._arrive(request, body)
        progress = Progress(lambda: self._loop.first_token(turn))
        try:
            if not self._loop.try_admit(turn):
                await self._hold(turn, len(body))
            waited_ms = round((time.monotonic() - turn.arrived_at) * 1000)
            headers = (PROGRAM_HEADER, turn.program.id), ("x-aginfer-wait-ms", str(waited_ms))
            await self._relay.forward(request.scope, body, send, progress, headers)
        finally:
            self._finish(turn, progress, is_final)

    def _finish(self, turn: Turn, progress: Progress, is_final: bool) -> None:
        """Nothing here awaits, so it runs to the end even when the client has left."""
        program = turn.program
        self._loop.finish(turn, progress.outcome)
        self._metrics.count_turn(turn, progress.outcome)
        self._directory.await_continuation(program)
        if progress.status in range(400, 500) and not program.served_turns and not program.turns:
            # A bad key or body earns neither a name nor a place among the programs.
            program.key_digest = None
            if not program.tokens:
                self._loop.end_program(program.id)
        elif is_final and progress.status is not None:
            self._loop.end_program(program.id)

    def _arrive(self, request: Request, body: bytes) -> tuple[Turn, bool]:
        fields = read_fields(body)
        identity, prompt = identify(request.headers, fields), prompt_bytes(fields)
        fingerprint = Fingerprint(prompt)
        if identity.name:
            program_id = self._directory.named(identity.name, identity)
        else:
            program_id = self._directory.inferred(prompt, fingerprint, identity)
        try:
            turn = self._loop.tracker.arrive(program_id, fingerprint, time.monotonic())
        except TooManyPrograms:
            raise HTTPException(429, "too many programs have requests open", RETRY_SOON) from None
        turn.program.key_digest = identity.key_digest
        if identity.parent:
            turn.program.parent = self._directory.named(identity.parent, identity)
        return turn, identity.is_final

    async def _hold(self, turn: Turn, size_bytes: int) -> None:
        if len(self._loop.tracker.held) > self._max_held or self._held_bytes + size_bytes > self._max_held_bytes:
            raise HTTPException(429, "too many requests are waiting for the cache", RETRY_SOON)
        self._held_bytes += size_bytes
        try:
            verdict = "draining" if self.draining else await self._loop.hold(turn)
        finally:
            self._held_bytes -= size_bytes
        if verdict != "admitted":
            raise HTTPException(503, _DISMISSALS[verdict], RETRY_SOON)

    async def _pass_on(self, request: Request, body: bytes, send: Send) -> None:
        if {".", ".."} & set(request.scope["path"].split("/")):
            raise HTTPException(404)
        await self._relay.forward(request.scope, body, send, Progress())

    async def _release(self, request: Request) -> Response:
        identity = identify(request.headers, read_fields(await read_body(request)))
        if identity.name is None:
            raise HTTPException(400, "name the program to end, as `program_id` or `session_id`")
        released = self._loop.end_program(self._directory.named(identity.name, identity))
        return json_response({"program_id": identity.name, "released": released})
