"""With a disk, the programs that memory cannot hold go there while they are idle, and come back as hits."""

import asyncio

from harness.clients import tokens
from harness.daemons import stack
from harness.engines import HBM_TOKENS, own_engine, shared_engine
from harness.models import random_model
from harness.overload import busy
from harness.stages import main, only_with_all_engines, until

SIZE = HBM_TOKENS // 8


async def stage_an_ended_turn_is_copied_to_dram_and_no_further():
    async with shared_engine().client() as engine:
        await engine.hint({"valued": 1})
        await engine.turn("filler", tokens(HBM_TOKENS // 2))
        prompt = tokens(SIZE + 3)
        await engine.turn("valued", prompt)
        # A hit rounds otherwise than a miss does, so the reference is a hit.
        answer = await engine.turn("valued", prompt)
        await engine.turn("unhinted", tokens(SIZE + 3))
        await engine.settled()
        assert [unit["tiers"] for unit in await engine.units("valued")] == [["hbm", "dram"]]
        assert [unit["tiers"] for unit in await engine.units("unhinted")] == [["hbm"]]

        await engine.move("valued", [], ["hbm"])
        await engine.move("unhinted", ["dram"], ["hbm"])
        assert [unit["tiers"] for unit in await engine.units("valued")] == [["dram"]]
        assert [unit["tiers"] for unit in await engine.units("unhinted")] == [["dram", "disk"]]
        again = await engine.turn("valued", prompt)
        assert again.hits == {"dram": SIZE}
        assert again.same_as(answer)


async def stage_the_engine_reads_for_itself_unless_the_daemon_is_in_charge():
    prompts = {name: tokens(SIZE + 3) for name in ("valued", "unhinted")}
    async with shared_engine().client() as engine:
        for name, prompt in prompts.items():
            await engine.turn(name, prompt)
            await engine.move(name, ["disk"], ["hbm", "dram"])
        await engine.hint({"valued": 1})
        hits = {name: (await engine.turn(name, prompt)).hits for name, prompt in prompts.items()}
        assert hits == {"valued": {}, "unhinted": {"disk": SIZE}}


async def stage_a_turn_in_the_engines_queue_gains_from_a_read():
    prompt = tokens(SIZE + 3)
    async with shared_engine().client() as engine:

        async def has(running, queued):
            rank = (await engine.state())["ranks"][0]
            return (rank["running"], rank["queued"]) == (running, queued)

        await engine.turn("queued", prompt)
        answer = await engine.turn("queued", prompt)
        await engine.move("queued", ["disk"], ["hbm", "dram"])
        await engine.hint({"queued": 1})
        # Each reserves most of HBM for its reply, so the second waits, and all behind it.
        blockers = [asyncio.create_task(engine.turn(name, tokens(8), HBM_TOKENS * 3 // 4)) for name in "ab"]
        await until(lambda: has(1, 1), "one request runs and one waits")
        turn = asyncio.create_task(engine.turn("queued", prompt))
        await until(lambda: has(1, 2), "the turn is queued")
        (unit,) = await engine.units("queued")
        assert not (await engine.migrate((unit, ["dram"], [])))["skipped"]
        await until(lambda: engine.resident("queued", ["dram"]), "it has been read")
        for blocker in blockers:
            blocker.cancel()
        again = await turn
        assert again.hits == {"dram": SIZE}
        assert again.same_as(answer)


async def check_the_overflow_returns_to_a_hit(own):
    prompts = {f"p{number}": tokens(SIZE + 3) for number in range(30)}
    async with stack(own) as (daemon, engine), busy(daemon):

        async def has_room():
            in_dram = [unit for unit in await engine.units() if "dram" in unit["tiers"] and "hbm" not in unit["tiers"]]
            return sum(unit["tokens"] for unit in in_dram) <= 2 * HBM_TOKENS - 4 * SIZE

        async def serve(names):
            served = await asyncio.gather(*(daemon.turn(name, prompts[name]) for name in names))
            return dict(zip(names, served, strict=True))

        names, first = list(prompts), {}
        for start in range(0, len(names), 3):
            first |= await serve(names[start : start + 3])
            await until(has_room, "the daemon has made room in DRAM", 60)
        on_disk = [name for name in names if await engine.resident(name, ["disk"]) and not await engine.resident(name)]
        assert len(on_disk) >= 6, "memory holds 24"
        for name, again in (await serve(on_disk[:2])).items():
            # It was read while it was held, so to the engine it is a hit in memory.
            assert again.hits == {"dram": SIZE}
            assert again.same_as(first[name])
        read_s, write_s = [await daemon.metric("disk_token_seconds", direction=way) for way in ("read", "write")]
        assert read_s > 0 and write_s > 0
        return f"{len(on_disk)} of {len(names)} on disk"


async def stage_programs_that_memory_cannot_hold_return_to_a_hit():
    """The daemon uses a disk only if that is quicker than rebuilding, which with the usual tiny model it is not."""
    only_with_all_engines()
    with own_engine(model=random_model("heavy"), env={"VERIFY_SITE": "quick_disk"}) as own:
        return await check_the_overflow_returns_to_a_hit(own)


if __name__ == "__main__":
    main(globals())
