"""Each family of model and each feature that is `managed`: a hit from any tier answers as a hit in HBM does.

Each stage starts its own engine, so pytest runs them only when VERIFY_ALL_ENGINES is set.
"""

import contextlib
import os

from harness.clients import EngineClient, greedy, tokens
from harness.engines import A_CORE_A_RANK, HBM_TOKENS, NO_DISK, SMALL_STATE_POOL, SMALL_WINDOW_POOL, in_place_of_shared
from harness.models import configuration_of, random_model
from harness.round_trip import TO_DISK, check_against_transformers, fuzz, through_disk, through_dram
from harness.stages import main, run_stages, until

__test__ = bool(os.environ.get("VERIFY_ALL_ENGINES"))
FP8 = "--kv-cache-dtype", "fp8_e4m3"
CHAIN = "--speculative-num-steps", 2, "--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 3
RANDOM_DRAFT = "--speculative-draft-load-format", "dummy"


async def check_a_hint_keeps_what_lru_evicts(engine):
    size = HBM_TOKENS // 8
    prompts = {name: tokens(size + 3) for name in ("hinted", "newer")}
    answers = {name: await engine.turn(name, prompt) for name, prompt in prompts.items()}
    await engine.hint({"hinted": 5}, ttl_s=600)
    for number in range(9):
        await engine.turn(f"crowd-{number}", tokens(size + 3), 1)
    for name, tier in (("hinted", "hbm"), ("newer", "dram")):
        again = await engine.turn(name, prompts[name])
        assert again.hits == {tier: size} and again.ids[0] == answers[name].ids[0], (name, again.hits)


@contextlib.asynccontextmanager
async def managed(pools, *flags, steps=240, **options):
    """Yields the engine for checks of its own, and then runs those that all must pass."""
    with in_place_of_shared(*flags, **options) as own:
        async with own.client() as engine:
            support, reason = (await engine.state())["support"], f"the plugin moves every pool: {pools}"
            assert (support["level"], support["reason"].split(". ")[0]) == ("managed", reason)
        yield own
        for round_trip in (through_dram, through_disk):
            async with own.client() as engine:
                await round_trip(engine, system_tokens=320)
        async with own.client() as engine:
            await check_a_hint_keeps_what_lru_evicts(engine)
        async with own.client() as engine:
            await fuzz(engine, seed=0, steps=steps, covering={"hbm hits", "dram hits"})


async def stage_fp8():
    async with managed("attention", *FP8) as own, own.client() as engine:
        assert (await engine.state())["bytes_per_token"] == 2 * 2 * 2 * 16, "layers, keys and values, heads, width"


async def stage_mla():
    model = random_model("deepseek_v3")
    async with managed("latent", model=model) as own, own.client() as engine:
        await check_against_transformers(engine, model)


async def stage_mla_with_tensor_parallelism_and_fp8():
    flags = "--tp-size", 2, *FP8
    async with managed("latent", *flags, model=random_model("deepseek_v3"), env=A_CORE_A_RANK) as own:
        async with own.client() as engine:
            await engine.turn("a", tokens(40 * 16 + 3))
            await engine.move("a", *TO_DISK)
        owners = [page.name[:16] for page in own.disk_dir.glob("*.bin")]
        assert (len(owners), len(set(owners))) == (40, 2), "the ranks hold the same pages, and divide the writing"


async def stage_sliding_window():
    model = random_model("olmo3")
    async with managed("attention, window", model=model) as own:
        async with own.client() as engine:
            await check_against_transformers(engine, model)
        await run_stages("t02_migrations/verify.py", "request_during_promotion", "drop", "lost_disk_page_is_reported")
        await run_stages("t35_models/resuming.py")


async def stage_sliding_window_without_disk():
    with in_place_of_shared(model=random_model("olmo3"), env=NO_DISK):
        await run_stages("t02_migrations/verify.py", "refusals_lose_nothing", "state_grows_with_programs_not_turns")
        await run_stages("t03_hints/verify.py")
        await run_stages("t04_pressure/verify.py", "daemon_migrates_down_to_theta_lo")


async def stage_sliding_window_with_small_pools():
    with in_place_of_shared(*SMALL_WINDOW_POOL, model=random_model("olmo3"), env=NO_DISK):
        await run_stages("t35_models/windows.py")
        return await run_stages("t06_fuzz/verify.py", "two_tiers")


async def stage_recurrent_state():
    model = random_model("qwen3_5")
    async with managed("attention, state", model=model, steps=150) as own:
        async with own.client() as engine:
            await check_against_transformers(engine, model)
        await run_stages("t35_models/resuming.py")


async def stage_recurrent_state_with_a_small_pool():
    # The gate counts an idle program for as long as ten refills of HBM take, which must outlast the checks.
    flags = *SMALL_STATE_POOL, "--max-total-tokens", 1 << 18
    with in_place_of_shared(*flags, model=random_model("qwen3_5"), env=NO_DISK) as own:
        findings = await run_stages("t35_models/states.py")
        async with own.client() as engine:
            await fuzz(engine, seed=1, steps=150)
        return findings


async def stage_recurrent_state_with_mtp():
    flags = "--speculative-algorithm", "NEXTN", *CHAIN, *RANDOM_DRAFT
    async with managed("attention, state", *flags, model=random_model("qwen3_5"), steps=60):
        pass


async def stage_eagle():
    draft = configuration_of(random_model(), architectures=["LlamaForCausalLMEagle"], num_hidden_layers=1)
    flags = "--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", draft, *CHAIN, *RANDOM_DRAFT
    async with managed("attention, draft", *flags, steps=150):
        pass


async def stage_a_draft_models_kv_comes_back_too():
    """The model is its own draft, so every guess is right as long as the draft's KV is."""
    flags = "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", random_model(), *CHAIN
    async with managed("attention, draft", *flags, steps=90) as own, own.client() as engine:

        async def output_tokens():
            (rank,) = (await engine.state())["ranks"]
            return rank["decode"]["tokens"] + rank["draft_tokens"]

        before = await output_tokens()
        await engine.call("POST", "/generate", {"input_ids": tokens(20), "sampling_params": greedy(31)})
        # The prefill gives the first token, and the last step may give too many.
        assert 30 <= await output_tokens() - before <= 36


async def stage_ngram():
    flags = "--speculative-algorithm", "NGRAM", "--speculative-ngram-max-bfs-breadth", 1
    async with managed("attention", *flags, "--speculative-num-draft-tokens", 4, steps=150):
        pass


async def stage_several_tokenizer_workers():
    async with managed("attention", "--tokenizer-worker-num", 2, response_store=False) as own:
        # A connection stays with one worker, so each of these takes a new one.
        async with own.client() as engine:
            await engine.hint({"a": 1}, stamp=1000)
            await engine.mark("paused", "b")

            async def is_marked():
                return "b" in (await engine.state())["paused"]

            # A worker answers before the scheduler has heard, and another worker's question could get there first.
            await until(is_marked, "the scheduler has the mark")
            seen = set()
            for _ in range(20):
                async with EngineClient(own.url) as other:
                    state = await other.state()
                    seen.add((state["epoch"], state["max_stamp"], *state["paused"]))
                    assert (await other.get("/health")).is_success
            assert seen == {((await engine.state())["epoch"], 1000, "b")}
        await run_stages("t03_hints/verify.py", "hints_expire")
        await run_stages("t04_pressure/verify.py")


if __name__ == "__main__":
    main(globals())
