"""The routes that agents use. SGLang's admin routes are not among them."""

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
from aginfer.proxy.directory import Call, Directory
from aginfer.proxy.errors import RETRY_SOON, SHUTTING_DOWN, json_response
from aginfer.proxy.identity import identify
from aginfer.proxy.recorder import Recorder
from aginfer.proxy.relay import Progress, Relay, until_disconnect
from aginfer.proxy.request import read_body, read_fields
from aginfer.settings import Settings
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
        async with until_disconnect(receive):
            await self._serve(request, body, send)


class Proxy:
    def __init__(
        self, settings: Settings, loop: ControlLoop, relay: Relay, metrics: Metrics, recorder: Recorder | None
    ) -> None:
        self._loop = loop
        self._relay = relay
        self._metrics = metrics
        self._recorder = recorder
        self._directory = Directory(loop.tracker.programs, engine_has_key=bool(settings.engine_api_key))
        self._max_held, self._max_held_bytes = settings.max_held, settings.max_held_mib << 20
        self._held_bytes = 0
        self.draining = False

    def routes(self) -> list[Route]:
        return [
            *(Route(path, _Streaming(self._schedule), methods=["POST"]) for path in _SCHEDULED),
            *(Route(path, _Streaming(self._pass_on), methods=[method]) for path, method in _RELAYED.items()),
            *(Route(path, self._release, methods=["POST"]) for path in ("/programs/release", "/close_session")),
        ]

    async def _schedule(self, request: Request, body: bytes, send: Send) -> None:
        call = self._directory.look_up(request.headers, body)
        turn = self._arrive(call)
        progress = Progress(lambda: self._loop.first_token(turn))
        try:
            if not self._loop.try_admit(turn):
                await self._hold(turn, len(body))
            waited_ms = round((time.monotonic() - turn.arrived_at) * 1000)
            headers = (PROGRAM_HEADER, turn.program.id), ("x-aginfer-wait-ms", str(waited_ms))
            await self._relay.forward(request.scope, body, send, progress, headers)
        finally:
            self._finish(turn, progress, call)

    def _finish(self, turn: Turn, progress: Progress, call: Call) -> None:
        """Nothing here awaits, so it runs to the end even when the client has left."""
        program, reply = turn.program, call.counted_once(progress.outcome)
        self._loop.finish(turn, reply)
        self._metrics.count_turn(turn, reply)
        self._directory.await_continuation(program, reply)
        if self._recorder and reply:
            self._recorder.add(turn, reply)
        if progress.status in range(400, 500) and not program.served_turns and not program.turns:
            # A bad key or body earns neither a name nor a place among the programs.
            program.key_digest = None
            if not program.tokens:
                self._loop.end_program(program.id)
        elif call.is_final and progress.status is not None:
            self._loop.end_program(program.id)

    def _arrive(self, call: Call) -> Turn:
        try:
            turn = self._loop.tracker.arrive(call.program_id, call.prompt, time.monotonic())
        except TooManyPrograms:
            raise HTTPException(429, "too many programs have requests open", RETRY_SOON) from None
        turn.program.key_digest = call.key_digest
        if call.parent_id:
            turn.program.parent = call.parent_id
        return turn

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
        released = self._loop.end_program(self._directory.to_release(identity.name, identity))
        return json_response({"program_id": identity.name, "released": released})
