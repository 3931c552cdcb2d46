"""All that the page shows, in one reply. The page keeps nothing, so every tab shows the same."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from aginfer.scheduler.classes import TrafficClass
from aginfer.scheduler.loop import ControlLoop
from aginfer.status.page.advice import next_steps
from aginfer.status.page.figures import Figures
from aginfer.status.page.listing import PAGE_ROWS, Group, take_census
from aginfer.status.page.rows import TIMELINE_S, rows
from aginfer.status.page.status import Status
from aginfer.telemetry.history import SLOTS, SPANS_S, History


class Query(msgspec.Struct):
    span_s: int = SPANS_S[0]
    search: Annotated[str, msgspec.Meta(max_length=1024)] = ""
    group: Group = "all"
    page: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.span_s not in SPANS_S:
            raise ValueError(f"span_s must be one of {SPANS_S}")


class Feed:
    def __init__(
        self, loop: ControlLoop, history: History, status: Status, classes: Callable[[], Iterable[TrafficClass]]
    ) -> None:
        self._loop = loop
        self._history = history
        self._status = status
        self._classes = classes

    async def serve(self, request: Request) -> Response:
        try:
            query = msgspec.convert(dict(request.query_params), Query, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(400, str(error)) from None
        body = msgspec.json.encode(await self.read(query, time.monotonic))
        return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")

    async def read(self, query: Query, clock: Callable[[], float]) -> dict[str, object]:
        """It yields to the event loop between its parts, so that no stream waits for the whole."""
        loop = self._loop
        census = await take_census(loop.tracker.programs.values(), query.search, query.group, clock())
        page = min(query.page, census.pages - 1)
        shown = census.page(page)
        await asyncio.sleep(0)
        listing = {"counts": census.counts, "page": page, "page_rows": PAGE_ROWS, "timeline_s": TIMELINE_S}
        reading: dict[str, object] = {"programs": listing | {"rows": rows(shown, loop, clock())}}
        await asyncio.sleep(0)
        reading["status"] = self._status.notices(self._classes(), clock())
        await asyncio.sleep(0)
        reading["next_steps"] = next_steps(loop, self._history.latest(SPANS_S[0]), census)
        await asyncio.sleep(0)
        return reading | self._figures(query.span_s, clock())

    def _figures(self, span_s: int, now: float) -> dict[str, object]:
        loop, figures = self._loop, Figures(self._loop, self._history.slots[span_s])
        return {
            "mode": loop.mode,
            "support": loop.support if loop.last_view else None,
            "is_current": loop.view is not None,
            "age_s": self._history.age_s,
            "span_s": span_s,
            "slots": SLOTS,
            "load": figures.load(),
            "throughput": figures.throughput(),
            "rebuilds": figures.rebuilds(),
            "wear": figures.wear(),
            "classes": figures.classes(self._classes(), now),
            "obstacles": figures.obstacles(),
            "tiers": figures.tiers(),
        }
