"""Long reports share the event loop with the relay, so they are made a slice at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def sliced(items: Iterable[T], size: int, weight: Callable[[T], int] = lambda _: 1) -> AsyncIterator[T]:
    """Gives the event loop a turn after every `size` of weight. Pass a copy of whatever may change meanwhile."""
    done = 0
    for item in items:
        yield item
        if (done := done + weight(item)) >= size:
            done = 0
            await asyncio.sleep(0)
