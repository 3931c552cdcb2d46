"""Keeps each round of the event loop short, however many streams have something to write.

The engine writes to all of its streams at each step. Were they all served in one round, a probe or a new request would
wait that long at each of its own steps. A stream that waits here gathers its events, and writes them in one call.
"""

import asyncio
from collections import deque

_STREAMS_PER_ROUND = 32


class Pacer:
    def __init__(self) -> None:
        self._waiters: deque[asyncio.Future[None]] = deque()

    def wake(self, waiter: asyncio.Future[None]) -> None:
        """In the order of the calls. It sets no timer, so a waiter is delayed only by the work of those before it."""
        if not self._waiters:
            waiter.get_loop().call_soon(self._round)
        self._waiters.append(waiter)

    def _round(self) -> None:
        for _ in range(min(len(self._waiters), _STREAMS_PER_ROUND)):
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
        if self._waiters:
            asyncio.get_running_loop().call_soon(self._round)
