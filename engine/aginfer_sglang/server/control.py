"""The engine's side of the protocol, above the ranks."""

import asyncio
import secrets
import time
from collections.abc import Sequence

from aginfer.protocol import (
    DEFAULT_THRESHOLDS,
    PROTOCOL,
    EngineState,
    Hint,
    Mark,
    MigrateReply,
    MigrateRequest,
    Skipped,
)
from aginfer.rules import Standing
from aginfer_sglang.messages import Migrate, RankReport, Report, Rerank
from aginfer_sglang.server.hints import HintBook
from aginfer_sglang.server.levels import Levels
from aginfer_sglang.server.link import Link
from aginfer_sglang.server.notifier import Notifier
from aginfer_sglang.server.placement import Placement

_WATCH_INTERVAL_S = 0.25
_SCHEDULER_PATIENCE_S = 3.0


class Control:
    def __init__(self, link: Link, notifier: Notifier) -> None:
        self._link = link
        self._notifier = notifier
        self._book = HintBook()
        self._levels = Levels()
        self._boot_id = secrets.token_hex(6)
        self.placement = Placement(link.ranks)
        self.thresholds = DEFAULT_THRESHOLDS

    async def watch(self) -> None:
        """Expire hints and look for crossings, whether or not a daemon is asking."""
        fetched = await self._notifier.fetch_thresholds()
        if fetched and self.thresholds is DEFAULT_THRESHOLDS:
            self.thresholds = fetched
        while True:
            if expired := self._book.expire(time.monotonic()):
                await self._rerank(expired)
            await self._reports(with_units=False)
            await asyncio.sleep(_WATCH_INTERVAL_S)

    async def state(self) -> EngineState:
        reports = await self._reports(with_units=True)
        return EngineState(
            protocol=PROTOCOL,
            epoch=".".join([self._boot_id, *(str(report.generation) for report in reports)]),
            page_size=reports[0].page_size,
            bytes_per_token=reports[0].bytes_per_token,
            max_stamp=self._book.max_stamp,
            paused=self._book.paused,
            ranks=[report.state for report in reports],
            ready=self._link.ready,
        )

    async def migrate(self, request: MigrateRequest) -> MigrateReply:
        # A flush may be on its way to the ranks, so each checks its own part of the epoch.
        boot_id, *generations = request.epoch.split(".")
        if boot_id != self._boot_id or len(generations) != self._link.ranks or not all(map(str.isdecimal, generations)):
            return MigrateReply([], [Skipped(action.hash, "stale") for action in request.actions])
        answers = await self._link.send(Migrate(request.batch_id, list(map(int, generations)), request.actions))
        strays = [Skipped(action.hash, "unknown") for action in request.actions if not 0 <= action.rank < len(answers)]
        return MigrateReply(
            [name for answer in answers for name in answer.reply.applied],
            [skip for answer in answers for skip in answer.reply.skipped] + strays,
        )

    async def put_hints(self, hints: list[Hint]) -> None:
        await self._rerank(self._book.put_hints(hints, time.monotonic()))

    async def put_marks(self, marks: list[Mark]) -> None:
        ended = [mark.pid for mark in marks if mark.state == "ended"]
        for program in ended:
            self.placement.forget(program)
        await self._rerank(self._book.put_marks(marks, time.monotonic()), ended)

    async def _rerank(self, programs: list[str], ended: Sequence[str] = ()) -> None:
        standings = {program: self._book.standing(program) for program in programs}
        sent = self._link.send(Rerank({key: value and Standing(*value) for key, value in standings.items()}, [*ended]))
        # The channel is ordered, so waiting out a long prefill step would gain nothing. But a scheduler that has
        # stopped answering must not look healthy.
        if self._link.silent_s > _SCHEDULER_PATIENCE_S:
            await sent

    async def _reports(self, *, with_units: bool) -> list[RankReport]:
        reports: list[RankReport] = await self._link.send(Report(with_units))
        for report in reports:
            for failure in report.failures:
                self._notifier.notify(failure)
            for crossing in self._levels.crossings(report.state, self.thresholds):
                self._notifier.notify(crossing)
        return sorted(reports, key=lambda report: report.state.rank)
