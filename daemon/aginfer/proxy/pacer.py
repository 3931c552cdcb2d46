"""Keeps each round of the event loop short, however many streams have something to write.

The engine writes to all of its streams at each step. Were they all served in one round, a probe or a new request would
wait that long at each of its own steps. A stream that waits here gathers its events, and writes them in one call.
"""

import asyncio
from collections import deque

_STREAMS_PER_ROUND = 32


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._served = 0

    def delay(self) -> asyncio.Future[None] | None:
        """What to wait for, if this round is full. With no timer, a stream waits only for earlier ones' work."""
        if not self._served:
            self._loop.call_soon(self._next_round)
        if self._served < _STREAMS_PER_ROUND:
            self._served += 1
            return None
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def _next_round(self) -> None:
        self._served = min(len(self._waiters), _STREAMS_PER_ROUND)
        for _ in range(self._served):
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
        if self._served:
            self._loop.call_soon(self._next_round)
