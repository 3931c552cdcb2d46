"""The engine's calls to the daemon. They are best-effort: nothing in the engine waits for one.

Any exception counts as a failed call: under uvloop, httpx lets others than its own out when a connection is reset.
"""

import asyncio
import contextlib
import logging

import httpx
import msgspec

from aginfer.protocol import TOKEN_HEADER, Event, Thresholds

logger = logging.getLogger(__name__)


class Notifier:
    def __init__(self, url: str, token: str | None) -> None:
        """`url` is the daemon's address, or the full address of its webhook."""
        given = httpx.URL(url)
        self._event_url = given.join("/aginfer/event") if given.path == "/" else given
        headers = {"content-type": "application/json"} | ({TOKEN_HEADER: token} if token else {})
        self._client = httpx.AsyncClient(headers=headers, timeout=2.0, trust_env=False)
        self._events: asyncio.Queue[Event] = asyncio.Queue(maxsize=256)

    def notify(self, event: Event) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._events.put_nowait(event)

    async def fetch_thresholds(self) -> Thresholds | None:
        """None if the daemon is not up yet, in which case it sends them once it is."""
        try:
            reply = await self._client.get(self._event_url.join("thresholds"))
            return msgspec.json.decode(reply.raise_for_status().content, type=Thresholds)
        except Exception as error:
            logger.info("aginfer: no thresholds from the daemon yet (%r)", error)
            return None

    async def run(self) -> None:
        reachable = True
        try:
            while True:
                event = await self._events.get()
                try:
                    reply = await self._client.post(self._event_url, content=msgspec.json.encode(event))
                    reply.raise_for_status()
                    reachable = True
                except Exception as error:
                    if reachable:
                        logger.warning("aginfer: the daemon is not taking webhooks (%r)", error)
                    reachable = False
        finally:
            await self._client.aclose()
