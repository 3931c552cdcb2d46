"""The page's files, and the one reply that holds all that it shows. It keeps nothing, so every tab shows the same."""

import asyncio
import time
from collections.abc import Callable, Iterable
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import TrafficClass
from aginfer.status.history import SPANS_S
from aginfer.status.metrics import Metrics
from aginfer.status.page.estimates import Estimates, estimate
from aginfer.status.page.figures import Figures, detailed_span_s, summed
from aginfer.status.page.notices import Status
from aginfer.status.page.programs import PAGE_ROWS, TIMELINE_S, Filter, rows, take_census
from aginfer.status.page.steps import Advice

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class Query(Filter, kw_only=True, forbid_unknown_fields=True):
    span_s: int = SPANS_S[0]
    page: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.span_s not in SPANS_S:
            raise ValueError(f"span_s must be one of {SPANS_S}")


class Feed:
    def __init__(
        self, loop: ControlLoop, metrics: Metrics, status: Status, classes: Callable[[], Iterable[TrafficClass]]
    ) -> None:
        self._loop = loop
        self._metrics = metrics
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
        loop, metrics = self._loop, self._metrics
        census = await take_census(loop.tracker.programs.values(), query, clock())
        recent = await summed(metrics.history.steady_slots())
        await asyncio.sleep(0)
        estimates = estimate(loop, metrics, recent, self._classes(), clock())
        known = estimates if isinstance(estimates, Estimates) else None
        reading: dict[str, object] = {"estimates": known, "estimates_unknown": None if known else estimates}
        await asyncio.sleep(0)
        advice = Advice(loop, metrics, recent, self._classes(), known, clock())
        reading |= {"status": self._status.notices(self._classes(), clock()), "next_steps": advice.steps(census)}
        await asyncio.sleep(0)
        page = min(query.page, census.pages - 1)
        listing = {"counts": census.counts, "page": page, "page_rows": PAGE_ROWS, "timeline_s": TIMELINE_S}
        reading["programs"] = listing | {"rows": rows(census.page(page), loop, advice.blames_template(census), clock())}
        await asyncio.sleep(0)
        return reading | await self._figures(query.span_s, clock)

    async def _figures(self, span_s: int, clock: Callable[[], float]) -> dict[str, object]:
        loop, history = self._loop, self._metrics.history
        slots = list(history.slots[span_s := detailed_span_s(history, span_s)])
        figures = Figures(loop, self._metrics, span_s, slots, await summed(slots))
        return {
            "mode": loop.mode,
            "support": loop.support if loop.last_view else None,
            "is_current": loop.view is not None,
            "age_s": history.age_s,
            "covered_s": figures.seconds,
            "load": figures.load(),
            "throughput": figures.throughput(),
            "rebuilds": figures.rebuilds(),
            "wear": figures.wear(),
            "tiers": figures.tiers(),
            "classes": await figures.classes(self._classes(), clock()),
        }


def page_routes() -> list[Route]:
    """The files hold no data, so they need no token."""
    return [
        _route("/" if file.name == "index.html" else f"/page/{file.name}", file.read_bytes(), media_type)
        for file in (files("aginfer.status.page") / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def serve(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, serve)
