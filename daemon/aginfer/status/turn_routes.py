"""The operator's routes that look back at turns: one by one, and summed."""

from collections.abc import Callable, Iterable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from aginfer.proxy.callers import DIGEST_DIGITS
from aginfer.proxy.errors import json_response
from aginfer.proxy.journal import Journal
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import TrafficClass
from aginfer.status.routes import Handler
from aginfer.status.usage import Usage

T = TypeVar("T")
_Text = Annotated[str, Meta(min_length=1)]


class _Query(Struct, forbid_unknown_fields=True):
    class_name: _Text | None = field(default=None, name="class")


class _TurnsQuery(_Query):
    id: _Text | None = None
    program: _Text | None = None
    q: _Text | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class _UsageQuery(_Query):
    key: Annotated[str, Meta(pattern="^([0-9a-fA-F]{12}|[0-9a-fA-F]{64}|none|other)$")] | None = None


class TurnRoutes:
    def __init__(
        self, loop: ControlLoop, journal: Journal, usage: Usage, classes: Callable[[], Iterable[TrafficClass]]
    ) -> None:
        self._loop = loop
        self._journal = journal
        self._usage = usage
        self._classes = classes

    def routes(self, guard: Callable[[Handler], Handler]) -> list[Route]:
        return [Route("/aginfer/turns", guard(self._turns)), Route("/aginfer/usage", guard(self._used))]

    async def _turns(self, request: Request) -> Response:
        query = _query_of(request, _TurnsQuery)
        if sum(map(bool, (query.id, query.program, query.q))) > 1:
            raise HTTPException(400, "give only one of `id`, `program` and `q`")
        self._classes_in(query)
        found = self._journal.find(query.id or query.q, query.program or query.q, query.limit, query.class_name)
        return json_response({"turns": found})

    async def _used(self, request: Request) -> Response:
        query = _query_of(request, _UsageQuery)
        key = query.key and query.key[:DIGEST_DIGITS].lower()
        return json_response(self._usage.report(self._loop.tracker, self._classes_in(query), key))

    def _classes_in(self, query: _Query) -> list[str]:
        """A misspelt class must not pass for one that has done nothing."""
        names = self._usage.class_names(self._classes())
        if query.class_name not in (None, *names):
            raise HTTPException(400, f"there is no class {query.class_name!r}. The classes are {', '.join(names)}")
        return [query.class_name] if query.class_name else names


def _query_of(request: Request, kind: type[T]) -> T:
    if len(fields := dict(request.query_params)) < len(request.query_params.multi_items()):
        raise HTTPException(400, "a field of the query may be given only once")
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(400, str(error)) from None
