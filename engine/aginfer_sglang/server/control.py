"""The engine's side of the protocol, above the ranks."""

import asyncio
import zlib
from typing import Any, Protocol

from aginfer.protocol import (
    PROTOCOL,
    EngineState,
    Hint,
    Mark,
    MigrateReply,
    MigrateRequest,
    Skipped,
    Support,
    Thresholds,
    program_of_context,
)
from aginfer_sglang.messages import Command, Migrate, PutHints, PutMarks, PutThresholds, RankReport, Report
from aginfer_sglang.server.notifier import Notifier

_WATCH_INTERVAL_S = 0.25
_SCHEDULER_PATIENCE_S = 3.0
_STOP_NOTICE_S = 3.0


class Link(Protocol):
    """An ordered channel to every scheduler."""

    boot_id: str
    ranks: int
    """Data-parallel ones."""
    workers: int
    """The HTTP processes, each of which has a link."""

    @property
    def ready(self) -> bool: ...

    @property
    def stopping(self) -> bool: ...

    @property
    def silent_s(self) -> float:
        """How long the oldest unanswered call has waited."""

    def send(self, command: Command) -> asyncio.Future[list[Any]]:
        """Send now. The future gives one answer a rank, in no set order, and need not be awaited."""


class Control:
    def __init__(self, link: Link, notifier: Notifier, support: Support) -> None:
        self._link = link
        self._notifier = notifier
        self._support = support

    @property
    def is_stopping(self) -> bool:
        return self._link.stopping

    def rank_of(self, context: str) -> int | None:
        """For a request that names no rank, as in observe mode. Its program stays on one, where its KV is."""
        ranks = self._link.ranks
        return zlib.crc32(program_of_context(context).encode()) % ranks if ranks > 1 else None

    async def watch(self) -> None:
        """Have hints expire and crossings told, whether or not a daemon is asking."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._notifier.run())
            if fetched := await self._notifier.fetch_thresholds():
                await self._tell(PutThresholds(fetched, unless_set=True))
            while True:
                await self._reports(with_units=False)
                await asyncio.sleep(_WATCH_INTERVAL_S * self._link.workers)

    async def until_it_may_stop(self) -> None:
        """After SIGTERM, the daemon needs a moment to notice, and to send in the streams that it cannot hand back."""
        while not self.is_stopping:
            await asyncio.sleep(_WATCH_INTERVAL_S)
        await asyncio.sleep(_STOP_NOTICE_S)

    async def state(self) -> EngineState:
        reports = await self._reports(with_units=True)
        return EngineState(
            protocol=PROTOCOL,
            epoch=".".join([self._link.boot_id, *(str(report.generation) for report in reports)]),
            page_size=reports[0].page_size,
            bytes_per_token=reports[0].bytes_per_token,
            max_stamp=reports[0].max_stamp,
            paused=reports[0].paused,
            ranks=[report.state for report in reports],
            ready=self._link.ready,
            stopping=self._link.stopping,
            support=self._support,
            codec=self._support.codec,
        )

    async def migrate(self, request: MigrateRequest) -> MigrateReply:
        # A flush may be on its way to the ranks, so each checks its own part of the epoch.
        link, (boot_id, *generations) = self._link, request.epoch.split(".")
        if boot_id != link.boot_id or len(generations) != link.ranks or not all(map(str.isdecimal, generations)):
            return MigrateReply([], [Skipped(action.hash, "stale") for action in request.actions])
        answers = await link.send(Migrate(request.batch_id, list(map(int, generations)), request.actions))
        strays = [Skipped(action.hash, "unknown") for action in request.actions if not 0 <= action.rank < len(answers)]
        return MigrateReply(
            [name for answer in answers for name in answer.reply.applied],
            [skip for answer in answers for skip in answer.reply.skipped] + strays,
        )

    async def put_hints(self, hints: list[Hint]) -> None:
        await self._tell(PutHints(hints))

    async def put_marks(self, marks: list[Mark]) -> None:
        await self._tell(PutMarks(marks))

    async def thresholds(self) -> Thresholds:
        return (await self._reports(with_units=False))[0].thresholds

    async def put_thresholds(self, thresholds: Thresholds) -> Thresholds:
        await self._tell(PutThresholds(thresholds))
        return thresholds

    async def _tell(self, command: Command) -> None:
        sent = self._link.send(command)
        # The channel is ordered, so waiting out a long prefill step would gain nothing. But a scheduler that has
        # stopped answering must not look healthy.
        if self._link.silent_s > _SCHEDULER_PATIENCE_S:
            await sent

    async def _reports(self, *, with_units: bool) -> list[RankReport]:
        reports: list[RankReport] = await self._link.send(Report(with_units))
        for report in reports:
            for event in report.events:
                self._notifier.notify(event)
        return sorted(reports, key=lambda report: report.state.rank)
