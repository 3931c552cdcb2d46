"""Migrations move real KV: after each, the same turn gives the same answer, from the expected tier."""

import asyncio
from pathlib import Path

from harness.clients import tokens
from harness.daemons import webhook_sink
from harness.engines import shared_engine
from harness.round_trip import DOWN, DROP, FROM_DISK, TO_DISK, UP, Pair, through_disk, through_dram
from harness.stages import main, until


async def stage_dram():
    async with shared_engine().client() as engine:
        await through_dram(engine, system_tokens=0)


async def stage_dram_with_shared_prompt():
    async with shared_engine().client() as engine:
        pair = await through_dram(engine, system_tokens=320)
        await engine.move("b", *DOWN)
        await engine.move("a", *DOWN, shared=True)
        await pair.scribble()
        await pair.check("dram", system_tier="dram")


async def stage_request_during_promotion():
    async with shared_engine().client() as engine:
        size = min(32768, (await engine.tier("hbm"))["capacity_tokens"] // 4)
        pair = await Pair(engine, 0, size // 64 * 64).start()
        served_from = []
        for delay_s in (0, 0, 0.001, 0.002, 0.005, 0.01):
            await engine.move("a", *DOWN)
            await pair.scribble()
            (unit,), epoch = await engine.units("a"), (await engine.state())["epoch"]
            promotion = asyncio.create_task(engine.migrate((unit, *UP), epoch=epoch))
            await asyncio.sleep(delay_s)
            answer = await engine.turn("a", pair.prompt)
            assert answer.same_as(pair.reference) and answer.cached == pair.own_tokens
            served_from += answer.hits
            await promotion
        assert "hbm" in served_from, "no request came in behind its promotion"
        return f"{pair.own_tokens} tokens, served from {', '.join(served_from)}"


async def stage_disk():
    async with shared_engine().client() as engine:
        await through_disk(engine, system_tokens=0)


async def stage_disk_with_shared_prompt():
    async with shared_engine().client() as engine:
        pair = await through_disk(engine, system_tokens=320)
        await engine.move("b", *TO_DISK)
        await engine.move("a", *TO_DISK, shared=True)
        assert [unit["programs"] for unit in await engine.units("a")] == [["a", "b"], ["a"]]
        await pair.check("disk", system_tier="disk")
        system, rest = await engine.units("b")
        assert "hbm" in system["tiers"] and system["programs"] == ["a", "b"] and rest["tiers"] == ["disk"]


async def stage_drop():
    async with shared_engine().client() as engine:
        pair = await Pair(engine, system_tokens=320).start()
        for first in (None, DOWN):
            if first:
                await engine.move("a", *first)
            await engine.move("a", *DROP)
            assert await engine.resident("a", ("hbm", "dram", "disk")) == 320
            assert (await engine.turn("a", pair.prompt)).hits == {"hbm": 320}


async def stage_refusals_lose_nothing():
    async with shared_engine().client() as engine:
        pair = await Pair(engine, system_tokens=320).start()
        system, own = await engine.units("a")

        async def reason(unit, kind, **options):
            reply = await engine.migrate((unit, *kind), **options)
            assert not reply["applied"]
            return reply["skipped"][0]["reason"]

        assert await reason(own | {"hash": "0" * 24}, DROP) == "unknown"
        assert await reason(own | {"rank": 7}, DROP) == "unknown"
        assert await reason(own | {"tokens": own["tokens"] + 64}, DROP) == "stale"
        assert await reason(own, DROP, epoch="another") == "stale"
        assert await reason(own, ([], ["dram"])) == "stale"
        assert await reason(system, DOWN) == "not_leaf"
        assert await reason(system, DROP) == "not_leaf"

        running = asyncio.create_task(engine.turn("a", pair.prompt, 3000))

        async def locked():
            return [unit for unit in await engine.units("a") if unit["locked"]][1:]

        assert await reason((await until(locked, "the request locks its path"))[0], DOWN) == "locked"
        running.cancel()
        await engine.settled()
        await pair.check("hbm")

        epoch = (await engine.state())["epoch"]
        await engine.flush()
        await engine.turn("a", pair.prompt)
        assert await reason((await engine.units("a"))[0], DROP, epoch=epoch) == "stale"


async def stage_queued_request_keeps_its_kv():
    async with shared_engine().client() as engine:
        await engine.turn("a", prompt := tokens(323))
        most = (await engine.tier("hbm"))["capacity_tokens"] * 3 // 4

        async def has(what):
            return (await engine.state())["ranks"][0][what]

        # Each reserves most of HBM for its reply, so the second must wait for the first.
        turns = [asyncio.create_task(engine.turn("b", tokens(8), most))]
        await until(lambda: has("running"), "the first request runs")
        turns.append(asyncio.create_task(engine.turn("a", prompt, most)))
        await until(lambda: has("queued"), "the second is queued")
        (unit,) = await engine.units("a")
        assert not unit["locked"]
        assert [skip["reason"] for skip in (await engine.migrate((unit, *DROP)))["skipped"]] == ["locked"]
        for turn in turns:
            turn.cancel()


async def stage_full_tiers_refuse():
    async with shared_engine(disk=False).client() as engine:
        size = (await engine.tier("hbm"))["capacity_tokens"] // 4
        parked = (await engine.tier("dram"))["capacity_tokens"] // size
        names = [f"p{number}" for number in range(parked + 3)]
        for name in names:
            await engine.turn(name, tokens(size + 3))
            if name in names[:parked]:
                await engine.move(name, *DOWN)
        await engine.turn("last", tokens(size // 2))
        before = await engine.units()
        reply = await engine.migrate(
            ((await engine.units(names[-1]))[0], *DOWN),
            ((await engine.units(names[0]))[0], *UP),
            ((await engine.units(names[1]))[0], *TO_DISK),
        )
        assert [skip["reason"] for skip in reply["skipped"]] == ["tier_full", "tier_full", "no_such_tier"]
        assert await engine.units() == before


async def stage_lost_disk_page_is_reported():
    shared = shared_engine()
    async with shared.client() as engine, webhook_sink(shared.daemon_port) as events:
        pair = await Pair(engine, system_tokens=0).start()
        await engine.move("a", *TO_DISK)
        (unit,) = await engine.units("a")
        for page in Path(shared.disk_dir).glob("*.bin"):
            page.unlink()
        assert (await engine.migrate((unit, *FROM_DISK)))["applied"] == [unit["hash"]]
        (event,) = await until(lambda: [e for e in events if e["kind"] == "apply_failed"], "the failure is reported")
        assert (event["hash"], event["reason"]) == (unit["hash"], "copy_failed")
        assert not await engine.units("a")
        await pair.check(None)


async def stage_state_grows_with_programs_not_turns():
    async with shared_engine().client() as engine:
        system = tokens(128)
        for name in "abc":
            prompt = system
            for _ in range(12):
                prompt = prompt + tokens(64)
                await engine.turn(name, prompt, 20)
        assert [unit["programs"] for unit in await engine.units()] == [["a", "b", "c"], ["a"], ["b"], ["c"]]
        for salt in ("one", "two"):
            await engine.turn(salt, system, cache_salt=salt)
        assert len({unit["hash"] for unit in await engine.units()}) == 6
        await engine.mark("ended", "a", "b", "one", "two")
        assert [unit["programs"] for unit in await engine.units()] == [["c"]]


if __name__ == "__main__":
    main(globals())
