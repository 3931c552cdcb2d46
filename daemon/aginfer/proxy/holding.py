"""Holds turns at the gate, within limits."""

import asyncio
from collections import Counter

from starlette.exceptions import HTTPException

from aginfer.proxy.errors import RETRY_SOON, SHUTTING_DOWN
from aginfer.scheduler.loop import ControlLoop, Verdict
from aginfer.scheduler.model import Turn

_DISMISSALS = {"draining": SHUTTING_DOWN, "aborted": "an operator aborted the held requests"}


class Holding:
    def __init__(self, loop: ControlLoop, max_turns: int, max_bytes: int) -> None:
        self._loop = loop
        self._max_turns = max_turns
        self._max_bytes = max_bytes
        self._size_bytes = 0
        self._by_class: Counter[str] = Counter()
        """By name, so that a count outlasts a reload."""
        self._is_draining = False

    def submit(self, turn: Turn) -> asyncio.Future[Verdict]:
        """It is done at once unless the turn is held."""
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        # A client that leaves cancels it a moment before its handler closes the accounts.
        self._loop.submit(turn, lambda word: None if verdict.cancelled() else verdict.set_result(word))
        return verdict

    async def hold(self, turn: Turn, verdict: asyncio.Future[Verdict], size_bytes: int) -> None:
        """Returns once the turn is admitted, or raises its refusal."""
        name, max_held = turn.terms.traffic_class.name, turn.terms.traffic_class.max_held
        if len(self._loop.tracker.held) > self._max_turns or self._size_bytes + size_bytes > self._max_bytes:
            raise HTTPException(429, "too many requests are waiting for the cache", RETRY_SOON)
        if max_held is not None and self._by_class[name] >= max_held:
            raise HTTPException(429, f"too many requests of the class `{name}` are waiting", RETRY_SOON)
        self._size_bytes += size_bytes
        self._by_class[name] += 1
        try:
            word = "draining" if self._is_draining else await verdict
        finally:
            self._size_bytes -= size_bytes
            self._by_class[name] -= 1
        if word != "admitted":
            raise HTTPException(503, _DISMISSALS[word], RETRY_SOON)

    def drain(self) -> None:
        self._is_draining = True
        self._loop.dismiss_held("draining")
