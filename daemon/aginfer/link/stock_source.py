"""The state of an engine with no plugin. The engine is asked for its size and its totals, and the rest is estimated."""

import contextlib
import math
import time

import httpx
import msgspec

from aginfer.link.announced import announced_support
from aginfer.link.cache_size import COUNTS, Counts, ask_counts, ask_size
from aginfer.link.reader import Mismatch
from aginfer.protocol import EngineState
from aginfer.scheduler.loop import STALE_AFTER_S
from aginfer.scheduler.shadow import NO_PLUGIN, CacheSize, ShadowCache
from aginfer.scheduler.view import EngineView

_PROBE_INTERVAL_S = 2.0
"""Each probe is a line in the engine's log."""


class _Model(msgspec.Struct):
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model] = []


class EstimatedView(EngineView):
    """Its tiers are estimates. Its counts are the engine's own, if it has any, and were asked for at `counted_at`."""

    def __init__(self, state: EngineState, read_at: float, counts: Counts | None, counted_at: float) -> None:
        super().__init__(state, read_at)
        self.counts = counts
        self.counted_at = counted_at
        if counts and counts.prefill.steps:
            # The costs are the same on every rank, so one can stand for all.
            state.ranks[0].prefill, state.ranks[0].decode = counts.prefill, counts.decode


class StockSource:
    def __init__(self, client: httpx.AsyncClient, shadow: ShadowCache, cache_tokens: int | None) -> None:
        self._client = client
        self._shadow = shadow
        self._cache_tokens = cache_tokens
        self._asked_at = self._answered_at = -math.inf
        self._is_sized = False
        self._counts_route: str | None = None
        self._counts: Counts | None = None

    async def read(self) -> tuple[EngineView, bytes]:
        if (now := time.monotonic()) - self._answered_at > _PROBE_INTERVAL_S:
            try:
                await self._probe()
            except httpx.ConnectError:
                self._is_sized = False
                raise
            self._asked_at, self._answered_at = now, time.monotonic()
        view = EstimatedView(self._shadow.state(), time.monotonic(), self._counts, self._asked_at)
        return view, msgspec.json.encode(view.state)

    async def _probe(self) -> None:
        if self._is_sized and self._counts_route and self._counts:
            earlier, self._counts = self._counts, await ask_counts(self._client, self._counts_route)
            if self._counts and self._counts.prompt_tokens >= earlier.prompt_tokens:
                return
            # Totals that have fallen are a new engine's.
            self._is_sized = self._counts is None
        max_model_len = await self._ask_max_model_len()
        if not self._is_sized:
            self._shadow.start_over(await self._size(max_model_len))
            said = await announced_support(self._client)
            self._shadow.support = said if said and said.level == "gated" else NO_PLUGIN
            self._counts_route = await self._find_counts()
            self._is_sized = True
        self._counts = await ask_counts(self._client, self._counts_route) if self._counts_route else None

    async def _ask_max_model_len(self) -> int:
        # Every such server has this route, and SGLang's /health would generate a token.
        reply = await self._client.get("/v1/models", timeout=STALE_AFTER_S)
        if reply.status_code in (401, 403):
            raise Mismatch("refuses the daemon: check --engine-api-key")
        if reply.status_code in (404, 405):
            raise Mismatch("has no /v1/models: give the server's address, without /v1")
        reply.raise_for_status()
        with contextlib.suppress(ValueError):
            return max(model.max_model_len or 0 for model in msgspec.json.decode(reply.content, type=_Models).data)
        return 0

    async def _find_counts(self) -> str | None:
        for route in COUNTS:
            if await ask_counts(self._client, route):
                return route
        return None

    async def _size(self, max_model_len: int) -> CacheSize:
        size, doubt = await ask_size(self._client, max_model_len)
        if given := self._cache_tokens:
            hbm_tokens = min(given, size.hbm_tokens) if size and not doubt else given
            return (size or CacheSize(0, 0))._replace(hbm_tokens=hbm_tokens, dram_tokens=given - hbm_tokens)
        if size is None or doubt:
            raise Mismatch(f"{doubt}: pass --cache-tokens")
        return size
