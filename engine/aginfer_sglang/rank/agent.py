"""Carries out the HTTP processes' commands on one rank, between two scheduler steps."""

from typing import Protocol

from msgspec import msgpack

from aginfer.protocol import DEFAULT_THRESHOLDS, MigrateReply, RankState, Refusal, Skipped, Thresholds
from aginfer.rules import HintBook
from aginfer_sglang.messages import (
    Answer,
    Command,
    Migrate,
    Migrated,
    Order,
    PutHints,
    PutMarks,
    PutThresholds,
    RankReport,
    Report,
)
from aginfer_sglang.rank.crossings import Crossings
from aginfer_sglang.rank.ledger import Ledger
from aginfer_sglang.rank.mover import Mover
from aginfer_sglang.rank.order import HintedOrder

_ORDERS = msgpack.Decoder(Order)


class Cache(Protocol):
    """A flush replaces its ledger and its mover."""

    generation: int
    """Counts the times that everything known about the KV became void."""
    is_managed: bool
    page_size: int
    bytes_per_token: int
    ledger: Ledger
    mover: Mover
    order: HintedOrder

    def release_unusable(self) -> None: ...


class StateSource(Protocol):
    def __call__(self, *, with_units: bool) -> RankState: ...


class RankAgent:
    def __init__(self, dp_rank: int, cache: Cache, state: StateSource) -> None:
        self._dp_rank = dp_rank
        self._cache = cache
        self._state = state
        self._book = HintBook()
        self._crossings = Crossings()
        self._thresholds: Thresholds | None = None

    def handle(self, body: bytes) -> bytes:
        order = _ORDERS.decode(body)
        self._cache.release_unusable()
        return msgpack.encode(self._answer(order.command, order.now))

    def _answer(self, command: Command, now: float) -> Answer:
        match command:
            case Report(with_units):
                self._rerank(self._book.expire(now))
                return self._report(with_units)
            case PutHints(hints):
                self._rerank(self._book.put_hints(hints, now))
            case PutMarks(marks):
                self._rerank(self._book.put_marks(marks, now))
                for mark in marks:
                    if mark.state == "ended":
                        self._cache.ledger.release(mark.context)
            case PutThresholds(thresholds, unless_set):
                self._thresholds = self._thresholds if unless_set and self._thresholds else thresholds
            case Migrate():
                return Migrated(self._migrate(command))
        return None

    def _report(self, with_units: bool) -> RankReport:
        cache, book, state = self._cache, self._book, self._state(with_units=with_units)
        thresholds = self._thresholds or DEFAULT_THRESHOLDS
        return RankReport(
            generation=cache.generation,
            page_size=cache.page_size,
            bytes_per_token=cache.bytes_per_token,
            max_stamp=book.max_stamp,
            paused=book.paused,
            thresholds=thresholds,
            state=state,
            events=[*cache.mover.take_failures(), *self._crossings.since_last(state, thresholds)],
        )

    def _rerank(self, contexts: list[str]) -> None:
        self._book.update(self._cache.order.priorities, contexts)

    def _migrate(self, command: Migrate) -> MigrateReply:
        actions = [action for action in command.actions if action.rank == self._dp_rank]
        is_current = command.generations[self._dp_rank] == self._cache.generation
        if is_current and self._cache.is_managed:
            return self._cache.mover.start(command.batch_id, actions)
        reason: Refusal = "no_such_tier" if is_current else "stale"
        return MigrateReply([], [Skipped(action.hash, reason) for action in actions])
