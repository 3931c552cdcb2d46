"""The outbound queue and its sender, over a real socket to a fake engine."""

import asyncio
import contextlib
import time

import httpx
from aiohttp import web

from aginfer.link.queue import IntentQueue
from aginfer.link.sender import Sender, Timing
from aginfer.protocol import Hint, Mark, Migration
from aginfer.status.metrics import Metrics
from harness.daemons import run_daemon
from harness.fake_engine import FakeEngine, fake_engine
from harness.stages import main, until

EPOCH = "fake.1"
QUICK = Timing(count_silence_every_s=0.05, give_up_after_s=0.2, first_back_off_s=0.01, longest_back_off_s=0.02)


def hints(count, stamp=1):
    return [Hint(f"p{number}", 1.0, stamp, 60) for number in range(count)]


def demotion(name, tokens=16):
    return Migration(hash=name, tokens=tokens, add_tiers=("dram",), remove_tiers=("hbm",))


@contextlib.asynccontextmanager
async def sending(engine, queue, timing=None):
    async with httpx.AsyncClient(base_url=engine.url, trust_env=False) as client:
        sender = Sender(queue, client, Metrics(), lambda: None, timing or Timing())
        task = asyncio.create_task(sender.run())
        try:
            yield sender
            await until(lambda: not queue, "the queue is empty")
        finally:
            task.cancel()
            await asyncio.wait([task])


async def stage_migration_overtakes_200_hints():
    queue = IntentQueue(30)
    for hint in hints(200):
        queue.put_hints([hint], time.monotonic())
    queue.put_migrations(EPOCH, [demotion("u")], time.monotonic())
    queue.put_marks([Mark("p0", "paused")], time.monotonic())
    async with fake_engine() as engine, sending(engine, queue):
        pass
    assert [endpoint for endpoint, _ in engine.orders] == ["program_paused", "migrate", "hints"]
    assert len(engine.orders[-1][1]["hints"]) == 200


async def stage_134_migrations_go_as_one_post():
    queue = IntentQueue(30)
    for number in range(134):
        queue.put_migrations(EPOCH, [demotion(f"u{number % 50}", tokens=number)], time.monotonic())
    async with fake_engine() as engine, sending(engine, queue):
        pass
    ((_, body),) = engine.orders
    assert {a["hash"]: a["tokens"] for a in body["actions"]} == {f"u{n % 50}": n for n in range(134)}
    assert len(body["actions"]) == 50


async def stage_stale_migrations_are_dropped():
    for freshness_s, expected in ((30, ["renewed", "fresh"]), (0, ["stale", "renewed", "fresh"])):
        queue = IntentQueue(freshness_s)
        queue.put_migrations(EPOCH, [demotion("stale"), demotion("renewed")], time.monotonic() - 31)
        queue.put_migrations(EPOCH, [demotion("renewed"), demotion("fresh")], time.monotonic())
        async with fake_engine() as engine, sending(engine, queue):
            pass
        assert [action["hash"] for action in engine.orders[0][1]["actions"]] == expected


async def stage_one_request_in_flight():
    queue = IntentQueue(30)
    async with fake_engine() as engine, sending(engine, queue) as sender:
        for stamp in range(1, 41):
            engine.awake.clear()
            for _ in range(3):
                queue.put_hints(hints(5, stamp), time.monotonic())
                queue.put_migrations(EPOCH, [demotion(f"u{stamp}")], time.monotonic())
                queue.put_marks([Mark("p0", "active")], time.monotonic())
                sender.wake()
                await until(lambda: engine.orders_in_flight, "a request is out")
            engine.awake.set()
            await asyncio.sleep(0.002)
    assert engine.most_orders_in_flight == 1 and engine.state["max_stamp"] == 40


class SlowToMigrate(FakeEngine):
    """It locks what it is told to move, and answers when `may_answer` is set."""

    def __init__(self):
        super().__init__()
        self.moved, self.may_answer = [], asyncio.Event()

    async def _order(self, endpoint, request):
        if endpoint != "migrate":
            return await super()._order(endpoint, request)
        hashes = [action["hash"] for action in (await request.json())["actions"]]
        self.moved += hashes
        for unit in self.state["ranks"][0]["units"]:
            unit["locked"] |= unit["hash"] in hashes
        await self.may_answer.wait()
        return web.json_response({"applied": hashes, "skipped": []})


async def stage_a_reading_taken_during_a_demotion_orders_no_second():
    engine = SlowToMigrate()
    (rank,), unit = engine.state["ranks"], {"parent": None, "tokens": 256, "tiers": ["hbm"], "locked": False}
    hbm, units = rank["tiers"]["hbm"], [unit | {"hash": f"u{n}", "programs": [f"p{n}"]} for n in range(15)]
    rank["units"], hbm["used_tokens"] = units, 15 * 256
    async with engine.up(), run_daemon(engine.url) as daemon:
        await until(lambda: engine.moved, "the daemon relieves HBM")
        await daemon.has_read_the_state()
        rank["units"], hbm["used_tokens"] = [unit for unit in units if not unit["locked"]], 12 * 256
        engine.may_answer.set()
        await daemon.settled()
        assert len(engine.moved) == 3

        hbm["used_tokens"] = 15 * 256
        await until(lambda: len(engine.moved) > 3, "a later reading leads to a demotion again")
        hbm["used_tokens"] = 0


async def stage_failures_count_and_only_migrations_are_not_resent():
    queue = IntentQueue(30)
    async with fake_engine() as engine, sending(engine, queue, QUICK) as sender:
        engine.control_status = 409
        queue.put_hints(hints(1), time.monotonic())
        queue.put_migrations(EPOCH, [demotion("u")], time.monotonic())
        sender.wake()
        await until(lambda: sender.consecutive_failures >= 5, "refusals are counted")
        engine.awake.clear()
        sent, failures = len(engine.orders), sender.consecutive_failures
        await until(lambda: len(engine.orders) >= sent + 3, "silent requests are given up and tried again")
        assert sender.consecutive_failures >= failures + 8
        engine.control_status = 200
        engine.awake.set()
    assert sender.consecutive_failures == 0
    assert [endpoint for endpoint, _ in engine.orders].count("migrate") == 1


if __name__ == "__main__":
    main(globals())
