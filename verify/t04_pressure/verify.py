"""Filling HBM fires the webhook, and the daemon brings it down to theta_lo without losing live KV."""

from itertools import dropwhile

from harness.clients import tokens
from harness.daemons import stack, webhook_sink
from harness.engines import HBM_TOKENS, shared_engine
from harness.stages import main, until

SIZE = HBM_TOKENS // 16


async def pressure(engine):
    hbm = await engine.tier("hbm")
    return (hbm["used_tokens"] - hbm["unowned_tokens"]) / hbm["capacity_tokens"]


async def stage_webhooks_fire_once_a_crossing():
    shared = shared_engine()
    async with shared.client() as engine, webhook_sink(shared.daemon_port) as events:

        def own_events():
            """The reset has emptied tiers that an earlier stage filled, and word of that may come at any time."""
            return list(dropwhile(lambda event: event.get("level") == "ok", events))

        async def levels_after(count):
            await engine.state()
            await until(lambda: len(own_events()) >= count, f"{count} events have come")
            return [(event["kind"], event["tier"], event["level"]) for event in own_events()]

        await engine.state()
        for number in range(15):
            await engine.turn(f"p{number}", tokens(SIZE + 3))
        assert await levels_after(1) == [("threshold", "hbm", "high")]
        # Between the two thresholds and back above the upper: no event.
        await engine.mark("ended", "p0")
        assert 0.8 < await pressure(engine) < 0.9
        await engine.turn("p0", tokens(SIZE + 3))
        await engine.mark("ended", "p0", "p1", "p2")
        assert await levels_after(2) == [("threshold", "hbm", "high"), ("threshold", "hbm", "ok")]


async def stage_daemon_migrates_down_to_theta_lo():
    async with stack(shared_engine(disk=False)) as (daemon, engine):
        prompts = {f"p{number}": tokens(SIZE + 3) for number in range(15)}
        answers = {name: await daemon.turn(name, prompt) for name, prompt in prompts.items()}

        async def relieved():
            return await pressure(engine) <= 0.8

        await until(relieved, "HBM is down to theta_lo")
        await until(lambda: daemon.metric("webhook_events_total", kind="threshold"), "the webhook has come")
        await daemon.settled()
        await engine.settled()
        assert 0.8 - SIZE / HBM_TOKENS < await pressure(engine) <= 0.8, "it moved more than it had to"
        moved = await daemon.metric("migrations_total", outcome="applied")
        assert moved == len([unit for unit in await engine.units() if unit["tiers"] == ["dram"]]) == 3
        for name, prompt in prompts.items():
            again = await daemon.turn(name, prompt)
            assert again.cached == SIZE and again.same_as(answers[name])


async def stage_observe_mode_orders_nothing():
    async with stack(shared_engine(disk=False), "--mode", "observe") as (daemon, engine):
        stamp = (await engine.state())["max_stamp"]
        for number in range(15):
            await daemon.turn(f"p{number}", tokens(SIZE + 3))
        await until(lambda: daemon.metric("webhook_events_total", kind="threshold"), "the webhook has come")
        await daemon.settled()
        assert len(await daemon.programs()) == 15
        assert await pressure(engine) > 0.9 and (await engine.state())["max_stamp"] == stamp

        await daemon.call("PUT", "/aginfer/mode", {"mode": "active"})
        await until(lambda: daemon.metric("migrations_total", outcome="applied"), "the active daemon migrates")


if __name__ == "__main__":
    main(globals())
