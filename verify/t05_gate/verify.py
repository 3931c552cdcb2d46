"""Under overload a cold program is held, and served within its bound, while warm turns pass."""

import asyncio
import time
from itertools import pairwise

from harness.clients import tokens
from harness.daemons import stack
from harness.engines import shared_engine
from harness.overload import COLD_TOKENS, HOLDING, cold_turn_that_warm_ones_pass, long_turn, overload
from harness.stages import main, until


async def stage_cold_waits_for_its_bound_while_warm_pass():
    async with stack(shared_engine(disk=False), "--max-wait-s", 8, *HOLDING) as (daemon, _), overload(daemon) as warm:

        async def has_entered():
            return not await daemon.is_in_state("cold", "paused")

        async with long_turn(daemon):
            cold = await cold_turn_that_warm_ones_pass(daemon, warm)
            assert (await daemon.programs())["cold"]["held_for"] in ("hbm_locked", "no_room")
            await until(has_entered, "the cold turn enters")
        waited_ms = int((await cold).headers["x-aginfer-wait-ms"])
        assert await daemon.metric("gate_wait_seconds_count", grounds="deadline") >= 1
        # The slack covers a busy machine. Without the bound the turn would never enter at all.
        assert waited_ms < 10_000
        return f"held for {waited_ms} ms of 8000, while {len(warm)} warm turns passed"


async def stage_a_crowd_of_cold_turns_enters_in_order_by_the_budget_while_warm_pass():
    async with stack(shared_engine(disk=False)) as (daemon, _), overload(daemon) as warm:
        crowd = []
        for name in (f"cold{number}" for number in range(8)):
            sent_at, turn = time.monotonic(), asyncio.create_task(daemon.turn(name, tokens(COLD_TOKENS), 1))
            await until(lambda name=name: is_known(daemon, name), "it has arrived")
            crowd.append((sent_at, time.monotonic(), turn))
        # Each arrived between its two times, so it entered between those two plus its wait.
        waits_s = [int((await turn).headers["x-aginfer-wait-ms"]) / 1000 for *_, turn in crowd]
        entries = [(sent + wait_s, seen + wait_s) for (sent, seen, _), wait_s in zip(crowd, waits_s, strict=True)]
        assert all(first[0] <= second[1] for first, second in pairwise(entries)) and warm
        paid = await daemon.metric("gate_wait_seconds_count", grounds="budget")
        assert paid >= 1 and not await daemon.metric("gate_wait_seconds_count", grounds="open")
        return f"{paid:.0f} entered by the budget, while {len(warm)} warm turns passed"


async def is_known(daemon, name):
    return name in await daemon.programs()


async def stage_held_client_leaves_and_observe_releases():
    async with stack(shared_engine(disk=False), *HOLDING) as (daemon, engine), overload(daemon):
        async with long_turn(daemon):
            leaver = asyncio.create_task(daemon.turn("leaver", tokens(COLD_TOKENS)))
            stayer = asyncio.create_task(daemon.turn("stayer", tokens(COLD_TOKENS)))
            for name in ("leaver", "stayer"):
                await until(lambda name=name: daemon.is_in_state(name, "paused"), f"{name} is held")
            leaver.cancel()
            await until(lambda: daemon.is_in_state("leaver", "acting"), "its place is free")
            assert await daemon.metric("held_requests") == 1
            await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        await stayer
        assert await engine.resident("leaver") == 0


async def stage_nothing_is_held_while_the_engine_idles():
    async with stack(shared_engine(disk=False)) as (daemon, _):
        for number in range(9):
            await daemon.turn(f"p{number}", tokens(COLD_TOKENS), 1)
        assert await daemon.metric("gate_wait_seconds_count", grounds="idle") == 9


if __name__ == "__main__":
    main(globals())
