"""Coded pages in the real engine: more tokens in the same bytes, and the very same answer, or one near it.

Each stage starts its own engines, so pytest runs them only when VERIFY_ALL_ENGINES is set.
"""

import functools
import json
import os

import numpy
from safetensors.numpy import load_file, save_file

from aginfer.protocol import CODEC_BITS
from harness.clients import PROBED, Client, tokens
from harness.daemons import stack
from harness.engines import A_CORE_A_RANK, HBM_TOKENS, NO_DISK, SITE, own_engine
from harness.models import TOKENIZER, random_model
from harness.processes import AGINFER, Process, free_port, scratch
from harness.round_trip import DOWN, DROP, TO_DISK, Pair, check_accounts, through_disk, through_dram
from harness.stages import main, only_when_slow, until

__test__ = bool(os.environ.get("VERIFY_ALL_ENGINES"))
FP8, BF16, TWO_RANKS = ("--kv-cache-dtype", "fp8_e4m3"), ("--dtype", "bfloat16"), ("--tp-size", 2)
WITH_KERNELS = {"VERIFY_SITE": "codec_kernels", "VERIFY_FORK": "1"}
PROMPT = tokens(643, seed=0)
SPIKE = 50
"""A token that no random prompt has."""


@functools.cache
def spiky_model():
    """A Llama with two heads of 256. The second one's values for SPIKE are so large that their page overflows."""
    folder, rng = random_model.__wrapped__(), numpy.random.default_rng(0)
    shape = {"head_dim": 256, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | shape))
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if "self_attn" in name:
            tensors[name] = rng.normal(0, 0.2, (64, 512) if "o_proj" in name else (512, 64)).astype("float32")
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][SPIKE, 0] = 1
    tensors["model.layers.0.self_attn.v_proj.weight"][256:, 0] = 1e8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


async def check_exact(engine, prompt, moves=(DOWN, TO_DISK)):
    """A hit in each tier gives the very logprobs of a hit in HBM, after other KV has overwritten its pages there."""
    await engine.turn("a", prompt, 1)
    in_hbm = await engine.turn("a", prompt, 2, **PROBED)
    assert set(in_hbm.hits) == {"hbm"}
    for move in moves:
        await engine.move("a", *move)
        await engine.turn("scribble", tokens(len(prompt)), 1)
        await engine.move("scribble", *DROP)
        again = await engine.turn("a", prompt, 2, **PROBED)
        assert again.hits == {move[0][0]: in_hbm.cached}
        assert (again.logprobs, again.probes) == (in_hbm.logprobs, in_hbm.probes)
    check_accounts(await engine.state())
    await engine.move("a", *DROP)


async def gain_of(engine, codec="exact"):
    """Beside the 2 * HBM_TOKENS that the same bytes hold plain."""
    assert (state := await engine.state())["codec"] == state["support"]["codec"] == codec, state["support"]
    return (await engine.tier("dram"))["capacity_tokens"] / (2 * HBM_TOKENS)


async def stage_the_default_is_exact_and_a_page_that_overflows_on_one_rank_is_a_miss_on_both():
    with own_engine(*BF16, *TWO_RANKS, model=spiky_model(), codec="auto", env=A_CORE_A_RANK) as own:
        async with own.client() as engine:
            gain = await gain_of(engine)
            assert 1.3 <= gain < 1.31
            await check_exact(engine, PROMPT[:323])

            spiked = [*tokens(100), SPIKE, *tokens(222)]
            computed = await engine.turn("spiked", spiked, 2)
            for move in (DOWN, TO_DISK):
                await engine.move("spiked", *move)
                again = await engine.turn("spiked", spiked, 2)
                assert (again.hits, again.logprobs) == ({}, computed.logprobs)
                assert (await engine.turn("spiked", spiked, 2)).hits == {"hbm": 320}
            assert "overflowed the exact codec" in own.process.log
            await check_exact(engine, tokens(323))
    return f"{gain:.3f} times the tokens"


async def stage_the_default_stays_plain_on_all_ranks_if_the_kernels_fail_their_trial_on_one():
    env = A_CORE_A_RANK | WITH_KERNELS | NO_DISK | {"VERIFY_NO_INTERPRETER": "1"}
    with own_engine(*BF16, *TWO_RANKS, model=spiky_model(), codec="auto", env=env) as own:
        async with own.client() as engine:
            assert await gain_of(engine, "none") < 1.01
            support = (await engine.state())["support"]
            assert support["level"] == "managed" and "stored plain, since its kernels failed" in support["reason"]
            await check_exact(engine, PROMPT[:99], [DOWN])


async def stage_a_typed_codec_that_fails_its_trial_stops_the_start():
    only_when_slow()
    command = [*AGINFER, "engine", "--device", "cpu", "--model", spiky_model(), "--port", free_port()]
    command += "--aginfer-notify-url", f"http://127.0.0.1:{free_port()}"
    env = SITE | WITH_KERNELS | NO_DISK | {"VERIFY_NO_INTERPRETER": "0"}
    with Process([*command, "--kv-codec", "exact", "--", *BF16], env) as process:
        await until(lambda: not process.alive, "the engine has stopped", 200)
        assert process.popen.returncode and "there can be no codec, since its kernels failed" in process.log


async def stage_the_real_kernels_serve_a_real_engine():
    only_when_slow()
    with own_engine(*BF16, model=spiky_model(), codec="exact", env=WITH_KERNELS) as own:
        async with own.client() as engine:
            await check_exact(engine, PROMPT[:259])


async def stage_exact_for_latents_windows_states_and_a_real_model():
    only_when_slow()
    models = {name: random_model(name) for name in ("deepseek_v3", "olmo3", "qwen3_5")} | {"SmolLM2": TOKENIZER}
    gains = {}
    for name, model in models.items():
        with own_engine(*BF16 * (name != "qwen3_5"), model=model, codec="exact") as own:
            async with own.client() as engine:
                gains[name] = round(await gain_of(engine), 2)
                await check_exact(engine, PROMPT[:323])
    assert gains["SmolLM2"] >= 1.3
    return gains


async def stage_exact_with_sglangs_own_tree_and_store():
    only_when_slow()
    folder = str(scratch())
    env = NO_DISK | {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": folder}
    flags = "--enable-streaming-session", "--hicache-storage-backend", "file", "--hicache-write-policy", "write_through"
    flags += "--hicache-storage-prefetch-policy", "wait_complete"
    with own_engine(*BF16, *flags, model=spiky_model(), codec="auto", env=env) as own:
        async with Client(own.url) as engine:
            support = (await engine.call("GET", "/server_info"))["aginfer"]
            assert (support["level"], support["codec"]) == ("gated", "exact")
            await engine.turn(None, PROMPT, 1)
            in_hbm = await engine.turn(None, PROMPT, 2, **PROBED)
            for tier, others in (("dram", 7), ("disk", 19)):
                for _ in range(others):
                    await engine.turn(None, tokens(640), 1)
                again = await engine.turn(None, PROMPT, 2, **PROBED)
                assert again.hits.get(tier) and again.cached == 640 and again.probes == in_hbm.probes, again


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


async def stage_each_lossy_codec_holds_more_and_reads_only_its_own_pages():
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
