"""Keeps a fresh reading of the engine's state."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import httpx
import msgspec
import structlog

from aginfer.control.loop import READ_INTERVAL_S, STALE_AFTER_S, ControlLoop
from aginfer.errors import DeploymentError
from aginfer.policy.view import EngineView, memory_tokens
from aginfer.protocol import PROTOCOL, EngineState
from aginfer.telemetry.metrics import Metrics

log = structlog.get_logger()

_SHORTEST_GAP_S = 0.02


class _Mismatch(Exception):
    """What answered is not an engine that this daemon can work with."""


class _Versioned(msgspec.Struct):
    protocol: object


class StateReader:
    def __init__(self, client: httpx.AsyncClient, metrics: Metrics) -> None:
        self._client = client
        self._metrics = metrics
        self._wake = asyncio.Event()
        self._trouble: str | None = None
        self.last_body: bytes | None = None

    def wake(self) -> None:
        self._wake.set()

    async def run(self, loop: ControlLoop, on_contact: Callable[[], None], on_mismatch: Callable[[str], None]) -> None:
        """`on_contact` is called when the engine may have lost what it was sent."""
        while True:
            self._wake.clear()
            earlier = loop.view
            try:
                view = await self._read()
            except _Mismatch as mismatch:
                if self.last_body is None:
                    raise DeploymentError(f"the engine at {self._client.base_url} {mismatch}") from None
                self._note(f"the engine {mismatch}")
                loop.on_failed_reading(is_lasting=True)
                on_mismatch(str(mismatch))
            except httpx.HTTPError as error:
                self._note(type(error).__name__)
                loop.on_failed_reading(is_lasting=False)
            else:
                if earlier is None or earlier.state.epoch != view.state.epoch:
                    capacity_tokens = sum(map(memory_tokens, view.state.ranks))
                    log.info("engine_contact", epoch=view.state.epoch, capacity_tokens=capacity_tokens)
                    on_contact()
                self._trouble = None
                loop.on_view(view)
            await asyncio.sleep(_SHORTEST_GAP_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READ_INTERVAL_S - _SHORTEST_GAP_S):
                    await self._wake.wait()

    def _note(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("engine_state_unavailable", cause=trouble)
        self._trouble = trouble

    async def _read(self) -> EngineView:
        asked_at = time.monotonic()
        reply = await self._client.get("/aginfer/state", timeout=STALE_AFTER_S)
        if reply.status_code in (404, 405):
            raise _Mismatch("has no aginfer plugin: start it with `aginfer engine`, or with AGINFER_NOTIFY_URL set")
        if reply.status_code in (401, 403):
            raise _Mismatch("refuses the token: give both sides the same AGINFER_TOKEN, and check --engine-api-key")
        reply.raise_for_status()
        try:
            if (protocol := msgspec.json.decode(reply.content, type=_Versioned).protocol) != PROTOCOL:
                raise _Mismatch(
                    f"speaks protocol {protocol!r}, and this daemon {PROTOCOL}: install one release on both"
                )
            state = msgspec.json.decode(reply.content, type=EngineState)
            if not state.ranks or not all(rank.tiers["hbm"].capacity_tokens for rank in state.ranks):
                raise _Mismatch("reports no HBM")
            view = EngineView(state, asked_at)
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError, ZeroDivisionError) as error:
            raise _Mismatch(f"answers /aginfer/state with something else: {error}") from None
        self.last_body = reply.content
        self._metrics.state_read_seconds.observe(time.monotonic() - asked_at)
        return view
