"""The one task that sends intents to the engine, a request at a time, and the log of how it keeps up."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import httpx
import msgspec
import structlog

from aginfer.link.queue import Batch, IntentQueue
from aginfer.protocol import ENDPOINTS, HintsRequest, MarksRequest, MigrateReply, MigrateRequest

log = structlog.get_logger()

_SAMPLES_A_LINE = 240


class OrderMeter(Protocol):
    def count_order(self, endpoint: str) -> None: ...

    def count_order_failure(self, endpoint: str) -> None: ...

    def count_migrations(self, reply: MigrateReply) -> None: ...


@dataclass(frozen=True)
class Timing:
    count_silence_every_s: float = 3.0
    give_up_after_s: float = 30.0
    first_back_off_s: float = 0.05
    longest_back_off_s: float = 2.0


class Sender:
    def __init__(
        self,
        queue: IntentQueue,
        client: httpx.AsyncClient,
        metrics: OrderMeter,
        on_migrated: Callable[[], None],
        timing: Timing = Timing(),
    ) -> None:
        self._queue = queue
        self._client = client
        self._metrics = metrics
        self._on_migrated = on_migrated
        self._timing = timing
        self._wake = asyncio.Event()
        self._batch_ids = itertools.count(1)
        self.consecutive_failures = 0
        self.recent_errors: deque[dict[str, object]] = deque(maxlen=20)
        self.demoted_at = -math.inf
        """When the latest batch that takes KV out of HBM ended. It is infinite while one is out."""

    def wake(self) -> None:
        self._wake.set()

    def stand_down(self) -> None:
        """The engine answers and takes no orders, so none is owed, and no delivery could end a run of failures."""
        self._queue.clear()
        self.consecutive_failures = 0

    def count_failure(self, endpoint: str, error: str) -> None:
        self.consecutive_failures += 1
        self._metrics.count_order_failure(endpoint)
        self.recent_errors.append({"time": time.time(), "endpoint": endpoint, "error": error})
        if self.consecutive_failures.bit_count() == 1:
            log.warning("outbound_failed", endpoint=endpoint, error=error, consecutive=self.consecutive_failures)

    async def run(self) -> None:
        back_off_s = 0.0
        while True:
            if not self._queue:
                self._wake.clear()
                await self._wake.wait()
            delivered = True
            for endpoint in ENDPOINTS:
                if batch := self._queue.take(endpoint, time.monotonic()):
                    delivered &= await self._deliver(batch)
            longer_s = min(back_off_s * 2 or self._timing.first_back_off_s, self._timing.longest_back_off_s)
            back_off_s = 0.0 if delivered else longer_s
            await asyncio.sleep(back_off_s)

    async def _deliver(self, batch: Batch) -> bool:
        if demotes := batch.endpoint == "migrate" and any("hbm" in order.remove_tiers for order in batch.orders):
            self.demoted_at = math.inf
        request = asyncio.create_task(self._send(batch))
        silences = round(self._timing.give_up_after_s / self._timing.count_silence_every_s)
        try:
            for _ in range(silences):
                await asyncio.wait([request], timeout=self._timing.count_silence_every_s)
                error = request.result() if request.done() else "no answer"
                if error is None:
                    self.consecutive_failures = 0
                    self._queue.delivered()
                    return True
                self.count_failure(batch.endpoint, error)
                if request.done():
                    break
        finally:
            if demotes:
                self.demoted_at = time.monotonic()
            request.cancel()
            await asyncio.wait([request])
        self._queue.failed(batch)
        return False

    async def _send(self, batch: Batch) -> str | None:
        """Returns what went wrong, if anything did."""
        method, body = "PUT", batch.orders[0]
        if batch.endpoint == "migrate":
            method, body = "POST", MigrateRequest(f"batch-{next(self._batch_ids)}", batch.epoch, batch.orders)
        elif batch.endpoint == "hints":
            body = HintsRequest(batch.orders)
        elif batch.endpoint == "program_paused":
            body = MarksRequest(batch.orders)
        self._metrics.count_order(batch.endpoint)
        try:
            reply = await self._client.request(method, f"/aginfer/{batch.endpoint}", content=msgspec.json.encode(body))
        except httpx.HTTPError as error:
            return repr(error)
        if not reply.is_success:
            return f"HTTP {reply.status_code}"
        if batch.endpoint == "migrate":
            try:
                self._metrics.count_migrations(msgspec.json.decode(reply.content, type=MigrateReply))
            except msgspec.DecodeError as error:
                log.warning("migrate_reply_unreadable", error=str(error))
            self._on_migrated()
        return None


async def log_summaries(queue: IntentQueue, interval_s: float = 60.0) -> None:
    """The queue's recent past as a log line, for those who have no Prometheus."""
    while True:
        depths, ages_ms = [], []
        started = time.monotonic()
        try:
            for _ in range(_SAMPLES_A_LINE):
                depths.append(len(queue))
                ages_ms.append(round(queue.oldest_age_s(time.monotonic()) * 1000))
                await asyncio.sleep(interval_s / _SAMPLES_A_LINE)
        finally:
            # Also when cancelled, since the last seconds before an exit are the ones that get read.
            log.info(
                "daemon_obs_summary",
                window_s=round(time.monotonic() - started, 1),
                **_spread("outbound_depth", depths),
                **_spread("outbound_oldest_age_ms", ages_ms),
            )


def _spread(name: str, samples: list[int]) -> dict[str, int]:
    ordered = sorted(samples)
    shares = {"p50": 0.5, "p99": 0.99, "max": 1.0}
    return {f"{name}_{label}": ordered[math.ceil(share * len(ordered)) - 1] for label, share in shares.items()}
