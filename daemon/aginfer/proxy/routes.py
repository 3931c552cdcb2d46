"""The routes that agents use. SGLang's admin routes are not among them."""

import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from aginfer.classes_file import PUBLIC_KV_GROUP, Classes
from aginfer.protocol import CACHE_SALT_HEADER, PROGRAM_HEADER
from aginfer.proxy.callers import ANONYMOUS, Caller, Callers, Origins
from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import HANDED_BACK, RETRY_SOON, failure_of, json_response
from aginfer.proxy.gateway import CARRIED_CLASS_HEADER, CLASS_NOTICE, Gateway
from aginfer.proxy.headers import CLASS_HEADER, cross_origin
from aginfer.proxy.holding import Holding, Ticket
from aginfer.proxy.isolation import new_response_id
from aginfer.proxy.journal import Entry, Journal
from aginfer.proxy.naming import Call, Directory, identify
from aginfer.proxy.records import Recorder
from aginfer.proxy.relay import Progress, Relay, until_disconnect
from aginfer.proxy.reply import Reply
from aginfer.proxy.request import RANK_HEADER, plain_body, read_fields, read_flat, read_members, written_body
from aginfer.proxy.server import Uploads
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Terms, TrafficClass, Turn
from aginfer.scheduler.tracker import TooManyPrograms
from aginfer.settings import Settings

_GET, _POST, _POST_OR_PUT = ["GET"], ["POST"], ["POST", "PUT"]
_SCHEDULED = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"), _POST),
    "/generate": _POST_OR_PUT,
}
_TRANSCRIPTIONS = "/v1/audio/transcriptions"
_UNSALTED = {
    **dict.fromkeys(("/v1/embeddings", "/v1/classify", "/v1/score", _TRANSCRIPTIONS), _POST),
    **dict.fromkeys(("/v1/rerank", "/encode", "/classify"), _POST_OR_PUT),
}
"""They use the cache, and take no `cache_salt`."""
_STORED = {"/v1/responses/{id}": _GET, "/v1/responses/{id}/cancel": _POST}
_STATELESS = {
    **dict.fromkeys(("/v1/models", "/v1/models/{model:path}", "/model_info", "/get_model_info"), _GET),
    **dict.fromkeys(("/v1/messages/count_tokens", "/v1/tokenize", "/v1/detokenize", "/tokenize", "/detokenize"), _POST),
    **dict.fromkeys(("/parse_function_call", "/separate_reasoning"), _POST),
}
_RELEASING = dict.fromkeys(("/programs/release", "/close_session"), _POST)


class TurnMeter(Protocol):
    def add_class(self, name: str) -> None: ...

    def count_stream(self, turn: Turn) -> None: ...

    def count_wait(self, turn: Turn, outcome: Literal["served", "unstreamed", "abandoned"], now: float) -> None: ...

    def count_turn(
        self, turn: Turn, outcome: Reply | None, failure: str | None, status: int | None, now: float
    ) -> None: ...


@dataclass(slots=True)
class _Exchange:
    """A request that was let in and read."""

    request: Request
    caller: Caller
    body: bytes
    client: Downstream
    progress: Progress = field(default_factory=Progress)

    @property
    def route(self) -> str:
        return str(self.request.scope["path"])

    def plain_body(self) -> bytes:
        return plain_body(self.request, self.body)

    def isolate(self, plain: bytes, takes_salt: bool) -> None:
        """Gives the engine its own names for what the request names."""
        if (isolation := self.caller.isolation) is None:
            return
        edited, headers = isolation.body(plain, self.route, takes_salt), self.request.scope["headers"]
        self.request.scope["headers"] = isolation.headers(headers)
        if edited.has_changed:
            self.body = written_body(self.request, edited.members)
        if edited.has_tagged_ids or self.request.scope["headers"] != headers:
            self.progress.tag = isolation.tag

    @contextlib.contextmanager
    def announcing(self) -> Iterator[None]:
        """A keep-alive may announce a held response. The engine must then give it the id that was announced."""
        if self.route != "/v1/responses":
            yield
            return
        given = read_flat(read_fields(self.plain_body()).request_id, str)
        self.client.response_id = response_id = given.replace(self.progress.tag, "") if given else new_response_id()
        try:
            yield
        finally:
            self.client.response_id = None
        if self.client.is_announced and not given and (members := read_members(self.plain_body())):
            self.body = written_body(self.request, {**members, "request_id": response_id})


_Handler = Callable[[_Exchange], Awaitable[None]]
_Serve = Callable[[Request, Downstream], Awaitable[None]]


class _Endpoint:
    """It writes its own response. Starlette tells such an endpoint from a handler by its not being a function."""

    def __init__(self, serve: _Serve) -> None:
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, _: Send) -> None:
        await self._serve(Request(scope, receive), scope["downstream"])


class Proxy:
    def __init__(
        self,
        settings: Settings,
        loop: ControlLoop,
        relay: Relay,
        metrics: TurnMeter,
        journal: Journal,
        recorder: Recorder | None,
    ) -> None:
        self._loop = loop
        self._relay = relay
        self._metrics = metrics
        self._journal = journal
        self._recorder = recorder
        self._directory = Directory(loop.tracker.programs, engine_has_key=bool(settings.engine_api_key))
        self._settings = settings
        self._origins = Origins(settings.allow_origins, settings.host)
        self.uploads = Uploads(settings.max_upload_mib << 20, settings.upload_timeout_s)
        self.holding = Holding(loop, settings.max_held, settings.max_held_mib << 20)
        self.gateway = Gateway(is_configured=bool(settings.gateway_url))
        self._routes_with_hits: set[str] = set()
        self.set_classes(Classes())

    def set_classes(self, classes: Classes) -> None:
        self._callers = Callers(self._settings.engine_api_key, classes, self._settings.target_wait_s)
        self.gateway.set_tenants(classes.has_tenants)
        self.classes = {TrafficClass().name: TrafficClass()} | classes.by_name
        self._loop.set_classes(self.classes.values())
        for name in self.classes:
            self._metrics.add_class(name)

    def routes(self) -> list[Route]:
        tables: list[tuple[dict[str, list[str]], _Serve]] = [
            (_SCHEDULED, self._serve_turn),
            (_UNSALTED, functools.partial(self._serve, self._pass_on_unsalted)),
            (_STORED, functools.partial(self._serve, self._pass_on_stored)),
            (_STATELESS, functools.partial(self._serve, self._pass_on)),
            (_RELEASING, functools.partial(self._serve, self._release)),
        ]
        return [
            Route(path, _Endpoint(serve), methods=[*methods, "OPTIONS"])
            for table, serve in tables
            for path, methods in table.items()
        ]

    async def _serve_turn(self, request: Request, client: Downstream) -> None:
        if request.method == "OPTIONS":
            await self._serve(self._pass_on, request, client)
            return
        with self._journal.open(request) as entry:
            client.request_id = entry.id
            await self._serve(functools.partial(self._schedule, entry), request, client, entry)

    async def _serve(self, handler: _Handler, request: Request, client: Downstream, entry: Entry | None = None) -> None:
        path = request.scope["path"]
        # The engine would resolve these to another route. A router's pattern also matches before a last line break.
        if {".", ".."} & set(path.split("/")) or path.endswith("\n"):
            raise HTTPException(404)
        if not self._callers.goes_by_key(request.method, request.headers):
            self._origins.check(request.method, request.headers)
        client.own_headers |= cross_origin(request.headers.get("origin"))
        if request.method == "OPTIONS":
            # A browser's preflight has no key. The engine answers it, and no body is read.
            await self._pass_on(_Exchange(request, ANONYMOUS, b"", client))
            return
        caller = self._callers.recognise(request.headers)
        if entry:
            entry.caller = caller
        request.scope["headers"] = self._callers.for_engine(caller, request.scope["headers"])
        exchange = _Exchange(request, caller, await self.uploads.read(request), client)
        async with until_disconnect(request.receive):
            await handler(exchange)

    async def _schedule(self, entry: Entry, exchange: _Exchange) -> None:
        request, caller, client, progress = exchange.request, exchange.caller, exchange.client, exchange.progress
        call = self._read_call(exchange)
        if is_from_gateway := self.gateway.has_sent(request.headers):
            self._callers.check_key_was_carried(caller, request.headers)
        asked_class = request.headers.get(CLASS_HEADER) or request.headers.get(CARRIED_CLASS_HEADER)
        traffic_class = self._callers.class_of(caller, asked_class, call.options.service_tier)
        may_have_lost_class = is_from_gateway and len(self.classes) > 1 and not asked_class
        notice = CLASS_NOTICE if may_have_lost_class else {}
        ticket = Ticket(
            client=client,
            size_bytes=len(exchange.body),
            is_from_gateway=is_from_gateway,
            is_named=call.is_named,
            is_stateful=call.is_stateful,
        )
        entry.program_id, entry.class_name = call.program_id, traffic_class.name
        turn = entry.turn = self._arrive(call, Terms(traffic_class, caller.key_digest, call.options.priority))
        progress.on_first_token = functools.partial(self._first_token, turn)
        # It runs once: when the reply is whole, or else when the handler leaves.
        ending = contextlib.ExitStack()
        ending.callback(self._end, entry, exchange, turn, call)
        progress.on_whole = ending.close
        if call.options.is_streamed and (after_s := self._settings.keepalive_after_s):
            may_begin = functools.partial(self.holding.may_begin, turn, ticket)
            client.keep_alive(after_s, _turn_headers(turn, after_s) | notice, call.options.model, may_begin)
        if call.options.is_streamed:
            self._metrics.count_stream(turn)
        try:
            if not self.holding.submit(turn, ticket):
                with exchange.announcing(), client.waiting():
                    await self.holding.hold(turn, ticket)
            progress.added = _turn_headers(turn, time.monotonic() - turn.arrived_at) | notice
            progress.to_engine[PROGRAM_HEADER] = turn.context.id
            client.own_headers |= progress.added
            if turn.dp_rank is not None and call.options.dp_rank is None:
                self._send_to_rank(exchange, turn.dp_rank)
            await self._relay.forward(request.scope, exchange.body, client, progress)
        except asyncio.CancelledError:
            if turn.admitted_at is None or (call.options.is_streamed and turn.first_token_at is None):
                self._metrics.count_wait(turn, "abandoned", time.monotonic())
            raise
        finally:
            ending.close()

    def _end(self, entry: Entry, exchange: _Exchange, turn: Turn, call: Call) -> None:
        progress = exchange.progress
        failure, turn.events = failure_of(turn, progress.status, sys.exception()), progress.events
        finish = functools.partial(self._finish, entry, turn, call, progress.status, failure)
        if progress.outcome and progress.outcome.is_pending:
            self._relay.background.follow(progress.outcome.response_id, exchange.request.scope["headers"], finish)
        else:
            finish(progress.outcome)

    def _read_call(self, exchange: _Exchange) -> Call:
        plain = exchange.plain_body()
        exchange.isolate(plain, takes_salt=True)
        return self._directory.look_up(exchange.request.headers, plain, exchange.route, exchange.caller)

    def _send_to_rank(self, exchange: _Exchange, dp_rank: int) -> None:
        """Without the plugin, /generate is the one route on which SGLang ignores the header."""
        exchange.progress.to_engine[RANK_HEADER] = str(dp_rank)
        needs_field = exchange.route == "/generate" and not self._loop.takes_orders
        if needs_field and (members := read_members(exchange.plain_body())):
            exchange.body = written_body(exchange.request, {**members, "routed_dp_rank": dp_rank})

    def _first_token(self, turn: Turn) -> None:
        self._loop.first_token(turn)
        self._metrics.count_wait(turn, "served", time.monotonic())

    def _finish(
        self, entry: Entry, turn: Turn, call: Call, status: int | None, failure: str | None, outcome: Reply | None
    ) -> None:
        """Nothing here awaits, so it runs to the end even when the client has left."""
        program, reply = turn.program, self._believed(call.counted_once(outcome), entry.route)
        self._loop.finish(turn, reply)
        self._report(turn, reply, None if reply else failure, status)
        entry.finish(reply, failure, status)
        self._directory.await_continuation(program, reply)
        if self._recorder and reply:
            self._recorder.add(turn, reply)
        is_unused = reply is None and not program.served_turns and not program.turns
        if is_unused:
            # A request that failed earns its key no name.
            program.key_digest = None
        if is_unused and status in range(400, 500):
            if not program.tokens:
                self._loop.end_program(program.id)
        elif (call.is_final and status is not None) or failure == HANDED_BACK:
            self._loop.end_program(program.id)

    def _believed(self, reply: Reply | None, route: str) -> Reply | None:
        """Stock SGLang may report hits on one route alone. Its silence on the others must not then pass for misses."""
        if reply and reply.cached_tokens:
            self._routes_with_hits.add(route)
        is_doubtful = self._routes_with_hits and route not in self._routes_with_hits and not self._loop.takes_orders
        return replace(reply, cached_tokens=None) if reply and is_doubtful else reply

    def _report(self, turn: Turn, reply: Reply | None, failure: str | None, status: int | None) -> None:
        now = time.monotonic()
        turn.program.trail.add(turn.arrived_at, turn.admitted_at, now, None if failure == HANDED_BACK else failure)
        self._metrics.count_turn(turn, reply, failure, status, now)
        if reply and turn.first_token_at is None:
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
        # The limit on a compressed body guards the engine too.
        exchange.plain_body()
        await self._relay.forward(exchange.request.scope, exchange.body, exchange.client, exchange.progress)

    async def _pass_on_unsalted(self, exchange: _Exchange) -> None:
        if kv_tag := exchange.caller.kv_tag:
            if self._loop.last_view is None:
                raise HTTPException(503, "the engine has not answered yet", RETRY_SOON)
            if not self._loop.support.isolates_keys:
                remedy = f'To allow it, give the key\'s class `kv_group = "{PUBLIC_KV_GROUP}"`.'
                raise HTTPException(403, f"without the plugin, this route shares its cache among all keys. {remedy}")
            exchange.progress.to_engine[CACHE_SALT_HEADER] = kv_tag
        # A transcription is a form, and names nothing.
        if exchange.route != _TRANSCRIPTIONS:
            exchange.isolate(exchange.plain_body(), takes_salt=False)
        await self._pass_on(exchange)

    async def _pass_on_stored(self, exchange: _Exchange) -> None:
        given = exchange.request.path_params["id"]
        if (isolation := exchange.caller.isolation) and (tagged := isolation.request_id(given)) != given:
            exchange.request.scope["path"] = exchange.route.replace(f"/responses/{given}", f"/responses/{tagged}", 1)
            exchange.progress.tag = isolation.tag
        try:
            await self._pass_on(exchange)
        finally:
            self._relay.background.note(exchange.progress.outcome)

    async def _release(self, exchange: _Exchange) -> None:
        identity = identify(exchange.request.headers, read_fields(exchange.plain_body()), exchange.caller)
        if identity.name is None:
            raise HTTPException(400, "name the program to end, as `program_id` or `session_id`")
        released = self._loop.end_program(self._directory.to_release(identity.name, identity))
        await exchange.client.answer(json_response({"program_id": identity.name, "released": released}))


def _turn_headers(turn: Turn, waited_s: float) -> dict[str, str]:
    return {
        PROGRAM_HEADER: turn.program.id,
        CLASS_HEADER: turn.terms.traffic_class.name,
        "x-aginfer-wait-ms": str(round(waited_s * 1000)),
    }
