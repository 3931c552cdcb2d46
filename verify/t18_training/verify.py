"""Under a training loop no tier serves the KV of old weights, and a pause or a release breaks nothing."""

import asyncio
import contextlib
import shutil

from harness.clients import tokens
from harness.guarded import guarded_engine, guarded_stack, load_weights
from harness.models import random_model, with_a_bad_tensor
from harness.processes import scratch
from harness.round_trip import DOWN, TO_DISK
from harness.stages import main, until

PROMPT_TOKENS = 640
HAIR_TRIGGER = "--sustained-escalate-fails", 2, "--sustained-escalate-age-s", 0


@contextlib.asynccontextmanager
async def training(engine):
    """Yields other weights, and puts the engine's own back."""
    original = (await engine.call("GET", "/model_info"))["model_path"]
    try:
        yield random_model(seed=1)
    finally:
        await engine.post("/continue_generation", json={})
        await engine.settled()
        await load_weights(engine, original)


async def fill_every_tier(engine):
    prompts = {tier: tokens(PROMPT_TOKENS + 3) for tier in ("hbm", "dram", "disk")}
    answers = {tier: await engine.turn(tier, prompt) for tier, prompt in prompts.items()}
    await engine.move("dram", *DOWN)
    await engine.move("disk", *TO_DISK)
    return prompts, answers


async def check_nothing_old_is_served(engine, prompts, old_answers):
    for tier, prompt in prompts.items():
        answer = await engine.turn(tier, prompt)
        assert answer.hits == {}, f"what was in {tier} came back from {answer.hits}"
        assert not answer.same_as(old_answers[tier]), "the weights did not change"


async def stage_new_weights_find_no_old_kv():
    async with guarded_engine().client() as engine, training(engine) as other:
        prompts, answers = await fill_every_tier(engine)
        epoch = (await engine.state())["epoch"]
        await load_weights(engine, other)
        assert (await engine.state())["epoch"] != epoch and not await engine.units()
        await check_nothing_old_is_served(engine, prompts, answers)

        reference = await engine.turn("disk", prompts["disk"])
        await engine.move("disk", *TO_DISK)
        again = await engine.turn("disk", prompts["disk"])
        assert again.hits == {"disk": PROMPT_TOKENS} and again.same_as(reference)


async def stage_an_update_that_is_flushed_later():
    async with guarded_engine().client() as engine, training(engine) as other:
        prompts, answers = await fill_every_tier(engine)
        await load_weights(engine, other, flush_cache=False)
        assert (await engine.turn("disk", prompts["disk"])).hits == {}
        # The old KV that the caller chose to keep reaches the disk after the update.
        await engine.move("hbm", *TO_DISK)
        await engine.flush()
        await check_nothing_old_is_served(engine, prompts, answers)


async def stage_weights_that_the_trainer_writes_itself():
    async with guarded_engine().client() as engine:
        prompts, _ = await fill_every_tier(engine)
        for route in ("/begin_weight_update", "/end_weight_update"):
            await engine.call("POST", route, {})
        await check_all_miss(engine, prompts)


async def check_all_miss(engine, prompts):
    for tier, prompt in prompts.items():
        assert (await engine.turn(tier, prompt)).hits == {}, tier


async def fail_to_load(engine):
    reply = await engine.post("/update_weights_from_disk", json={"model_path": str(with_a_bad_tensor())})
    assert "Rolled back" in reply.json()["message"], reply.text


async def stage_a_rollback_to_a_rewritten_folder_finds_no_old_kv():
    """SGLang rolls back by reading the folder again, and so ends up with the weights that are in it now."""
    async with guarded_engine().client() as engine, training(engine) as other:
        folder = shutil.copytree(random_model(), scratch() / "model")
        await load_weights(engine, folder)
        prompts, answers = await fill_every_tier(engine)
        shutil.copy(other / "model.safetensors", folder)
        await fail_to_load(engine)
        await check_nothing_old_is_served(engine, prompts, answers)


async def stage_an_attempt_by_any_route_finds_no_old_kv():
    attempts = {
        "/update_weights_from_disk": {"model_path": str(scratch())},
        "/update_weights_from_distributed": {"names": [], "dtypes": [], "shapes": []},
        "/update_weights_from_tensor": {"serialized_named_tensors": [""]},
        "/update_weights_from_ipc": {"zmq_handles": {}},
        "/plugin_weight_update": {"handler": "none"},
        "/weights_checker": {"action": "reset_tensors"},
    }
    async with guarded_engine().client() as engine, training(engine):
        for route, body in attempts.items():
            prompts, _ = await fill_every_tier(engine)
            await engine.post(route, json=body)
            # The last leaves weights with which nothing can be generated.
            assert not await engine.units(), route
            if route != "/weights_checker":
                await check_all_miss(engine, prompts)
                await engine.reset()


async def stage_a_failed_update_beside_a_running_turn_finds_no_old_kv():
    """SGLang then refuses to flush."""
    async with guarded_engine().client() as engine:
        prompts, _ = await fill_every_tier(engine)
        turn = asyncio.create_task(engine.turn("running", tokens(100), 2000))

        async def running():
            return (await engine.state())["ranks"][0]["running"]

        await until(running, "a turn is generating")
        await engine.call("POST", "/pause_generation", {"mode": "in_place"})
        try:
            await fail_to_load(engine)
            assert await engine.units("hbm")
        finally:
            await engine.call("POST", "/continue_generation", {})
        await check_all_miss(engine, prompts)
        assert (await engine.turn("hbm", prompts["hbm"])).hits == {"hbm": PROMPT_TOKENS}
        await turn


async def stage_copies_in_flight_do_not_fail_an_update():
    async with guarded_engine().client() as engine, training(engine) as other:
        prompts = {f"p{number}": tokens(PROMPT_TOKENS + 3) for number in range(5)}
        answers = {name: await engine.turn(name, prompt) for name, prompt in prompts.items()}
        first, *others = await engine.units()
        await engine.call("POST", "/pause_generation", {"mode": "retract"})
        assert (await engine.migrate((first, *TO_DISK)))["applied"]
        await engine.settled()
        assert (await engine.migrate(*((unit, *TO_DISK) for unit in others)))["applied"]
        await load_weights(engine, other)
        await engine.call("POST", "/continue_generation", {})
        await check_nothing_old_is_served(engine, prompts, answers)


async def check_daemon_is_well(daemon):
    """Several more orders and readings get through, where two failures would end the daemon."""
    readings = await daemon.metric("state_read_seconds_count")

    async def has_read_again():
        await daemon.call("PUT", "/aginfer/thresholds", await daemon.call("GET", "/aginfer/thresholds"))
        return await daemon.metric("state_read_seconds_count") >= readings + 3

    await until(has_read_again, "the engine has answered the daemon again")
    assert await daemon.metric("outbound_failures_total") == 0


async def stage_pause_in_each_mode():
    async with guarded_stack(*HAIR_TRIGGER) as (daemon, engine):
        prompt = tokens(300)
        reference = await daemon.turn("running", prompt, 100)

        async def running():
            return (await engine.state())["ranks"][0]["running"] or turn.done()

        for mode in ("in_place", "retract", "abort"):
            turn = asyncio.create_task(daemon.turn("running", prompt, 100))
            await until(running, "a turn is generating")
            await engine.call("POST", "/pause_generation", {"mode": mode})
            try:
                late = asyncio.create_task(daemon.turn("late", prompt))
                await check_daemon_is_well(daemon)
                assert (await daemon.get("/ready")).status_code == 503 and not late.done()
                assert (await engine.get("/health")).is_success, "a liveness probe would restart a paused engine"
            finally:
                await engine.call("POST", "/continue_generation", {})
            assert (await late).ids == reference.ids[:6]
            ids = (await turn).ids
            assert ids[:20] == reference.ids[: len(ids)][:20] and (len(ids) == 100 or mode == "abort")


async def stage_memory_is_released_and_resumed():
    async with guarded_stack(*HAIR_TRIGGER) as (daemon, engine):
        prompt = tokens(PROMPT_TOKENS + 3)
        reference = await daemon.turn("p", prompt)
        await engine.call("POST", "/pause_generation", {"mode": "retract"})
        assert (await engine.migrate(*((unit, *TO_DISK) for unit in await engine.units())))["applied"]
        await engine.call("POST", "/release_memory_occupation", {})
        try:
            waiting = asyncio.create_task(daemon.turn("p", prompt))
            await until(lambda: daemon.is_in_state("p", "reasoning"), "a turn waits in the engine")
            await check_daemon_is_well(daemon)
            assert not waiting.done() and not await engine.units()
        finally:
            await engine.call("POST", "/resume_memory_occupation", {})
            await engine.call("POST", "/continue_generation", {})
        assert (await waiting).same_as(reference)


if __name__ == "__main__":
    main(globals())
