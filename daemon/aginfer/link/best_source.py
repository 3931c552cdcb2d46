"""The plugin's reports, or estimates while the plugin says that its engine can only be gated."""

import httpx

from aginfer.link.announced import announced_support
from aginfer.link.plugin_source import NoPlugin, PluginSource
from aginfer.link.reader import Mismatch, Source
from aginfer.scheduler.view import EngineView


class BestSource:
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
                if (said := await announced_support(self._client)) is None or said.level != "gated":
                    raise
        try:
            self._is_gated = True
            return await self._stock.read()
        except (httpx.HTTPError, Mismatch):
            # It may come back with other flags.
            self._is_gated = False
            raise
