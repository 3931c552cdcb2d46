"""Checks for a model with recurrent states, on an engine with no disk and the flags in `SMALL_STATE_POOL`."""

import asyncio
from typing import get_args

from aginfer.scheduler.gate import Grounds
from harness.clients import tokens
from harness.daemons import stack
from harness.engines import HBM_TOKENS, STATE_SLOTS, shared_engine
from harness.round_trip import DOWN, check_accounts
from harness.stages import main, until

SIZE = 64
OVERFLOW = 4 * STATE_SLOTS
"""Programs whose states outgrow both tiers. Their tokens fit in HBM, so only states force anything out."""


async def crowd(engine):
    assert OVERFLOW * SIZE <= HBM_TOKENS
    prompts = {f"crowd-{number}": tokens(SIZE + 3) for number in range(OVERFLOW)}
    for name, prompt in prompts.items():
        await engine.turn(name, prompt, 1)
    return prompts


async def hits_after_crowd(value, moves=()):
    async with shared_engine().client() as engine:
        await engine.turn("a", prompt := tokens(SIZE + 3))
        reference = await engine.turn("a", prompt)
        for kind in moves:
            await engine.move("a", *kind)
        await engine.hint({"a": value}, ttl_s=600)
        await crowd(engine)
        again = await engine.turn("a", prompt)
        assert again.same_as(reference)
        return again.hits


async def stage_hints_rule_the_state_pools():
    assert await hits_after_crowd(0) == {}
    assert await hits_after_crowd(5) == {"hbm": SIZE}
    assert await hits_after_crowd(5, [DOWN]) == {"dram": SIZE}


async def stage_state_leaves_out_what_has_lost_its_recurrent_state():
    async with shared_engine().client() as engine:
        prompts = await crowd(engine)
        check_accounts(state := await engine.state())
        assert 2 * STATE_SLOTS < state["ranks"][0]["max_contexts"] <= 3 * STATE_SLOTS + 1
        seen = set()
        for name, prompt in reversed(prompts.items()):
            resident = await engine.resident(name)
            assert (await engine.turn(name, prompt, 1)).cached == resident, name
            seen.add(resident)
        assert seen == {0, SIZE}, seen


async def stage_the_gate_counts_states():
    """Tokens are to spare throughout. Once the states are taken, a short new turn enters only on the budget."""

    async def counts():
        return {each: await daemon.metric("gate_wait_seconds_count", grounds=each) for each in get_args(Grounds)}

    async def grounds_beside(programs):
        for number in range(programs):
            await daemon.turn(f"p{number}", tokens(SIZE + 3, f"p{number}"), 1)
        running = asyncio.create_task(daemon.turn("running", tokens(SIZE + 3, "running"), 2000))
        await until(lambda: daemon.is_in_state("running", "reasoning"), "the engine is busy")
        await daemon.has_read_the_state()
        before = await counts()
        await daemon.turn(f"beside-{programs}", tokens(SIZE + 3), 1)
        grounds = [each for each, count in (await counts()).items() if count > before[each]]
        running.cancel()
        await engine.settled()
        return grounds

    async with stack(shared_engine(), "--target-wait-s", 600) as (daemon, engine):
        grounds = [await grounds_beside(programs) for programs in (3, 3 * STATE_SLOTS)]
        assert grounds == [["room"], ["budget"]], grounds


if __name__ == "__main__":
    main(globals())
