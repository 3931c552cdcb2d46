"""Warm programs that fill the cache and keep the engine busy, so that a cold one must wait."""

import asyncio
import contextlib

from harness.clients import tokens
from harness.engines import HBM_TOKENS
from harness.stages import until

SIZE = HBM_TOKENS // 8
COLD_TOKENS = HBM_TOKENS // 2


@contextlib.asynccontextmanager
async def overload(daemon):
    """Yields the list that warm turns' answers are added to."""
    prompts = {f"warm-{number}": tokens(SIZE + 3) for number in range(20)}
    for name, prompt in prompts.items():
        await daemon.turn(name, prompt, 1)
    answers, stopping = [], asyncio.Event()

    async def cycle(names, new_tokens):
        while not stopping.is_set():
            for name in names:
                answers.append(await daemon.turn(name, prompts[name], new_tokens))

    # One long turn after another on two of them leaves no moment at which the engine idles.
    names = list(prompts)
    work = [cycle(names[2::2], 1), cycle(names[3::2], 1), cycle(names[:1], 61), cycle(names[1:2], 97)]
    tasks = [asyncio.create_task(job) for job in work]
    try:
        await until(lambda: len(answers) > 40, "every warm program has come back", 120)
        answers.clear()
        yield answers
    finally:
        stopping.set()
        await asyncio.gather(*tasks)


@contextlib.asynccontextmanager
async def busy(daemon):
    """Keeps two small turns decoding, so that the engine never idles."""
    stopping = asyncio.Event()

    async def cycle(new_tokens):
        while not stopping.is_set():
            await daemon.turn(f"busy-{new_tokens}", tokens(8), new_tokens)

    tasks = [asyncio.create_task(cycle(new_tokens)) for new_tokens in (41, 53)]
    try:
        yield
    finally:
        stopping.set()
        await asyncio.gather(*tasks)
