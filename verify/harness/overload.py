"""Warm programs that fill the cache and keep the engine busy."""

import asyncio
import contextlib
import itertools
import json

from harness.clients import greedy, tokens
from harness.engines import HBM_TOKENS
from harness.stages import until

SIZE = HBM_TOKENS // 8
COLD_TOKENS = HBM_TOKENS // 2
HOLDING = "--theta-lo", 0.005, "--theta-hi", 0.01, "--theta-crit", 0.02
"""With these flags one running turn locks too much of HBM for a cold turn to enter, however fast the engine is."""
UNENDING_TEXT = "Count from one to a million, and leave no number out."
"""Messages and Responses have no `ignore_eos`. The random Llama's reply to this does not end within 3,500 tokens."""
_BUSY_TURN_TOKENS = 96


def _in_turn(names, stopping):
    return itertools.takewhile(lambda _: not stopping.is_set(), itertools.cycle(names))


@contextlib.asynccontextmanager
async def overload(daemon):
    """Yields the list that warm turns' answers are added to."""
    prompts = {f"warm-{number}": tokens(SIZE + 3) for number in range(20)}
    for name, prompt in prompts.items():
        await daemon.turn(name, prompt, 1)
    answers, stopping = [], asyncio.Event()

    async def cycle(names):
        for name in _in_turn(names, stopping):
            answers.append(await daemon.turn(name, prompts[name], 1))

    names = list(prompts)
    async with busy(daemon, {name: prompts[name] for name in names[:2]}):
        tasks = [asyncio.create_task(cycle(names[first::2])) for first in (2, 3)]
        try:
            await until(lambda: len(answers) > 40, "every warm program has come back", 120)
            answers.clear()
            yield answers
        finally:
            stopping.set()
            await asyncio.gather(*tasks)


@contextlib.asynccontextmanager
async def long_turn(daemon):
    """Under HOLDING it holds cold turns for seconds on its own. The turns of `busy` end as soon as their client stalls.

    Its prompt is small enough to pass as warm. It is cut off after the block. After 700 tokens it displaces warm KV.
    """
    body = {"input_ids": tokens(112), "sampling_params": greedy(2000), "stream": True, "program_id": "long"}
    async with daemon.stream("POST", "/generate", json=body) as reply, contextlib.aclosing(reply.aiter_raw()) as chunks:
        assert reply.status_code == 200 and await anext(chunks)
        await daemon.has_read_the_state()
        yield


async def cold_turn_that_warm_ones_pass(daemon, warm):
    """Returns its task, while it is still held."""
    cold = asyncio.create_task(daemon.turn("cold", tokens(COLD_TOKENS)))
    await until(lambda: daemon.is_in_state("cold", "paused"), "the cold turn is held")
    warm.clear()
    await until(lambda: len(warm) >= 10, "warm turns have passed it")
    assert not cold.done() and all(answer.cached == SIZE for answer in warm)
    return cold


@contextlib.asynccontextmanager
async def busy(daemon, prompts=None):
    """The engine never idles: two programs decode in turn, and each starts when the other is halfway."""
    prompts, stopping = prompts or {"busy-a": tokens(8), "busy-b": tokens(8)}, asyncio.Event()

    async def decode(name, halfway):
        body = {"input_ids": prompts[name], "sampling_params": greedy(_BUSY_TURN_TOKENS), "stream": True}
        async with daemon.stream("POST", "/generate", json=body, headers={"x-aginfer-program": name}) as reply:
            assert reply.status_code == 200, await reply.aread()
            async for line in reply.aiter_lines():
                meta = json.loads(line.removeprefix("data: "))["meta_info"] if line.startswith("data: {") else {}
                if 2 * meta.get("completion_tokens", 0) >= _BUSY_TURN_TOKENS:
                    halfway.set()
        assert halfway.is_set(), "the reply ended early"

    async def alternate():
        async with asyncio.TaskGroup() as turns:
            for name in _in_turn(prompts, stopping):
                turns.create_task(decode(name, halfway := asyncio.Event()))
                await halfway.wait()

    task = asyncio.create_task(alternate())
    try:
        yield
    finally:
        stopping.set()
        await task
