"""Where the engine's state comes from: its plugin's reports, or else an estimate."""

import contextlib
import math
import time

import httpx
import msgspec

from aginfer.control_token import MISMATCH_FIX
from aginfer.link.reader import Mismatch, Source
from aginfer.link.stock import COUNTS, Counts, Description, ask_counts, ask_support, describe
from aginfer.protocol import PROTOCOL, EngineState, Support
from aginfer.scheduler.loop import STALE_AFTER_S
from aginfer.scheduler.shadow import NO_PLUGIN, CacheSize, ShadowCache
from aginfer.scheduler.view import EngineView

_PROBE_INTERVAL_S = 2.0
"""Each probe is a line in the engine's log."""
_SEARCH_INTERVAL_S = 30.0
"""For the engine's totals, which one that has only just started may not have yet."""


class _Versioned(msgspec.Struct):
    protocol: object


class NoPlugin(Mismatch):
    pass


class PluginSource:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client

    async def read(self) -> tuple[EngineView, bytes]:
        asked_at = time.monotonic()
        reply = await self._client.get("/aginfer/state", timeout=STALE_AFTER_S)
        if reply.status_code in (404, 405):
            raise NoPlugin(
                "has no aginfer plugin: start it with `aginfer engine`, or with AGINFER_NOTIFY_URL set. "
                "To schedule for it as it is, pass --engine-kind stock"
            )
        if reply.status_code in (401, 403):
            raise Mismatch(f"refuses the token: {MISMATCH_FIX}, and check --engine-api-key")
        reply.raise_for_status()
        try:
            if (protocol := msgspec.json.decode(reply.content, type=_Versioned).protocol) != PROTOCOL:
                raise Mismatch(f"speaks protocol {protocol!r}, and this daemon {PROTOCOL}: install one release on both")
            state = msgspec.json.decode(reply.content, type=EngineState)
            if not state.ranks or not all(rank.tiers["hbm"].capacity_tokens for rank in state.ranks):
                raise Mismatch("reports no HBM")
            view = EngineView(state, asked_at)
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError, ZeroDivisionError) as error:
            raise Mismatch(f"answers /aginfer/state with something else: {error}") from None
        return view, reply.content


class _Model(msgspec.Struct):
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model] = []


class EstimatedView(EngineView):
    """Its tiers are estimates. Its counts are the engine's own, if it has any, and were asked for at `counted_at`."""

    def __init__(
        self, state: EngineState, read_at: float, counts: Counts | None, counted_at: float, reports_hits: bool
    ) -> None:
        super().__init__(state, read_at)
        self.counts = counts
        self.counted_at = counted_at
        self.reports_hits = reports_hits
        if counts and counts.prefill.steps:
            # The costs are the same on every rank, so one can stand for all.
            state.ranks[0].prefill, state.ranks[0].decode = counts.prefill, counts.decode


def _support_of(said: Description) -> Support:
    """A plugin that could do more is only gated here, and still heeds the salt's header."""
    theirs = said.support or NO_PLUGIN
    isolates_keys = theirs.isolates_keys or not said.has_prefix_cache
    return msgspec.structs.replace(theirs if theirs.level == "gated" else NO_PLUGIN, isolates_keys=isolates_keys)


class StockSource:
    """For an engine with no plugin. It is asked for its size and its totals, and the rest is estimated."""

    def __init__(self, client: httpx.AsyncClient, shadow: ShadowCache, cache_tokens: int | None) -> None:
        self._client = client
        self._shadow = shadow
        self._cache_tokens = cache_tokens
        self._asked_at = self._answered_at = self._searched_at = -math.inf
        self._is_sized = self._reports_hits = False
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
        view = EstimatedView(self._shadow.state(), time.monotonic(), self._counts, self._asked_at, self._reports_hits)
        view.real_sizes = self._shadow.real_sizes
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
            said = await describe(self._client, max_model_len)
            self._shadow.start_over(self._size(said))
            self._shadow.support = _support_of(said)
            self._reports_hits = said.reports_hits
            self._is_sized, self._counts_route, self._searched_at = True, None, -math.inf
        if not self._counts_route and time.monotonic() - self._searched_at > _SEARCH_INTERVAL_S:
            self._counts_route, self._searched_at = await self._find_counts(), time.monotonic()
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

    def _size(self, said: Description) -> CacheSize:
        size, doubt = said.size, said.doubt
        if given := self._cache_tokens:
            hbm_tokens = min(given, size.hbm_tokens) if size and not doubt else given
            return (size or CacheSize(0, 0))._replace(hbm_tokens=hbm_tokens, dram_tokens=given - hbm_tokens)
        if size is None or doubt:
            raise Mismatch(f"{doubt}: pass --cache-tokens")
        return size


class BestSource:
    """The plugin's reports, or estimates while the plugin says that its engine can only be gated."""

    def __init__(self, client: httpx.AsyncClient, stock: Source) -> None:
        self._client = client
        self._plugin = PluginSource(client)
        self._stock = stock
        self._is_gated = False

    async def read(self) -> tuple[EngineView, bytes]:
        if not self._is_gated:
            try:
                return await self._plugin.read()
            except NoPlugin:
                # An engine that says nothing has lost its plugin, which must not pass for a choice.
                if (said := await ask_support(self._client)) is None or said.level != "gated":
                    raise
        try:
            self._is_gated = True
            return await self._stock.read()
        except (httpx.HTTPError, Mismatch):
            # It may come back with other flags.
            self._is_gated = False
            raise
