"""On a GPU, a hit from any tier gives the very logprobs of a hit in HBM, under the defaults and with real copies.

The second stage needs two cards. Without any GPU both run on the CPU, so pytest runs them only when VERIFY_SLOW is set.
"""

import asyncio
import contextlib
import os
import shlex

from harness.clients import PROBED, greedy, tokens
from harness.engines import A_CORE_A_RANK, HBM_TOKENS, own_engine
from harness.models import random_model
from harness.round_trip import through_disk, through_dram
from harness.stages import main

__test__ = bool(os.environ.get("VERIFY_SLOW"))
SIZE, PROMPTS = HBM_TOKENS // 4, 10


def as_a_user_starts_it(shape, ranks):
    flags = ["--dtype", "bfloat16", "--tp-size", ranks, "--hicache-ratio", 4]
    flags += shlex.split(os.environ.get("VERIFY_ENGINE_FLAGS", ""))
    env = A_CORE_A_RANK if ranks > 1 else {}
    return own_engine(*flags, model=random_model(shape), env=env, codec="auto", response_store=False, device="auto")


@contextlib.asynccontextmanager
async def decoding(engine):
    has_ended = False

    async def replies():
        while not has_ended:
            await engine.call("POST", "/generate", {"input_ids": tokens(8), "sampling_params": greedy(20)})

    others = asyncio.gather(replies(), replies())
    yield
    has_ended = True
    await others


async def check_hits_beside_decoding(engine):
    """Only a first token is compared, since its prefill has a batch to itself."""

    async def again(prompt):
        return await engine.turn(None, prompt, 1, **PROBED)

    prompts, references = [tokens(SIZE + 3) for _ in range(PROMPTS)], []
    for prompt in prompts:
        await again(prompt)
        references.append(await again(prompt))
    async with decoding(engine):
        answers = [await again(prompt) for prompt in prompts]
    for answer, reference in zip(answers, references, strict=True):
        assert (reference.hits, answer.hits) == ({"hbm": SIZE}, {"dram": SIZE})
        assert answer.same_as(reference, 0) and answer.probes == reference.probes, (answer, reference)


async def check(shape, ranks):
    with as_a_user_starts_it(shape, ranks) as own:
        async with own.client() as engine:
            support = (await engine.state())["support"]
            assert (support["level"], support["sharing_ranks"]) == ("managed", ranks), support
            assert support["host_gain"] >= 1.29 * ranks, support
            await check_hits_beside_decoding(engine)
        for round_trip in (through_dram, through_disk):
            async with own.client() as engine:
                pair = await round_trip(engine, system_tokens=320)
                assert (await engine.turn("a", pair.prompt)).same_as(pair.reference, 0)
    return support["reason"]


async def stage_the_exact_codec():
    return await check("wide_kv", 1)


async def stage_one_copy_for_two_ranks():
    return await check("wide_one_head", 2)


if __name__ == "__main__":
    main(globals())
