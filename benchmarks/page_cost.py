"""Times what the live page asks of the daemon with 10,000 programs, and the longest that it holds the event loop.

A quarter of the programs are in the engine and a quarter are held, as in policy_pass.py. The history is full.
"""

import asyncio
import json
import platform
import sys
import time
from collections.abc import Awaitable, Callable
from statistics import median
from unittest.mock import Mock

import msgspec
from policy_pass import NOW, populate

from aginfer.protocol import Work
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import EngineView
from aginfer.status.history import SPANS_S, ServedTurn
from aginfer.status.metrics import Metrics
from aginfer.status.page.notices import Status
from aginfer.status.page.routes import Feed, Query
from aginfer.status.sampler import Sampler

PROGRAMS = 10_000
REPEATS = 50
QUERIES = {"first page": Query(), "last page": Query(page=PROGRAMS), "search": Query(search="p99")}


async def steps_ms(job: Awaitable[object]) -> list[float]:
    """The time of each stretch between two turns of the event loop. The thread's clock leaves out other processes."""
    task, steps = asyncio.ensure_future(job), []
    while not task.done():
        started = time.thread_time()
        await asyncio.sleep(0)
        steps.append((time.thread_time() - started) * 1000)
    await task
    return steps


async def measure(case: str, job: Callable[[], Awaitable[object]]) -> dict[str, object]:
    runs = [await steps_ms(job()) for _ in range(REPEATS)]
    return {
        "case": case,
        "total_p50_ms": round(median(map(sum, runs)), 1),
        "longest_step_p50_ms": round(median(map(max, runs)), 1),
        "longest_step_max_ms": round(max(map(max, runs)), 1),
    }


async def main() -> None:
    tracker, state = populate(PROGRAMS)
    metrics, view = Metrics(), EngineView(state, NOW)
    loop = ControlLoop(Policy(PolicySettings(), tracker), Mock(time=lambda: NOW), Mock())
    loop.on_view(view)
    loop.policy.decide(view, NOW)
    sampler = Sampler(loop, metrics)
    for rank in state.ranks:
        rank.prefill = rank.decode = Work(steps=100, tokens=10_000, seconds=1.0)
        loop.policy.costs.observe(rank)
    metrics.history.turns.extend(ServedTurn(NOW - n / 10, 1.0, n % 60, 20_000, 19_000) for n in range(1000, 0, -1))
    for _ in range(SPANS_S[0]):
        metrics.history.open.totals["served_turns"] += 10
        sampler.sample(NOW, 1.0)
    status = Status(loop, Mock(error=None), Mock(consecutive_failures=0), metrics)
    feed = Feed(loop, metrics, status, lambda: [TrafficClass()])

    async def reply(query: Query) -> bytes:
        return msgspec.json.encode(await feed.read(query, lambda: NOW))

    async def sample() -> None:
        sampler.sample(NOW, 1.0)

    async def policy_pass() -> None:
        loop.policy.decide(view, NOW)

    rows = [await measure(case, lambda query=query: reply(query)) for case, query in QUERIES.items()]
    rows += [await measure("the sample of each second", sample), await measure("a policy pass", policy_pass)]
    result = {"format": "aginfer-page-cost", "version": 1, "python": platform.python_version(), "programs": PROGRAMS}
    sys.stdout.write(json.dumps(result | {"reply_bytes": len(await reply(Query())), "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
