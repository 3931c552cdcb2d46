"""The running daemon shows overload, keeps a retry's place and lets the important go first."""

import asyncio
from pathlib import Path

from harness.apis import ROUTES, request_body
from harness.clients import greedy, tokens
from harness.daemons import run_daemon, stack
from harness.engines import shared_engine
from harness.fake_engine import fake_engine
from harness.holding import busy_stack, hold
from harness.overload import COLD_TOKENS, overload
from harness.stages import main, until

CLASSES = Path(__file__).parents[2] / "examples/classes.toml"


async def send(daemon, name, program=None, headers=None, **fields):
    """A cold turn with a prompt of its own, once it is held."""
    body = request_body(ROUTES[0], name * 4000) | {"program_id": program or name} | fields
    request = asyncio.create_task(daemon.post(ROUTES[0], json=body, headers=headers))
    await until(lambda: daemon.is_in_state(program or name, "paused"), f"{name} is held")
    return request


def served(engine):
    return [request.headers["x-aginfer-program"] for request in engine.requests[1:]]


async def stage_overload_shows_in_health_and_metrics():
    async with busy_stack() as (daemon, _):
        assert (await daemon.call("GET", "/health"))["state"] == "normal"
        held = [await send(daemon, f"cold{number}") for number in range(6)]

        async def is_overloaded():
            # The load is rounded, so it passes 1 a little after the state has changed.
            return (await daemon.call("GET", "/health"))["load"] > 1

        await until(is_overloaded, "the line has been counted")
        health = await daemon.call("GET", "/health")
        assert (health["status"], health["state"]) == ("ok", "overloaded")
        assert health["load"] > 1 and await daemon.metric("load") > 1
        assert await daemon.metric("class_held_requests", **{"class": "default"}) == 6
        assert all(program["held_for"] for program in (await daemon.programs()).values() if program["held_s"])
        for request in held:
            request.cancel()

        async def is_counted():
            return await daemon.metric("first_token_seconds_count", outcome="abandoned") == 6

        await until(is_counted, "the abandoned holds are counted")
        return f"load {health['load']}"


async def stage_a_retry_keeps_its_place_and_a_higher_priority_goes_first():
    async with busy_stack() as (daemon, engine):
        impatient, patient = await send(daemon, "early"), await send(daemon, "later")
        impatient.cancel()
        await until(lambda: daemon.is_in_state("early", "acting"), "its client has left")
        others = await send(daemon, "early", "retry"), await send(daemon, "urgent", priority=100)

        async def is_first_in_line():
            return (await daemon.programs())["urgent"]["held_for"] == "hbm_locked"

        await until(is_first_in_line, "a pass has put the line in order")
        engine.finish.set()
        await asyncio.gather(patient, *others)
        assert served(engine) == ["urgent", "retry", "later"]


async def stage_a_class_has_its_own_target():
    async with busy_stack("--classes", CLASSES) as (daemon, engine):
        batch = await hold(daemon, ROUTES[0], "batch")
        body = request_body(ROUTES[0], "human" * 4000) | {"program_id": "human"}
        person = await daemon.post(ROUTES[0], json=body, headers={"x-aginfer-class": "interactive"})
        assert person.is_success and int(person.headers["x-aginfer-wait-ms"]) >= 2000
        assert served(engine) == ["human"] and not batch.done()
        assert await daemon.metric("class_turns_total", **{"class": "interactive", "outcome": "served"}) == 1
        assert await daemon.metric("first_token_seconds_count", **{"class": "interactive"}) == 1
        engine.finish.set()
        await batch


async def stage_the_real_engine_reports_its_timings_and_serves_a_cold_turn_under_load():
    async with stack(shared_engine(disk=False), "--target-wait-s", 5) as (daemon, engine), overload(daemon) as warm:
        cold = await daemon.turn("cold", tokens(COLD_TOKENS))
        (rank,) = (await engine.state())["ranks"]
        assert all(rank[kind][field] > 0 for kind in ("prefill", "decode") for field in ("steps", "tokens", "seconds"))
        assert await daemon.metric("class_gpu_seconds_total") > 0 and warm
        return f"held for {cold.headers['x-aginfer-wait-ms']} ms"


async def stage_a_person_does_not_wait_behind_short_prompts_with_long_replies():
    async with stack(shared_engine(disk=False), "--classes", CLASSES) as (daemon, _):
        batch = [asyncio.create_task(daemon.turn(f"batch{number}", tokens(24), 900)) for number in range(60)]

        async def is_queued():
            return await daemon.metric("held_requests") > 50 and await daemon.metric("load") > 0.3

        await until(is_queued, "the queue is at the gate, and shows in the load")
        body = {"input_ids": tokens(24), "sampling_params": greedy(4)}
        reply = await daemon.post("/generate", json=body, headers={"x-aginfer-class": "interactive"})
        assert reply.is_success and not any(turn.done() for turn in batch)
        for turn in batch:
            turn.cancel()
        return f"answered in {reply.elapsed.total_seconds():.1f} s"


async def stage_a_new_daemon_holds_turns_until_the_engine_has_answered():
    async with fake_engine() as engine:
        engine.awake.clear()
        async with run_daemon(engine.url, healthy=False) as daemon:
            held = [await send(daemon, f"retry{number}") for number in range(10)]
            assert {program["held_for"] for program in (await daemon.programs()).values()} == {"no_state"}
            assert not engine.requests
            engine.awake.set()
            assert all(reply.is_success for reply in await asyncio.gather(*held))
            assert not await daemon.metric("gate_wait_seconds_count", grounds="open")


if __name__ == "__main__":
    main(globals())
