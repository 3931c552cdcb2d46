"""Ranks that hold the same KV keep one copy of it, at every level, and no rank reads a page early or late.

Each stage starts its own engine, so pytest runs them only when VERIFY_ALL_ENGINES is set.
"""

import asyncio
import contextlib
import os
import re
import sys
import unittest
from pathlib import Path

import httpx
import psutil

from harness.clients import Client, greedy, tokens
from harness.daemons import run_daemon
from harness.engines import A_CORE_A_RANK, HBM_TOKENS, NO_DISK, SITE, own_engine
from harness.guarded import guarded_in_place
from harness.models import random_model
from harness.processes import Process, scratch
from harness.round_trip import fuzz, through_disk, through_dram
from harness.stages import main, only_when_slow, run_stages, until

__test__ = bool(os.environ.get("VERIFY_ALL_ENGINES"))
ROOT = Path(__file__).parents[2]
SIZE = HBM_TOKENS // 4
RUST = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "rust", "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "0"}
SLOT_BYTES = 9
"""What each rank keeps for a token of DRAM: a fortieth of this model's KV, and a five-thousandth of a real one's."""
LARGE = "--hicache-size", 1


def with_late_copies(count, holds):
    cores = {name: "|".join(str(rank % 2) for rank in range(count)) for name in A_CORE_A_RANK}
    return cores | {"VERIFY_SITE": "late_copies", "VERIFY_HOLDS": str(holds)}


@contextlib.contextmanager
def ranks(count, *flags, shape="deepseek_v3", env=None, site="late_copies", **options):
    """Its copies end late, and its `held` keeps them from ending."""
    holds = scratch()

    @contextlib.contextmanager
    def held(who):
        (holds / who).touch()
        try:
            yield
        finally:
            (holds / who).unlink()

    env = with_late_copies(count, holds) | {"VERIFY_SITE": site} | (env or {})
    with own_engine("--tp-size", count, *flags, model=random_model(shape), env=env, **options) as own:
        own.held = held
        yield own


async def support_of(own):
    async with Client(own.url) as engine:
        return (await engine.call("GET", "/server_info"))["aginfer"]


def schedulers(own):
    found = psutil.Process(own.process.popen.pid).children(recursive=True)
    return sorted((each for each in found if "scheduler" in each.cmdline()[0]), key=lambda each: each.cmdline()[0])


async def push_out(engine):
    """More than HBM holds, so that all that was there is written back."""
    for _ in range(HBM_TOKENS // SIZE):
        await engine.turn(None, tokens(SIZE + 3), 1)


@contextlib.asynccontextmanager
async def returning_before_its_write_lands(own, engine):
    """With no disk, SGLang takes an eviction's copy to have landed once it is queued, until the engine next idles."""
    await engine.turn(None, prompt := tokens(SIZE + 3))
    reference, has_returned = await engine.turn(None, prompt), asyncio.Event()

    async def leave_and_return():
        await push_out(engine)
        has_returned.set()
        answer = await engine.turn(None, prompt)
        assert answer.hits == {"dram": SIZE} and answer.same_as(reference), answer

    long_reply = {"input_ids": tokens(8), "sampling_params": greedy(SIZE), "stream": True}
    async with engine.stream("POST", "/generate", json=long_reply):
        with own.held("writer"):
            turn = asyncio.create_task(leave_and_return())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(has_returned.wait(), 20)
            await asyncio.wait([turn], timeout=1)
            yield turn
        await asyncio.wait([turn])


async def check_the_disk_waits_for_the_writer(own, engine):
    """A rank that writes nothing to DRAM sees its copy end at once, and has its share of the pages to put on disk."""
    await engine.turn(None, prompt := tokens(SIZE + 3))
    reference = await engine.turn(None, prompt)
    with own.held("writer"):
        pushing = asyncio.create_task(push_out(engine))
        await asyncio.wait([pushing], timeout=2)
    await pushing
    await engine.flush()
    answer = await engine.turn(None, prompt)
    assert answer.hits == {"disk": SIZE} and answer.same_as(reference, 0), answer


async def check_a_slow_reader_keeps_its_pages(own, engine):
    """Others are queued behind its turn, with enough new KV to take every slot of DRAM."""
    await engine.turn(None, prompt := tokens(SIZE + 3))
    reference = await engine.turn(None, prompt)
    await push_out(engine)
    with own.held("reader"):
        turn = asyncio.create_task(engine.turn(None, prompt))
        await asyncio.wait([turn], timeout=0.5)
        others = asyncio.gather(*(push_out(engine) for _ in range(3)))
        await asyncio.wait([others], timeout=0.5)
    answer, _ = await asyncio.gather(turn, others)
    assert answer.hits == {"dram": SIZE} and answer.same_as(reference), answer


async def check_holds(engine, count):
    """So many prompts all come back, with the very numbers of a hit in HBM."""
    prompts, references = [tokens(SIZE + 3) for _ in range(count)], []
    for prompt in prompts:
        await engine.turn(None, prompt, 1)
        references.append(await engine.turn(None, prompt, 2))
    for prompt, reference in zip(prompts, references, strict=True):
        answer = await engine.turn(None, prompt, 2)
        assert answer.hits == {"dram": SIZE} and answer.same_as(reference, 0), answer


async def stage_latents_with_a_disk_and_late_copies():
    with ranks(2, "--hicache-ratio", 1) as own:
        async with own.client() as engine:
            support = (await engine.state())["support"]
            assert (support["level"], support["sharing_ranks"], support["host_gain"]) == ("managed", 2, 2), support
            assert (await engine.tier("dram"))["capacity_tokens"] == 2 * HBM_TOKENS + 16
            await check_the_disk_waits_for_the_writer(own, engine)
        async with own.client() as engine:
            await check_a_slow_reader_keeps_its_pages(own, engine)
        for round_trip in (through_dram, through_disk):
            async with own.client() as engine:
                await round_trip(engine, system_tokens=320)
        async with own.client() as engine:
            await fuzz(engine, seed=0, steps=120, covering={"dram hits", "disk hits"})


async def stage_a_load_waits_for_its_writer_and_ends_with_it():
    with ranks(2, shape="llama_one_head", env=NO_DISK) as own:
        async with Client(own.url) as engine:
            assert (await support_of(own))["sharing_ranks"] == 2
            async with returning_before_its_write_lands(own, engine) as turn:
                pass
            await turn
            writer, reader = schedulers(own)
            async with returning_before_its_write_lands(own, engine) as turn:
                writer.kill()
                await until(lambda: not own.process.alive, "the engine exits", 120)
            assert isinstance(turn.exception(), httpx.TransportError)
        await until(lambda: not reader.is_running() or reader.status() == "zombie", "nobody holds the memory")


async def memory_and_tokens(own):
    """The ranks' proportional set sizes count a shared page once. SGLang's lists of slots are left out."""
    async with own.client() as engine:
        capacity_tokens = (await engine.tier("dram"))["capacity_tokens"]
    all_bytes = sum(rank.memory_full_info().pss for rank in schedulers(own))
    return all_bytes - 2 * capacity_tokens * SLOT_BYTES, capacity_tokens


async def stage_the_same_memory_holds_twice_the_tokens_and_a_failure_falls_back():
    # With this, memory is touched as it is allocated, as a GPU's pinned pools are.
    env = NO_DISK | {"MALLOC_PERTURB_": "1"}
    with ranks(2, *LARGE, env=env, site="unshareable") as own:
        support = await support_of(own)
        assert (support["sharing_ranks"], support["host_gain"]) == (1, 1)
        assert "own copy of the host tier, since rank 1 could not map shared memory" in support["reason"]
        private = await memory_and_tokens(own)
        async with own.client() as engine:
            await through_dram(engine, system_tokens=320)
    with ranks(2, *LARGE, env=env, site="") as own:
        shared = await memory_and_tokens(own)
    assert abs(shared[0] / private[0] - 1) < 0.02 and abs(shared[1] / private[1] - 2) < 0.001, (private, shared)
    return f"bytes and tokens: {private} apart, {shared} shared"


async def stage_sharded_heads_stay_private_and_the_switch_works():
    only_when_slow()
    for shape, env, said in (("llama", {}, False), ("deepseek_v3", {"AGINFER_ONE_COPY": "0"}, True)):
        with ranks(2, shape=shape, env=NO_DISK | env) as own:
            support = await support_of(own)
            assert support["sharing_ranks"] == 1 and ("since --no-one-copy is given" in support["reason"]) == said


async def stage_states_stay_private_and_a_draft_is_shared():
    only_when_slow()
    draft = "--speculative-algorithm", "NEXTN", "--speculative-num-steps", 2, "--speculative-eagle-topk", 1
    draft += "--speculative-num-draft-tokens", 3, "--speculative-draft-load-format", "dummy"
    with ranks(2, *draft, shape="qwen3_5_one_head") as own:
        support = await support_of(own)
        assert support["sharing_ranks"] == 2 and 1 < support["host_gain"] < 2, support
        for round_trip in (through_dram, through_disk):
            async with own.client() as engine:
                await round_trip(engine, system_tokens=320)
    return support["reason"]


async def stage_a_sparse_models_indexer_moves_with_its_latents():
    flags = "--page-size", 64, "--hicache-mem-layout", "page_first_direct"
    with ranks(2, *flags, site="stand_in_indexer", codec="auto") as own:
        async with own.client() as engine:
            support = (await engine.state())["support"]
            assert support["level"] == "managed" and "latent, indexer" in support["reason"], support
            assert support["sharing_ranks"] == 2
        for round_trip in (through_dram, through_disk):
            async with own.client() as engine:
                await round_trip(engine, system_tokens=320)
        async with own.client() as engine:
            await fuzz(engine, seed=1, steps=60)
    return support["reason"]


async def stage_each_family_of_sglangs_pools_keeps_its_bytes():
    """The check that is meant for a GPU, with threads in the place of its streams."""
    env = SITE | {"VERIFY_SITE": "late_copies", "VERIFY_HOLDS": str(scratch()), "SGLANG_PLATFORM": "aginfer_cpu"}
    with Process([sys.executable, ROOT / "benchmarks/one_copy.py", "--device", "cpu", "--gb", 0.01], env) as check:
        await until(lambda: not check.alive, "it ends", 230)
        assert check.popen.returncode == 0
        assert "Unordered, a late writer gave wrong KV, and a slow reader gave wrong KV" in check.log
    return check.log[check.log.index("| Pools") :]


async def check_gated_capacity(own, cause, sharing_ranks):
    support = await support_of(own)
    assert support["level"] == "gated" and cause in support["reason"], support
    assert (support["sharing_ranks"], support["codec"]) == (sharing_ranks, "exact"), support
    async with run_daemon(own.url) as daemon:
        await until(lambda: daemon.answers("/ready"), "the daemon has sized the engine")
        dram = (await daemon.call("GET", "/aginfer/state"))["ranks"][0]["tiers"]["dram"]
    built_tokens = int(re.findall(r"host pool: (\d+) tokens", own.process.log)[0])
    assert abs(dram["capacity_tokens"] / built_tokens - 1) < 0.01 and built_tokens > sharing_ranks * 2.1 * HBM_TOKENS
    return support


async def stage_the_rust_tree_gets_one_copy_and_the_codec():
    with ranks(2, "--dtype", "bfloat16", env=NO_DISK | RUST, codec="auto") as own:
        support = await check_gated_capacity(own, "a tree core", 2)
        async with Client(own.url) as engine:
            # Stock's HBM and DRAM together hold 12.
            await check_holds(engine, 16)
    return support["reason"]


async def stage_data_parallel_attention_gets_the_codec():
    only_when_slow()
    with ranks(2, "--attn-dp-size", 2, env=NO_DISK, site="attention_groups", codec="auto") as own:
        support = await check_gated_capacity(own, "data-parallel attention", 1)
        async with Client(own.url, headers={"x-data-parallel-rank": "1"}) as engine:
            await check_holds(engine, 8)
    return support["reason"]


async def stage_four_ranks():
    """All four hold one latent. Of two KV heads, each pair holds its own."""
    only_when_slow()
    for shape, sharing_ranks in (("deepseek_v3", 4), ("llama", 2)):
        with ranks(4, shape=shape) as own:
            async with own.client() as engine:
                assert (await engine.state())["support"]["sharing_ranks"] == sharing_ranks
                assert (await engine.tier("dram"))["capacity_tokens"] == sharing_ranks * 2 * HBM_TOKENS + 16
                await through_dram(engine, system_tokens=320)
            async with own.client() as engine:
                await through_disk(engine, system_tokens=320)


async def stage_four_ranks_in_two_attention_groups():
    only_when_slow()
    with ranks(4, "--attn-dp-size", 2, env=NO_DISK, site="attention_groups", codec="auto") as own:
        support = await check_gated_capacity(own, "data-parallel attention", 2)
        async with Client(own.url, headers={"x-data-parallel-rank": "1"}) as engine:
            await check_holds(engine, 14)
    return support["reason"]


async def stage_an_older_sglang_gets_one_copy_and_the_codec():
    """VERIFY_OLDER_SGLANG is a folder made by `pip install --no-deps --target FOLDER sglang==0.5.23`, with IPython."""
    if not (folder := os.environ.get("VERIFY_OLDER_SGLANG")):
        raise unittest.SkipTest("set VERIFY_OLDER_SGLANG")
    env = NO_DISK | {"PYTHONPATH": os.pathsep.join([SITE["PYTHONPATH"], folder])}
    flags = "--enable-hierarchical-cache", "--hicache-write-policy", "write_back"
    with ranks(2, *flags, env=env, site="older_sglang late_copies", codec="auto", response_store=False) as own:
        support = await check_gated_capacity(own, "SGLang 0.5.23 is installed", 2)
        async with Client(own.url) as engine:
            await check_holds(engine, 16)
    return support["reason"]


async def stage_seeded_faults_on_two_ranks():
    only_when_slow()
    with guarded_in_place(
        "--tp-size", 2, model=random_model("llama_one_head"), env=with_late_copies(2, scratch())
    ) as own:
        async with own.client() as engine:
            assert (await engine.state())["support"]["sharing_ranks"] == 2
        return await run_stages("t19_faults/verify.py", "seeded_faults_under_load")


if __name__ == "__main__":
    main(globals())
