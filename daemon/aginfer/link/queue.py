"""The intents that await delivery. It holds one for each key, so its size is bounded by the keys."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from aginfer.protocol import ENDPOINTS, Endpoint, Hint, Mark, Migration, Thresholds

LAPSE_S = 30.0


@dataclass(slots=True)
class Intent:
    order: Any
    decided_at: float
    waiting_since: float
    """Older than `decided_at` if the intent stands in for earlier work that was never delivered."""


@dataclass(frozen=True)
class Batch:
    endpoint: Endpoint
    intents: dict[Hashable, Intent]
    epoch: str

    @property
    def orders(self) -> list[Any]:
        return [intent.order for intent in self.intents.values()]


class IntentQueue:
    """
    - The latest intent for a key wins, except that for hints the highest stamp does.
    - At most one batch is out at a time.
    - A failed batch returns unless superseded. Migrations never return.
    - Work that goes undelivered hands its age on, unless nothing is left to take it.
    """

    def __init__(self, migration_freshness_s: float) -> None:
        self._freshness_s = migration_freshness_s or float("inf")
        self._waiting: dict[Endpoint, dict[Hashable, Intent]] = {endpoint: {} for endpoint in ENDPOINTS}
        self._epoch = ""
        self.in_flight: Batch | None = None
        self.coalesced: Counter[Endpoint] = Counter()
        self.lapsed: Counter[Endpoint] = Counter()

    def __len__(self) -> int:
        return sum(self.depths().values())

    def depths(self) -> dict[Endpoint, int]:
        depths = {endpoint: len(intents) for endpoint, intents in self._waiting.items()}
        if self.in_flight:
            depths[self.in_flight.endpoint] += len(self.in_flight.intents)
        return depths

    def oldest_age_s(self, now: float) -> float:
        return now - min((intent.waiting_since for intent in self._undelivered()), default=now)

    def put_marks(self, marks: Iterable[Mark], now: float) -> None:
        for mark in marks:
            self._put("program_paused", mark.context, mark, now)

    def put_hints(self, hints: Iterable[Hint], now: float) -> None:
        for hint in hints:
            self._put("hints", hint.context, hint, now)

    def put_thresholds(self, thresholds: Thresholds, now: float) -> None:
        self._put("thresholds", None, thresholds, now)

    def put_migrations(self, epoch: str, migrations: Iterable[Migration], now: float) -> None:
        void = []
        if epoch != self._epoch:
            void, self._waiting["migrate"], self._epoch = list(self._waiting["migrate"].values()), {}, epoch
        for migration in migrations:
            self._put("migrate", (migration.rank, migration.hash), migration, now)
        self.lapsed["migrate"] += len(void)
        self._hand_on(void)

    def expire(self, now: float) -> None:
        gone = []
        for endpoint, intents in self._waiting.items():
            limit_s = self._freshness_s if endpoint == "migrate" else LAPSE_S
            for key in [key for key, intent in intents.items() if now - intent.decided_at > limit_s]:
                gone.append(intents.pop(key))
                self.lapsed[endpoint] += 1
        self._hand_on(gone)

    def clear(self) -> None:
        for endpoint, intents in self._waiting.items():
            self.lapsed[endpoint] += len(intents)
            intents.clear()

    def take(self, endpoint: Endpoint, now: float) -> Batch | None:
        """Everything for one endpoint, to be answered with `delivered` or `failed`."""
        if self.in_flight:
            raise RuntimeError("a batch is already in flight")
        if self._waiting[endpoint]:
            self.expire(now)
        if intents := self._waiting[endpoint]:
            self.in_flight, self._waiting[endpoint] = Batch(endpoint, intents, self._epoch), {}
        return self.in_flight

    def delivered(self) -> None:
        self.in_flight = None

    def failed(self, batch: Batch) -> None:
        self.in_flight = None
        if batch.endpoint == "migrate":
            self._hand_on(list(batch.intents.values()))
            return
        newer, self._waiting[batch.endpoint] = self._waiting[batch.endpoint], dict(batch.intents)
        for key, intent in newer.items():
            self._merge(batch.endpoint, key, intent)

    def _put(self, endpoint: Endpoint, key: Hashable, order: object, now: float) -> None:
        self._merge(endpoint, key, Intent(order, now, now))

    def _merge(self, endpoint: Endpoint, key: Hashable, intent: Intent) -> None:
        # Taken out and put back, so that migrations keep the leaf-first order of the latest plan.
        if earlier := self._waiting[endpoint].pop(key, None):
            self.coalesced[endpoint] += 1
            since = min(earlier.waiting_since, intent.waiting_since)
            if endpoint == "hints" and earlier.order.stamp > intent.order.stamp:
                intent = earlier
            intent.waiting_since = since
        self._waiting[endpoint][key] = intent

    def _undelivered(self) -> Iterator[Intent]:
        for intents in self._waiting.values():
            yield from intents.values()
        if self.in_flight:
            yield from self.in_flight.intents.values()

    def _hand_on(self, gone: list[Intent]) -> None:
        if gone and (heir := min(self._undelivered(), key=lambda intent: intent.waiting_since, default=None)):
            heir.waiting_since = min(heir.waiting_since, *(intent.waiting_since for intent in gone))
