"""The state of an engine with no plugin. The engine is asked whether it is up, and the rest is estimated."""

import math
import time

import httpx
import msgspec

from aginfer.link import cache_size
from aginfer.link.announced import announced_support
from aginfer.link.reader import Mismatch
from aginfer.scheduler.loop import STALE_AFTER_S
from aginfer.scheduler.shadow import NO_PLUGIN, CacheSize, ShadowCache
from aginfer.scheduler.view import EngineView

_PROBE_INTERVAL_S = 2.0
"""Each probe is a line in the engine's log."""


class StockSource:
    def __init__(self, client: httpx.AsyncClient, shadow: ShadowCache, cache_tokens: int | None) -> None:
        self._client = client
        self._shadow = shadow
        self._cache_tokens = cache_tokens
        self._answered_at = -math.inf
        self._is_sized = False

    async def read(self) -> tuple[EngineView, bytes]:
        if time.monotonic() - self._answered_at > _PROBE_INTERVAL_S:
            await self._probe()
            self._answered_at = time.monotonic()
        state = self._shadow.state()
        return EngineView(state, time.monotonic()), msgspec.json.encode(state)

    async def _probe(self) -> None:
        try:
            # Every such server has this route, and SGLang's /health would generate a token.
            reply = await self._client.get("/v1/models", timeout=STALE_AFTER_S)
        except httpx.ConnectError:
            self._is_sized = False
            raise
        if reply.status_code in (401, 403):
            raise Mismatch("refuses the daemon: check --engine-api-key")
        if reply.status_code in (404, 405):
            raise Mismatch("has no /v1/models: give the server's address, without /v1")
        reply.raise_for_status()
        if not self._is_sized:
            self._shadow.start_over(await self._size())
            self._is_sized, said = True, await announced_support(self._client)
            self._shadow.support = said if said and said.level == "gated" else NO_PLUGIN

    async def _size(self) -> CacheSize:
        size, given = await cache_size.ask(self._client, STALE_AFTER_S), self._cache_tokens
        if given:
            hbm_tokens = min(given, size.hbm_tokens) if size else given
            return CacheSize(hbm_tokens, given - hbm_tokens)
        if size is None:
            raise Mismatch("does not say how large its cache is: pass --cache-tokens")
        return size
