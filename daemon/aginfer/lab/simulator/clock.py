"""Virtual time."""

import heapq
import math
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    @property
    def next_event_at(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def time(self) -> float:
        return self.now

    def call_later(self, delay_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now + max(delay_s, 0.0), next(self._order), action))

    def run_until(self, end_s: float) -> None:
        while self._events and self._events[0][0] <= end_s:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = end_s
