"""Coded pages in the real engine: more tokens in the same bytes, an answer near the exact one, and no build-up.

Each stage starts its own engines, so pytest runs them only when VERIFY_ALL_ENGINES is set.
"""

import os

from aginfer.protocol import CODEC_BITS
from harness.clients import PROBED, tokens
from harness.daemons import stack
from harness.engines import A_CORE_A_RANK, HBM_TOKENS, own_engine
from harness.models import random_model
from harness.processes import scratch
from harness.round_trip import DOWN, DROP, TO_DISK, Pair, check_accounts, through_disk, through_dram
from harness.stages import main

__test__ = bool(os.environ.get("VERIFY_ALL_ENGINES"))
FP8 = "--kv-cache-dtype", "fp8_e4m3"
PROMPT = tokens(643, seed=0)


class CodedPair(Pair):
    """Its reference has been through the codec once. No later trip may change it."""

    async def start(self):
        await super().start()
        await self.engine.move("a", *DOWN)
        self.reference = await self.engine.turn("a", self.prompt)
        return self


async def coding_error(engine):
    """How far a trip moves the logprobs, as a share of what another prompt's KV does."""
    await engine.turn("a", PROMPT)
    exact = await engine.turn("a", PROMPT, **PROBED)
    wrong = await engine.turn(None, tokens(640, seed=1) + PROMPT[-3:], **PROBED)
    await engine.move("a", *DOWN)
    coded = await engine.turn("a", PROMPT, **PROBED)
    assert coded.hits == {"dram": 640}
    await engine.move("a", *DROP)
    return coded.distance(exact) / wrong.distance(exact)


async def check_coded(own, most_error):
    async with own.client() as engine:
        error, state = await coding_error(engine), await engine.state()
        assert state["support"]["level"] == "managed" and "times the tokens" in state["support"]["reason"]
        assert 0 < error < most_error
    for round_trip in (through_dram, through_disk):
        async with own.client() as engine:
            await round_trip(engine, system_tokens=320, kind=CodedPair)
            check_accounts(await engine.state())
    return f"{error:.3f}"


async def stage_each_codec_holds_more_and_reads_only_its_own_pages():
    """A page is 16 tokens by 16 channels of 4 bytes, and has 32 bounds."""
    folder, errors = scratch(), {}
    for codec, most_error in (("q8", 0.05), ("q6", 0.2), ("q4", 0.6)):
        with own_engine(codec=codec, disk_dir=folder) as own:
            async with stack(own, "--mode", "observe") as (daemon, engine):
                gain = 16 * 16 * 4 / (16 * 16 * CODEC_BITS[codec] / 8 + 32 * 4)
                assert abs(await daemon.metric("tier_capacity_tokens", tier="dram") - 2 * HBM_TOKENS * gain) < 32
                assert (await engine.turn("stays", PROMPT[::-1])).hits == {}, "the last codec's pages are on the disk"
                await engine.move("stays", *TO_DISK)
            errors[codec] = await check_coded(own, most_error)
    return f"errors: {errors}"


async def stage_mla_with_tensor_parallelism():
    with own_engine("--tp-size", 2, model=random_model("deepseek_v3"), codec="q6", env=A_CORE_A_RANK) as own:
        return await check_coded(own, 0.2)


async def stage_sliding_window():
    with own_engine(model=random_model("olmo3"), codec="q6") as own:
        return await check_coded(own, 0.2)


async def stage_q4_over_fp8():
    with own_engine(*FP8, codec="q4") as own:
        return await check_coded(own, 0.6)


if __name__ == "__main__":
    main(globals())
