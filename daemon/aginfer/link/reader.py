"""Keeps a fresh reading of the engine's state."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Protocol

import httpx
import structlog

from aginfer.errors import DeploymentError
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.settings import READ_INTERVAL_S
from aginfer.scheduler.view import EngineView, memory_tokens

log = structlog.get_logger()

_SHORTEST_GAP_S = 0.02


class Mismatch(Exception):
    """What answered is not an engine that this daemon can work with."""


class Source(Protocol):
    async def read(self) -> tuple[EngineView, bytes]:
        """The state, and its JSON. Raises Mismatch, or httpx.HTTPError if the engine is away."""


class StateReader:
    def __init__(self, source: Source, engine_url: httpx.URL, count_read: Callable[[float], None]) -> None:
        self._source = source
        self._engine_url = engine_url
        self._count_read = count_read
        self._wake = asyncio.Event()
        self._trouble: str | None = None
        self.last_body: bytes | None = None
        self.error: Mismatch | httpx.HTTPError | None = None
        """Why the latest reading failed."""

    def wake(self) -> None:
        self._wake.set()

    async def run(self, loop: ControlLoop, on_contact: Callable[[], None], on_mismatch: Callable[[str], None]) -> None:
        """`on_contact` is called when the engine may have lost what it was sent."""
        while True:
            self._wake.clear()
            earlier = loop.view
            try:
                view = await self._read()
            except Mismatch as mismatch:
                if self.last_body is None:
                    raise DeploymentError(f"the engine at {self._engine_url} {mismatch}") from None
                self._note(mismatch, f"the engine {mismatch}")
                loop.on_failed_reading(is_lasting=True)
                on_mismatch(str(mismatch))
            except httpx.HTTPError as error:
                self._note(error, type(error).__name__)
                loop.on_failed_reading(is_lasting=False)
            else:
                self._trouble = self.error = None
                loop.on_view(view)
                if earlier is None or earlier.state.epoch != view.state.epoch:
                    capacity_tokens = sum(map(memory_tokens, view.state.ranks))
                    support = str(view.state.support)
                    log.info("engine_contact", epoch=view.state.epoch, capacity_tokens=capacity_tokens, support=support)
                    on_contact()
            await asyncio.sleep(_SHORTEST_GAP_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READ_INTERVAL_S - _SHORTEST_GAP_S):
                    await self._wake.wait()

    def _note(self, error: Mismatch | httpx.HTTPError, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("engine_state_unavailable", cause=trouble)
        self._trouble, self.error = trouble, error

    async def _read(self) -> EngineView:
        asked_at = time.monotonic()
        view, self.last_body = await self._source.read()
        self._count_read(time.monotonic() - asked_at)
        return view
