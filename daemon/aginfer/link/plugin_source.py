"""The state of an engine that has the plugin, which reports it."""

import time

import httpx
import msgspec

from aginfer.control_token import MISMATCH_FIX
from aginfer.link.reader import Mismatch
from aginfer.protocol import PROTOCOL, EngineState
from aginfer.scheduler.loop import STALE_AFTER_S
from aginfer.scheduler.view import EngineView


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
