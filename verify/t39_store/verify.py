"""The disk tier in the real engine: no fault fails a turn, the tier recovers unasked, and its limits are the host's."""

import contextlib
import shutil

from harness.clients import tokens
from harness.daemons import stack
from harness.engines import A_CORE_A_RANK, own_engine, shared_engine
from harness.faults import disk_that_is, unwritable
from harness.models import random_model
from harness.processes import scratch
from harness.round_trip import TO_DISK
from harness.stages import main, only_with_all_engines, until

SIZE = 640


async def put_away(engine, program):
    answer = await engine.turn(program, prompt := tokens(SIZE + 3))
    await engine.move(program, *TO_DISK)
    return prompt, answer


async def check_the_disk_serves(engine):
    prompt, answer = await put_away(engine, "later")
    again = await engine.turn("later", prompt)
    assert again.hits == {"disk": SIZE} and again.same_as(answer)
    await engine.mark("ended", "later")


@contextlib.asynccontextmanager
async def watched():
    shared = shared_engine()
    async with stack(shared, "--mode", "observe") as (daemon, engine):

        async def health_is(status):
            health = await daemon.call("GET", "/health")
            return health["status"] == status and bool(health["disk_fault"]) == (status == "degraded")

        yield shared.disk_dir, engine, lambda status: until(lambda: health_is(status), f"/health says {status}")


async def stage_a_stalled_disk_is_done_without_and_rejoins():
    async with watched() as (folder, engine, health):
        prompt, answer = await put_away(engine, "a")
        with disk_that_is("stalled", folder):
            computed = await engine.turn("a", prompt)
            assert computed.hits == {} and computed.same_as(answer)
            await health("degraded")
        await health("ok")
        await check_the_disk_serves(engine)


async def stage_a_page_that_cannot_be_read_is_replaced():
    async with watched() as (folder, engine, health):
        prompt, answer = await put_away(engine, "a")
        with disk_that_is("unreadable", folder):
            computed = await engine.turn("a", prompt)
            assert computed.hits == {} and computed.same_as(answer)
        await health("ok")
        await engine.move("a", *TO_DISK)
        assert (await engine.turn("a", prompt)).hits == {"disk": SIZE}


async def stage_a_disk_that_takes_nothing_shows_in_health_and_recovers():
    async with watched() as (folder, engine, health):
        for fault in (disk_that_is("full", folder), unwritable(folder)):
            with fault:
                await put_away(engine, "a")
                assert await engine.resident("a") == SIZE
                await health("degraded")
            await health("ok")
            await check_the_disk_serves(engine)


async def stage_a_deleted_folder_is_made_again():
    async with watched() as (folder, engine, health):
        # In one step, or the store would start on a new one while this is being emptied.
        shutil.rmtree(folder.rename(scratch() / "deleted"))
        await until(lambda: any(folder.glob(".*.lock")), "it is back")
        await health("ok")
        await check_the_disk_serves(engine)


async def stage_the_cap_is_the_hosts_over_ranks_and_models():
    only_with_all_engines()
    folder, cap_bytes, long_path = scratch(), 2_000_000, scratch() / ("m" * 160)
    (folder / "notes.txt").write_text("not a page")
    long_path.symlink_to(random_model(seed=1))
    env, earlier = A_CORE_A_RANK | {"AGINFER_DISK_GB": str(cap_bytes / 1e9)}, set()
    for flag, model in (("--tp-size", random_model()), ("--dp-size", long_path)):
        with own_engine(flag, 2, model=model, disk_dir=folder, env=env) as own:
            async with own.client() as engine:
                for number in range(20):
                    await put_away(engine, f"p{number}")
        pages = set(folder.glob("*.bin"))
        assert 0.9 * cap_bytes < sum(page.stat().st_size for page in pages) <= cap_bytes
        assert not pages & earlier and (folder / "notes.txt").exists()
        earlier = pages


async def stage_wear_is_counted_and_limited():
    only_with_all_engines()
    with own_engine(env={"AGINFER_DISK_WRITE_GB_PER_DAY": "0.1"}) as own:
        async with stack(own, "--mode", "observe") as (daemon, engine):
            turns = {name: await put_away(engine, name) for name in "abcd"}
            for name, (prompt, answer) in turns.items():
                assert (await engine.turn(name, prompt)).same_as(answer)
            stored_bytes = sum(page.stat().st_size for page in own.disk_dir.glob("*.bin"))

            async def is_counted():
                return await daemon.metric("disk_written_bytes_total") >= stored_bytes

            await until(is_counted, "the metric has the writes")
            assert 0 < stored_bytes <= 0.1e9 / 144, "no more than ten minutes' worth has been earned"
            assert (await daemon.call("GET", "/health"))["status"] == "ok"


if __name__ == "__main__":
    main(globals())
