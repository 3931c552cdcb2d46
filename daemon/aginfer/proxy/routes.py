"""The routes that agents use. SGLang's admin routes are not among them."""

import asyncio
import functools
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from aginfer.classes_file import Classes
from aginfer.protocol import PROGRAM_HEADER
from aginfer.proxy.callers import ANONYMOUS, Caller, Callers
from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import RETRY_SOON, SHUTTING_DOWN, failure_of, json_response
from aginfer.proxy.headers import CLASS_HEADER, cross_origin
from aginfer.proxy.naming import Call, Directory, identify
from aginfer.proxy.records import Recorder
from aginfer.proxy.relay import Progress, Relay, until_disconnect
from aginfer.proxy.reply import Reply
from aginfer.proxy.request import RANK_HEADER, plain_body, read_fields, read_members, written_body
from aginfer.proxy.server import Uploads
from aginfer.scheduler.classes import Terms, TrafficClass
from aginfer.scheduler.loop import ControlLoop, Verdict
from aginfer.scheduler.model import Turn
from aginfer.scheduler.tracker import TooManyPrograms
from aginfer.settings import Settings
from aginfer.telemetry.metrics import Metrics

_GET, _POST, _POST_OR_PUT = ["GET"], ["POST"], ["POST", "PUT"]
_SCHEDULED = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"), _POST),
    "/generate": _POST_OR_PUT,
}
_RELAYED = {
    **dict.fromkeys(("/v1/models", "/v1/models/{model:path}", "/model_info", "/get_model_info"), _GET),
    **dict.fromkeys(("/v1/messages/count_tokens", "/v1/tokenize", "/v1/detokenize", "/tokenize", "/detokenize"), _POST),
    **dict.fromkeys(("/v1/embeddings", "/v1/classify", "/v1/score", "/v1/audio/transcriptions"), _POST),
    **dict.fromkeys(("/v1/rerank", "/encode", "/classify"), _POST_OR_PUT),
    **dict.fromkeys(("/parse_function_call", "/separate_reasoning", "/v1/responses/{id}/cancel"), _POST),
    "/v1/responses/{id}": _GET,
}
_RELEASING = dict.fromkeys(("/programs/release", "/close_session"), _POST)
_DISMISSALS = {"draining": SHUTTING_DOWN, "aborted": "an operator aborted the held requests"}


class _Exchange(NamedTuple):
    """A request that was let in and read."""

    request: Request
    caller: Caller
    body: bytes
    client: Downstream


_Handler = Callable[[_Exchange], Awaitable[None]]


class _Endpoint:
    """It writes its own response. Starlette tells such an endpoint from a handler by its not being a function."""

    def __init__(self, serve: Callable[[Request, Downstream], Awaitable[None]]) -> None:
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, _: Send) -> None:
        await self._serve(Request(scope, receive), scope["downstream"])


class Proxy:
    def __init__(
        self, settings: Settings, loop: ControlLoop, relay: Relay, metrics: Metrics, recorder: Recorder | None
    ) -> None:
        self._loop = loop
        self._relay = relay
        self._metrics = metrics
        self._recorder = recorder
        self._directory = Directory(loop.tracker.programs, engine_has_key=bool(settings.engine_api_key))
        self._settings = settings
        self.uploads = Uploads(settings.max_upload_mib << 20, settings.upload_timeout_s)
        self.holding = Holding(loop, settings.max_held, settings.max_held_mib << 20)
        self.set_classes(Classes())

    def set_classes(self, classes: Classes) -> None:
        """Turns that have arrived keep their terms."""
        self._callers = Callers(self._settings.engine_api_key, classes, self._settings.target_wait_s)
        self.classes = {TrafficClass().name: TrafficClass()} | classes.by_name
        for name in self.classes:
            self._metrics.add_class(name)

    def routes(self) -> list[Route]:
        tables = (_SCHEDULED, self._schedule), (_RELAYED, self._pass_on), (_RELEASING, self._release)
        return [
            Route(path, _Endpoint(functools.partial(self._serve, handler)), methods=[*methods, "OPTIONS"])
            for table, handler in tables
            for path, methods in table.items()
        ]

    async def _serve(self, handler: _Handler, request: Request, client: Downstream) -> None:
        client.own_headers |= cross_origin(request.headers.get("origin"))
        if request.method == "OPTIONS":
            # A browser's preflight has no key. The engine answers it, and no body is read.
            await self._pass_on(_Exchange(request, ANONYMOUS, b"", client))
            return
        caller = self._callers.recognise(request.headers)
        request.scope["headers"] = self._callers.for_engine(caller, request.scope["headers"])
        exchange = _Exchange(request, caller, await self.uploads.read(request), client)
        async with until_disconnect(request.receive):
            await handler(exchange)

    async def _schedule(self, exchange: _Exchange) -> None:
        request, caller, body, client = exchange
        call = self._directory.look_up(request.headers, plain_body(request, body), request.scope["path"], caller)
        traffic_class = self._callers.class_of(caller, request.headers.get(CLASS_HEADER), call.options.service_tier)
        turn = self._arrive(call, Terms(traffic_class, caller.key_digest, call.options.priority))
        progress = Progress(functools.partial(self._first_token, turn))
        if call.options.is_streamed and (after_s := self._settings.keepalive_after_s):
            client.keep_alive(after_s, _turn_headers(turn, after_s))
        try:
            if not (verdict := self.holding.submit(turn)).done():
                with client.waiting():
                    await self.holding.hold(turn, verdict, len(body))
            progress.added, progress.owner = _turn_headers(turn, time.monotonic() - turn.arrived_at), turn.context.owner
            client.own_headers |= progress.added
            if turn.dp_rank is not None and call.options.dp_rank is None:
                body = self._send_to_rank(request, body, turn.dp_rank)
            await self._relay.forward(request.scope, body, client, progress)
        except asyncio.CancelledError:
            if turn.admitted_at is None or (call.options.is_streamed and turn.first_token_at is None):
                self._metrics.count_wait(turn, "abandoned", time.monotonic())
            raise
        finally:
            failure = failure_of(turn, progress.status, sys.exception())
            finish = functools.partial(self._finish, turn, call, progress.status, failure)
            if progress.outcome and progress.outcome.is_pending:
                self._relay.background.follow(progress.outcome.response_id, request.scope["headers"], finish)
            else:
                finish(progress.outcome)

    def _send_to_rank(self, request: Request, body: bytes, dp_rank: int) -> bytes:
        """Without the plugin, /generate is the one route on which SGLang ignores the header."""
        request.scope["headers"] = [*request.scope["headers"], (RANK_HEADER.encode(), b"%d" % dp_rank)]
        if request.scope["path"] != "/generate" or self._loop.takes_orders:
            return body
        members = read_members(plain_body(request, body))
        return body if members is None else written_body(request, {**members, "routed_dp_rank": dp_rank})

    def _first_token(self, turn: Turn) -> None:
        self._loop.first_token(turn)
        self._metrics.count_wait(turn, "served", time.monotonic())

    def _finish(self, turn: Turn, call: Call, status: int | None, failure: str | None, outcome: Reply | None) -> None:
        """Nothing here awaits, so it runs to the end even when the client has left."""
        program, reply = turn.program, call.counted_once(outcome)
        self._loop.finish(turn, reply)
        self._report(turn, reply, None if reply else failure)
        self._directory.await_continuation(program, reply)
        if self._recorder and reply:
            self._recorder.add(turn, reply)
        if status in range(400, 500) and not program.served_turns and not program.turns:
            # A bad key or body earns neither a name nor a place among the programs.
            program.key_digest = None
            if not program.tokens:
                self._loop.end_program(program.id)
        elif call.is_final and status is not None:
            self._loop.end_program(program.id)

    def _report(self, turn: Turn, reply: Reply | None, failure: str | None) -> None:
        now = time.monotonic()
        turn.program.trail.add(turn.arrived_at, turn.admitted_at, now, failure)
        self._metrics.count_turn(turn, reply, failure)
        if reply:
            self._metrics.count_rebuild(turn, reply, self._loop.policy, self._loop.last_view)
            if turn.first_token_at is None:
                self._metrics.count_wait(turn, "unstreamed", now)

    def _arrive(self, call: Call, terms: Terms) -> Turn:
        try:
            turn = self._loop.tracker.arrive(call.program_id, call.prompt, time.monotonic(), terms)
        except TooManyPrograms:
            raise HTTPException(429, "too many programs have requests open", RETRY_SOON) from None
        turn.max_output_tokens, turn.dp_rank = call.options.max_output_tokens, call.options.dp_rank
        turn.program.key_digest = call.key_digest
        if call.parent_id:
            turn.program.parent = call.parent_id
        return turn

    async def _pass_on(self, exchange: _Exchange) -> None:
        request, _, body, client = exchange
        if {".", ".."} & set(request.scope["path"].split("/")):
            raise HTTPException(404)
        # The limit on a compressed body guards the engine too.
        plain_body(request, body)
        progress = Progress()
        try:
            await self._relay.forward(request.scope, body, client, progress)
        finally:
            self._relay.background.note(progress.outcome)

    async def _release(self, exchange: _Exchange) -> None:
        request, caller, body, client = exchange
        identity = identify(request.headers, read_fields(plain_body(request, body)), caller)
        if identity.name is None:
            raise HTTPException(400, "name the program to end, as `program_id` or `session_id`")
        released = self._loop.end_program(self._directory.to_release(identity.name, identity))
        await client.answer(json_response({"program_id": identity.name, "released": released}))


def _turn_headers(turn: Turn, waited_s: float) -> dict[str, str]:
    return {
        PROGRAM_HEADER: turn.program.id,
        CLASS_HEADER: turn.terms.traffic_class.name,
        "x-aginfer-wait-ms": str(round(waited_s * 1000)),
    }


class Holding:
    """Holds turns at the gate, within limits."""

    def __init__(self, loop: ControlLoop, max_turns: int, max_bytes: int) -> None:
        self._loop = loop
        self._max_turns = max_turns
        self._max_bytes = max_bytes
        self._size_bytes = 0
        self._by_class: Counter[str] = Counter()
        """By name, so that a count outlasts a reload."""
        self._is_draining = False

    def submit(self, turn: Turn) -> asyncio.Future[Verdict]:
        """It is done at once unless the turn is held."""
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        # A client that leaves cancels it a moment before its handler closes the accounts.
        self._loop.submit(turn, lambda word: None if verdict.cancelled() else verdict.set_result(word))
        return verdict

    async def hold(self, turn: Turn, verdict: asyncio.Future[Verdict], size_bytes: int) -> None:
        """Returns once the turn is admitted, or raises its refusal."""
        name, max_held = turn.terms.traffic_class.name, turn.terms.traffic_class.max_held
        if len(self._loop.tracker.held) > self._max_turns or self._size_bytes + size_bytes > self._max_bytes:
            raise HTTPException(429, "too many requests are waiting for the cache", RETRY_SOON)
        if max_held is not None and self._by_class[name] >= max_held:
            raise HTTPException(429, f"too many requests of the class `{name}` are waiting", RETRY_SOON)
        self._size_bytes += size_bytes
        self._by_class[name] += 1
        try:
            word = "draining" if self._is_draining else await verdict
        finally:
            self._size_bytes -= size_bytes
            self._by_class[name] -= 1
        if word != "admitted":
            raise HTTPException(503, _DISMISSALS[word], RETRY_SOON)

    def drain(self) -> None:
        self._is_draining = True
        self._loop.dismiss_held("draining")
