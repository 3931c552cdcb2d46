"""Other shapes of engine. Each stage starts its own, so pytest runs them only when VERIFY_ALL_ENGINES is set."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.clients import tokens
from harness.engines import HBM_TOKENS, own_engine
from harness.models import random_model
from harness.round_trip import DOWN, fuzz, through_disk, through_dram
from harness.stages import main

__test__ = bool(os.environ.get("VERIFY_ALL_ENGINES"))
A_CORE_A_RANK = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


async def stage_gpt_neox():
    with own_engine(model=random_model("gpt_neox")) as own:
        for round_trip in (through_dram, through_disk):
            async with own.client() as engine:
                await round_trip(engine, system_tokens=320)


async def stage_tensor_parallel():
    """Ranks that disagreed would give a wrong answer, hang in a collective, or fail SGLang's own cross-check."""
    with own_engine("--tp-size", 2, env=A_CORE_A_RANK) as own:
        async with own.client() as engine:
            await through_disk(engine, system_tokens=320)
        async with own.client() as engine:
            await engine.turn("favourite", prompt := tokens(HBM_TOKENS // 4 + 3))
            await engine.hint({"favourite": 5}, ttl_s=600)
            for _ in range(6):
                await engine.turn("crowd", tokens(HBM_TOKENS // 4))
            assert (await engine.turn("favourite", prompt)).hits == {"hbm": HBM_TOKENS // 4}
        async with own.client() as engine:
            return str(await fuzz(engine, seed=0, steps=300))


async def stage_data_parallel():
    with own_engine("--dp-size", 2, env=A_CORE_A_RANK) as own:
        async with own.client() as engine:
            prompts = {name: tokens(323) for name in "abcd"}
            answers = {name: await engine.turn(name, prompt) for name, prompt in prompts.items()}
            ranks = {name: [unit["rank"] for unit in await engine.units(name)] for name in prompts}
            assert ranks == {"a": [0], "b": [1], "c": [0], "d": [1]}
            await engine.move("b", *DOWN)
            for name in "bdca":
                again = await engine.turn(name, prompts[name])
                assert again.hits == {"dram" if name == "b" else "hbm": 320} and again.same_as(answers[name])


if __name__ == "__main__":
    main(globals())
