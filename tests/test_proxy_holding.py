import asyncio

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


@pytest.mark.parametrize("steps", [("dismiss", "pass"), ("pass", "dismiss")])
def test_a_turn_is_admitted_or_dismissed_and_never_both(steps):
    async def race():
        metrics, queue, client = Metrics(), IntentQueue(30), httpx.AsyncClient()
        reader, tracker = StateReader(client, metrics), Tracker(3600, 10)
        sender = Sender(queue, client, metrics, reader.wake)
        loop = ControlLoop(tracker, Policy(PolicySettings()), reader, queue, sender, metrics)
        turn = tracker.arrive("p", Fingerprint(b"a prompt"), 0)
        held = asyncio.create_task(loop.hold(turn))
        await asyncio.sleep(0)

        # With no reading of the engine, a pass admits everything.
        actions = {"dismiss": lambda: loop.dismiss_held("aborted"), "pass": lambda: loop._pass(1)}
        results = {step: actions[step]() for step in steps}
        admitted = steps[0] == "pass"
        assert await held == ("admitted" if admitted else "aborted")
        assert (tracker.turns_in_engine, results["dismiss"]) == (admitted, not admitted)
        loop.finish(turn, None)
        assert not (tracker.turns_in_engine or tracker.held or tracker.prefilling)

    asyncio.run(race())
