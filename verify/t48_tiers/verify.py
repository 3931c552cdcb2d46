"""Loads beside decoding, on a real engine whose copies land late, and a disk tier over two drives."""

import asyncio
import contextlib
import json
import uuid

from harness.clients import greedy, tokens
from harness.engines import A_CORE_A_RANK, SMALL_STATE_POOL, SMALL_WINDOW_POOL, own_engine
from harness.guarded import KEY, GuardedEngine
from harness.models import random_model
from harness.processes import scratch
from harness.round_trip import TO_DISK, fuzz
from harness.stages import main, only_when_slow, until

SIZE = 640
CHUNK = 512
"""The most that a prefill step takes, on a CPU."""


@contextlib.contextmanager
def engine_with_late_loads(*flags, env=None, **options):
    """It has an admin key, so that it can be paused."""
    keys = "--api-key", KEY, "--admin-api-key", KEY
    with own_engine(*keys, *flags, env={"VERIFY_SITE": "slow_loads"} | (env or {}), **options) as own:
        yield GuardedEngine(**vars(own))


class Scene:
    """One rank's loads are held, so any other rank has always finished first."""

    def __init__(self, engine, folder, rank):
        self.engine, self._hold, self._held = engine, folder / f"hold-loads-{rank}", folder / "held-loads"
        self.hold_writes = folder / "hold-writes"
        self.decoded_tokens = 0

    async def in_dram(self, program):
        """Returns a prompt of which DRAM alone has the KV, and what a hit in HBM answers."""
        prompt = tokens(SIZE + 3)
        await self.engine.turn(program, prompt)
        answer = await self.engine.turn(program, prompt)
        await self.engine.move(program, ["dram"], ["hbm"])
        await self.engine.hint({program: 5}, ttl_s=600)
        return prompt, answer

    @contextlib.asynccontextmanager
    async def decoding(self, prompt=None):
        """A reply goes on until the block ends."""
        rid = uuid.uuid4().hex

        async def stream():
            body = {"input_ids": prompt or tokens(20), "sampling_params": greedy(2000), "stream": True, "rid": rid}
            async with self.engine.stream("POST", "/generate", json=body) as reply:
                async for line in reply.aiter_lines():
                    if line.startswith("data: {"):
                        self.decoded_tokens = json.loads(line[6:])["meta_info"]["completion_tokens"]

        self.decoded_tokens, reply = 0, asyncio.create_task(stream())
        await self.decodes()
        yield
        await self.engine.post("/abort_request", json={"rid": rid})
        await reply

    async def decodes(self, count=20):
        before = self.decoded_tokens
        await until(lambda: self.decoded_tokens >= before + count, "decoding goes on")

    async def queues(self, count):
        async def is_so():
            return (await self.engine.state())["ranks"][0]["queued"] == count

        await until(is_so, f"{count} are in the queue")

    async def loading(self, program, prompt, **fields):
        """Sends a turn, and returns it once its load has begun. That is held until `release`."""
        self._held.unlink(missing_ok=True)
        self._hold.touch()
        turn = asyncio.create_task(self.engine.turn(program, prompt, **fields))
        await until(self._held.exists, "its load has begun")
        return turn

    def release(self):
        self._hold.unlink()

    def release_and_hold_the_next(self):
        self._hold.with_suffix(".new").write_text("again")
        self._hold.with_suffix(".new").replace(self._hold)


async def check_a_prefill_waits_for_its_load_and_decoding_does_not(scene):
    prompt, answer = await scene.in_dram("a")
    loaded_by_its_own_batch, _ = await scene.in_dram("decoder")
    before = (await scene.engine.state())["ranks"][0]["hit_tokens"]
    async with scene.decoding(loaded_by_its_own_batch):
        turn = await scene.loading("a", prompt)
        # SGLang's tree has this one's prefix in HBM by now, so it would ask for no load and wait for none.
        twin = asyncio.create_task(scene.engine.turn("twin", prompt))
        await scene.queues(2)
        await scene.decodes()
        assert not turn.done() and not twin.done()
        scene.release()
        assert (await turn).hits == {"dram": SIZE} and (await twin).hits == {"hbm": SIZE}
        assert (await scene.engine.state())["ranks"][0]["hit_tokens"]["dram"] - before["dram"] == SIZE
    assert (await turn).same_as(answer) and (await twin).same_as(answer)


async def check_a_load_is_waited_for_once_nothing_decodes(scene):
    prompt, answer = await scene.in_dram("a")
    async with scene.decoding():
        turn = await scene.loading("a", prompt)
    assert (await turn).hits == {"dram": SIZE} and (await turn).same_as(answer)
    scene.release()


async def check_a_load_is_waited_for_once_hints_have_gone(scene):
    prompt, answer = await scene.in_dram("a")
    async with scene.decoding():
        turn = await scene.loading("a", prompt)
        await scene.engine.mark("ended", "a")
        assert (await turn).same_as(answer)
        scene.release()


async def check_an_abort_leaves_the_kv_and_no_lock(scene):
    prompt, answer = await scene.in_dram("a")
    async with scene.decoding():
        turn = await scene.loading("a", prompt, rid="aborted")
        await scene.engine.post("/abort_request", json={"rid": "aborted"})
        await asyncio.gather(turn, return_exceptions=True)
        await scene.decodes()
    await scene.engine.settled()
    scene.release()
    again = await scene.engine.turn("a", prompt)
    assert again.hits == {"hbm": SIZE} and again.same_as(answer)


async def check_a_paused_engine_can_be_flushed_in_mid_load(scene):
    prompt, answer = await scene.in_dram("a")
    async with scene.decoding():
        turn = await scene.loading("a", prompt)
        await scene.engine.call("POST", "/pause_generation", {"mode": "retract"})
        # SGLang answers before its scheduler has paused. The reply in progress then joins the turn in the queue.
        await scene.queues(2)
        scene.release()
        await scene.engine.flush()
        assert await scene.engine.resident("a") == 0
        await scene.engine.call("POST", "/continue_generation", {})
        assert (await turn).same_as(answer) and "dram" not in (await turn).hits


async def check_a_request_is_not_handed_pages_that_are_on_their_way(scene):
    """It computes a whole chunk of what DRAM has, for its logprobs, and the turn behind it starts to load the same."""
    engine, (prompt, answer), (other, _) = scene.engine, await scene.in_dram("a"), await scene.in_dram("other")
    expected = await engine.turn(None, prompt[:CHUNK], cache_salt="apart")
    async with scene.decoding():
        # This holds the queue until both are in it.
        blocker = await scene.loading("other", other, rid="blocker")
        computing = asyncio.create_task(engine.turn(None, prompt[:CHUNK], logprob_start_len=0))
        await scene.queues(2)
        loading = asyncio.create_task(engine.turn("a", prompt))
        await scene.queues(3)
        await engine.post("/abort_request", json={"rid": "blocker"})
        await asyncio.gather(blocker, return_exceptions=True)
        scene.release_and_hold_the_next()
        assert (await computing).same_as(expected)
        scene.release()
        assert (await loading).same_as(answer) and (await loading).hits == {"dram": SIZE}


async def check_no_load_goes_ahead_while_a_copy_to_dram_could_stop_decoding(scene):
    """One that went ahead would be held, and its turn with it. The prefill's own lands at once."""
    engine, (prompt, answer) = scene.engine, await scene.in_dram("a")
    await engine.turn("leaving", tokens(SIZE + 3))
    async with scene.decoding():
        scene.hold_writes.touch()
        await engine.migrate(*((unit, ["dram"], []) for unit in await engine.units("leaving")))
        await scene.decodes()
        turn = await scene.loading("a", prompt)
        await until(turn.done, "the turn has loaded its own KV")
        await scene.decodes()
        scene.hold_writes.unlink()
        scene.release()
    assert (await turn).hits == {"dram": SIZE} and (await turn).same_as(answer)


async def check_the_write_policy_cannot_change(scene):
    for policy in ("write_through", "write_through_selective", "write_back"):
        body = {"hicache_storage_backend": "file", "hicache_write_policy": policy}
        reply = await scene.engine.put("/hicache/storage-backend", json=body)
        assert (reply.status_code, "aginfer" in reply.text) == ((200, False) if policy == "write_back" else (400, True))


CHECKS = (
    check_the_write_policy_cannot_change,
    check_a_prefill_waits_for_its_load_and_decoding_does_not,
    check_a_load_is_waited_for_once_nothing_decodes,
    check_a_load_is_waited_for_once_hints_have_gone,
    check_an_abort_leaves_the_kv_and_no_lock,
    check_a_paused_engine_can_be_flushed_in_mid_load,
)


async def run_checks(own, *more, rank=0):
    """Each ends with a check that nothing is locked, and the engine audits its tree and its ranks whenever it idles."""
    for check in (*CHECKS, *more):
        async with own.client() as engine:
            await check(Scene(engine, own.disk_dir, rank))


async def stage_two_ranks_load_beside_decoding_and_use_two_drives():
    drives = scratch(), scratch()
    with engine_with_late_loads("--tp-size", 2, env=A_CORE_A_RANK, disk_dir=drives[0], further_dirs=drives[1:]) as own:
        await run_checks(
            own,
            check_a_request_is_not_handed_pages_that_are_on_their_way,
            check_no_load_goes_ahead_while_a_copy_to_dram_could_stop_decoding,
            rank=1,
        )
        async with own.client() as engine:
            answer = await engine.turn("a", prompt := tokens(SIZE + 3))
            await engine.move("a", *TO_DISK)
            assert all(any(drive.glob("*.bin")) for drive in drives)
            await engine.move("a", ["dram"], [])
            before = (await engine.state())["ranks"][0]["hit_tokens"]
            assert (await engine.turn("a", prompt)).same_as(answer)
            after = (await engine.state())["ranks"][0]["hit_tokens"]
            assert after == before | {"disk": before["disk"] + SIZE}, "what was read ahead counts as the disk's"


async def stage_other_families_load_beside_decoding():
    only_when_slow()
    for family, flags in (("deepseek_v3", ()), ("olmo3", SMALL_WINDOW_POOL), ("qwen3_5", SMALL_STATE_POOL)):
        with engine_with_late_loads(*flags, model=random_model(family), codec="auto") as own:
            await run_checks(own)
            async with own.client() as engine:
                await fuzz(engine, seed=1, steps=120)


if __name__ == "__main__":
    main(globals())
