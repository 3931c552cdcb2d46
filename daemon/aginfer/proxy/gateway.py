"""What follows from SGLang's gateway being in front: it retries a 503 on another replica, and drops most headers."""

import asyncio
import time
from collections.abc import Mapping

import structlog

from aginfer.proxy.headers import CLASS_HEADER

log = structlog.get_logger()

CARRIED_PREFIX = "x-request-id-"
"""The gateway passes on any header whose name starts so."""
CARRIED_CLASS_HEADER = CARRIED_PREFIX + CLASS_HEADER.removeprefix("x-")
CLASS_NOTICE = {"x-aginfer-notice": f"the gateway drops {CLASS_HEADER}: send {CARRIED_CLASS_HEADER} in its place"}
NOTICE_LIMIT_S = 10.0
"""The longest that a stopping daemon waits for the gateway to notice."""
_SILENCE_S = 2.5
"""The gateway asks a replica for its load every second, for as long as it sends requests there."""


class Gateway:
    """It is known by its sending no `User-Agent`. It adds no header of its own, and drops that of its clients."""

    def __init__(self, is_configured: bool) -> None:
        self.is_present = is_configured
        self.has_tenants = False
        """The gateway's script asks this as it starts, and lets the gateway compare prompts only if there are none."""
        self._asked_at: float | None = None

    def set_tenants(self, has_tenants: bool) -> None:
        if has_tenants and not self.has_tenants and self._asked_at:
            log.warning("gateway_predates_tenants", hint="restart the gateway, so that it stops comparing prompts")
        self.has_tenants = has_tenants

    def on_asked_for_load(self, headers: Mapping[str, str]) -> None:
        if "user-agent" in headers:
            return
        if not self.is_present:
            log.warning("gateway_unknown", hint="a gateway is in front. Give --gateway-url, or no load can be shed")
        self.is_present, self._asked_at = True, time.monotonic()

    def has_sent(self, headers: Mapping[str, str]) -> bool:
        return self.is_present and "user-agent" not in headers

    async def until_it_has_noticed(self) -> None:
        """Returns when it has stopped sending requests here, and at once if there is no gateway."""
        deadline = time.monotonic() + NOTICE_LIMIT_S
        while self._asked_at and (left_s := min(self._asked_at + _SILENCE_S, deadline) - time.monotonic()) > 0:
            await asyncio.sleep(left_s)
