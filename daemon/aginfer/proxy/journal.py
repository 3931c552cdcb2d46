"""A record of every request to a route that generates, however it ends. It holds no text of a prompt or a reply."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Literal, Self
from urllib.parse import unquote_to_bytes

from msgspec import Struct, field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from aginfer.proxy.callers import Caller
from aginfer.proxy.errors import SHUTTING_DOWN, Ending, ReplyCut, ending_of, failure_of
from aginfer.proxy.naming import MAX_ID_BYTES, canonical_id
from aginfer.proxy.reply import Reply
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Turn

KEPT_TURNS = 10_000
_DIGITS = 4


class TierTokens(Struct, gc=False):
    hbm: int
    dram: int
    disk: int


class TurnRecord(Struct, kw_only=True, gc=False):
    """docs/monitoring.md describes the fields. None is for what is not known, and times run from the request's head."""

    event: str = "turn"
    level: str = "info"
    timestamp: datetime
    id: str
    client_request_id: str | None
    trace_id: str | None = None
    route: str
    program: str | None
    key: str | None
    class_name: str | None = field(name="class")
    rank: int | None = None
    outcome: Ending | Literal["held", "running"]
    status: int | None
    cause: str | None
    held_s: float = 0.0
    held_for: dict[str, float] = {}
    grounds: str | None = None
    first_token_s: float | None = None
    duration_s: float
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    tier_tokens: TierTokens | None = None
    tiers_estimated: bool = False
    recomputed_tokens: int | None = None
    rebuild_s: float | None = None
    gpu_s: float | None = 0.0


class Entry:
    """What is known of a request so far. Its handler runs within it, and fills it in.

    It is closed when the handler has left and the turn has finished. A background response finishes after its handler.
    """

    def __init__(self, request: Request, close: Callable[["Entry"], None]) -> None:
        self.id = f"req_{random.getrandbits(96):024x}"
        self.route: str = request.scope["path"]
        self.headers: Mapping[str, str] = request.headers
        given = self.headers.get("x-request-id")
        self.client_request_id = canonical_id(given.encode("latin-1")[:MAX_ID_BYTES]) if given else None
        self.timestamp, self.received_at = datetime.now(UTC), time.monotonic()
        self.caller: Caller | None = None
        self.program_id: str | None = None
        self.class_name: str | None = None
        self.turn: Turn | None = None
        self.reply: Reply | None = None
        self.failure: str | None = None
        self.status: int | None = None
        self.is_finished = False
        self._is_handled = False
        self._close = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_handled = True
        self.is_finished |= self.turn is None
        if isinstance(error, asyncio.CancelledError):
            # A client's leaving cancels only the inner part of a handler.
            error = HTTPException(503, SHUTTING_DOWN)
        elif not isinstance(error, HTTPException | ReplyCut | ClientDisconnect | None):
            error = HTTPException(500, "the daemon failed: its log has the error")
        if isinstance(error, HTTPException) and self.reply is None:
            self.failure, self.status = failure_of(self.turn, None, error), error.status_code
        if self.is_finished:
            self._close(self)

    def finish(self, reply: Reply | None, failure: str | None, status: int | None) -> None:
        self.reply, self.failure, self.status, self.is_finished = reply, None if reply else failure, status, True
        if self._is_handled:
            self._close(self)

    @property
    def outcome(self) -> Ending | Literal["held", "running"]:
        if self.is_finished:
            return ending_of(self.turn, self.reply is not None, self.failure)
        return "running" if self.turn and self.turn.admitted_at is not None else "held"


Sink = Callable[[TurnRecord, Entry], None]


class Journal:
    """It keeps the open turns and the latest finished ones, and gives each that finishes to its sinks, in order."""

    def __init__(self, loop: ControlLoop, sinks: Sequence[Sink]) -> None:
        self._loop = loop
        self._sinks = sinks
        self._open: dict[Entry, None] = {}
        self._recent: deque[TurnRecord] = deque(maxlen=KEPT_TURNS)

    def open(self, request: Request) -> Entry:
        self._open[entry := Entry(request, self._close)] = None
        return entry

    def find(self, request_id: str | None, program: str | None, limit: int, class_name: str | None) -> list[TurnRecord]:
        """Those with this id or of this program, or with neither given, any. Open ones come first, then the latest."""
        ids = _spellings(request_id)
        names = _spellings(program)
        owned = tuple(f"{name}~" for name in names)

        def is_wanted(each: Entry | TurnRecord, program_id: str | None) -> bool:
            if class_name is not None and each.class_name != class_name:
                return False
            if each.id in ids or each.client_request_id in ids or not (ids or names):
                return True
            return program_id is not None and (program_id in names or program_id.startswith(owned))

        opened = (self._record(each) for each in reversed(self._open) if each.turn and is_wanted(each, each.program_id))
        finished: Iterator[TurnRecord] = (each for each in reversed(self._recent) if is_wanted(each, each.program))
        return list(islice(chain(opened, finished), limit))

    def _close(self, entry: Entry) -> None:
        del self._open[entry]
        self._recent.append(record := self._record(entry))
        for sink in self._sinks:
            sink(record, entry)

    def _record(self, entry: Entry) -> TurnRecord:
        now = time.monotonic()
        record = TurnRecord(
            timestamp=entry.timestamp,
            id=entry.id,
            client_request_id=entry.client_request_id,
            route=entry.route,
            program=entry.program_id,
            key=entry.caller.key_digest if entry.caller else None,
            class_name=entry.class_name,
            outcome=entry.outcome,
            status=entry.status,
            cause=entry.failure,
            duration_s=round(now - entry.received_at, _DIGITS),
        )
        if (turn := entry.turn) is None:
            return record
        view = self._loop.last_view
        record.rank = 0 if view and len(view.state.ranks) == 1 else turn.dp_rank
        record.grounds, record.gpu_s = turn.grounds, turn.gpu_s and round(turn.gpu_s, 6)
        if held_s := turn.held_s_at(now):
            record.held_for = {reason: round(seconds, _DIGITS) for reason, seconds in held_s.items()}
            record.held_s = round(sum(held_s.values()), _DIGITS)
        if turn.first_token_at is not None:
            record.first_token_s = round(turn.first_token_at - entry.received_at, _DIGITS)
        if reply := entry.reply:
            record.prompt_tokens, record.output_tokens = reply.prompt_tokens, reply.output_tokens
            self._add_hits(record, turn, reply)
        return record

    def _add_hits(self, record: TurnRecord, turn: Turn, reply: Reply) -> None:
        loop, costs, cached_tokens = self._loop, self._loop.policy.costs, reply.cached_tokens
        # SGLang gives a miss no count. With the plugin, it always gives a hit one.
        if cached_tokens is None or not (costs.reports_hits or (loop.last_view and loop.takes_orders)):
            return
        repeated_tokens = min(turn.repeated_tokens, reply.prompt_tokens or 0)
        record.cached_tokens, record.recomputed_tokens = cached_tokens, max(0, repeated_tokens - cached_tokens)
        if costs.knows_prefill or not record.recomputed_tokens:
            record.rebuild_s = round(costs.prefill_s(cached_tokens, repeated_tokens), _DIGITS)
        dram_from, disk_from = reply.tier_starts or (turn.dram_from if cached_tokens else 0, turn.disk_from)
        if dram_from is not None:
            # What was read from disk while the turn was held is in memory by the time that the engine looks.
            in_memory = int(min(cached_tokens, disk_from, turn.disk_from))
            in_hbm = int(min(in_memory, dram_from))
            record.tier_tokens = TierTokens(in_hbm, in_memory - in_hbm, cached_tokens - in_memory)
            record.tiers_estimated = bool(cached_tokens and not reply.tier_starts)


def _spellings(text: str | None) -> set[str]:
    """An operator may give a name as its client did, or as a record does."""
    return {canonical_id(text.encode()), canonical_id(unquote_to_bytes(text))} if text else set()
