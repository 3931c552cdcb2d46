import asyncio
import time

import httpx
import pytest

from aginfer.control.loop import ControlLoop
from aginfer.control.reader import StateReader
from aginfer.outbound.queue import IntentQueue
from aginfer.outbound.sender import Sender
from aginfer.policy.policy import Policy
from aginfer.policy.settings import PolicySettings
from aginfer.programs.tracker import Tracker
from aginfer.proxy.fingerprint import Fingerprint
from aginfer.telemetry.metrics import Metrics
from harness.stages import until


def blind_loop(queue):
    """It has no reading of the engine, so it admits everything."""
    metrics, client = Metrics(), httpx.AsyncClient()
    reader = StateReader(client, metrics)
    sender = Sender(queue, client, metrics, reader.wake)
    return ControlLoop(Tracker(3600, 10), Policy(PolicySettings()), reader, queue, sender, metrics)


@pytest.mark.parametrize("steps", [("dismiss", "pass"), ("pass", "dismiss")])
def test_a_turn_is_admitted_or_dismissed_and_never_both(steps):
    async def race():
        loop = blind_loop(IntentQueue(30))
        tracker = loop.tracker
        turn = tracker.arrive("p", Fingerprint(b"a prompt"), 0)
        held = asyncio.create_task(loop.hold(turn))
        await asyncio.sleep(0)

        actions = {"dismiss": lambda: loop.dismiss_held("aborted"), "pass": lambda: loop._pass(1)}
        results = {step: actions[step]() for step in steps}
        admitted = steps[0] == "pass"
        assert await held == ("admitted" if admitted else "aborted")
        assert (len(tracker.in_engine), results["dismiss"]) == (admitted, not admitted)
        loop.finish(turn, None)
        assert not (tracker.in_engine or tracker.held or tracker.prefilling)

    asyncio.run(race())


@pytest.mark.parametrize("gather_s", [0, 3600])
def test_the_pass_for_an_admitted_turn_waits_to_gather_others(monkeypatch, gather_s):
    for name, value in (("_GATHER_S", gather_s), ("_LONGEST_SLEEP_S", 3600), ("_REST_FACTOR", 0)):
        monkeypatch.setattr(f"aginfer.control.loop.{name}", value)

    async def run():
        loop = blind_loop(queue := IntentQueue(30))
        running = asyncio.create_task(loop.run())
        for name in ("first", "second"):
            await asyncio.sleep(0)
            assert loop.try_admit(loop.tracker.arrive(name, Fingerprint(b"a prompt"), 0))
            if gather_s:
                for _ in range(10):
                    await asyncio.sleep(0)
                assert not queue
                loop.wake()
            hints = await until(lambda: queue.take("hints", time.monotonic()), "a pass has run")
            assert name in {hint.program for hint in hints.orders}
            queue.delivered()
        running.cancel()

    asyncio.run(run())
