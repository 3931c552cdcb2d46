"""A restarted engine reads the disk pages that it would have computed, and no others.

Each restart is an engine start, so pytest runs these stages only when VERIFY_ALL_ENGINES is set.
"""

import contextlib
import json
import os
import stat

from harness import adapters
from harness.clients import tokens
from harness.engines import own_engine
from harness.guarded import KEY, GuardedEngine
from harness.models import with_a_bad_tensor
from harness.processes import scratch
from harness.round_trip import TO_DISK
from harness.stages import main, only_with_all_engines

PROMPT = tokens(1000, seed=0)
ON_DISK = {"disk": 992}
OTHER_THETA = {"rope_type": "default", "rope_theta": 500_000.0}
YARN = {"rope_type": "yarn", "rope_theta": 10_000.0, "factor": 4.0, "original_max_position_embeddings": 2048}


@contextlib.asynccontextmanager
async def engine_on(folder, *flags):
    """Each has new ports and a new seed, and the usual umask."""
    umask = os.umask(0o022)
    try:
        with own_engine(*flags, "--admin-api-key", KEY, disk_dir=folder) as own:
            async with GuardedEngine(**vars(own)).client() as engine:
                yield engine
    finally:
        os.umask(umask)


async def put_on_disk(engine, program, **fields):
    answer = await engine.turn(program, PROMPT, **fields)
    await engine.move(program, *TO_DISK)
    return answer


async def check_is_computed_anew(engine, old, **fields):
    answer = await engine.turn(None, PROMPT, **fields)
    assert answer.hits == {} and not answer.same_as(old), answer
    assert answer.same_as(await engine.turn(None, PROMPT, cache_salt="nothing is cached under this", **fields))


def with_rope(parameters):
    return "--json-model-override-args", json.dumps({"rope_parameters": parameters})


def modes(folder):
    return stat.S_IMODE(folder.stat().st_mode), {stat.S_IMODE(page.stat().st_mode) for page in folder.iterdir()}


async def stage_same_settings_hit_and_another_rope_theta_misses():
    only_with_all_engines()
    folder = scratch() / "kv"
    async with engine_on(folder) as engine:
        first = await put_on_disk(engine, "a")
    assert modes(folder) == (0o700, {0o600})
    # As the first release left them.
    folder.chmod(0o755)
    for page in folder.glob("*.bin"):
        page.chmod(0o644)

    async with engine_on(folder, "--hicache-ratio", 3, "--max-total-tokens", 2048, "--log-level", "warning") as engine:
        again = await engine.turn("a", PROMPT)
        assert again.hits == ON_DISK and again.same_as(first)
        assert (await engine.turn("b", PROMPT, cache_salt="another tenant")).hits == {}
    assert modes(folder) == (0o700, {0o600})

    async with engine_on(folder, *with_rope(OTHER_THETA)) as engine:
        await check_is_computed_anew(engine, first)


async def stage_a_restart_after_a_failed_update_misses():
    only_with_all_engines()
    folder = scratch()
    async with engine_on(folder) as engine:
        await put_on_disk(engine, "a")
        reply = await engine.post("/update_weights_from_disk", json={"model_path": str(with_a_bad_tensor())})
        assert not reply.json()["success"]
        await put_on_disk(engine, "a")
    async with engine_on(folder) as engine:
        assert (await engine.turn("a", PROMPT)).hits == {}


async def stage_yarn_and_dummy_weights_miss():
    only_with_all_engines()
    folder, dummy = scratch(), ("--load-format", "dummy")
    async with engine_on(folder) as engine:
        first = await put_on_disk(engine, "a")
    for flags in (with_rope(YARN), dummy):
        async with engine_on(folder, *flags) as engine:
            await check_is_computed_anew(engine, first)
            last = await put_on_disk(engine, "a")
    async with engine_on(folder, *dummy) as engine:
        again = await engine.turn("a", PROMPT)
        assert again.hits == ON_DISK and again.same_as(last)


async def stage_retrained_adapters_miss():
    only_with_all_engines()
    folder, given, late = scratch(), adapters.train_adapter(scratch(), 1), adapters.train_adapter(scratch(), 2)
    flags = "--enable-lora", "--lora-paths", f"given={given}"
    load_late = "POST", "/load_lora_adapter", {"lora_name": "late", "lora_path": str(late)}
    async with engine_on(folder, *flags) as engine:
        first = await put_on_disk(engine, "a", lora_path="given")
        await check_is_computed_anew(engine, first)
        await engine.call(*load_late)
        first_late = await put_on_disk(engine, "b", lora_path="late")
        await engine.call("POST", "/unload_lora_adapter", {"lora_name": "late"})
        adapters.train_adapter(late, 3)
        await engine.call(*load_late)
        await check_is_computed_anew(engine, first_late, lora_path="late")

    async with engine_on(folder, *flags) as engine:
        again = await engine.turn("a", PROMPT, lora_path="given")
        assert again.hits == ON_DISK and again.same_as(first)
        await engine.call(*load_late)
        await check_is_computed_anew(engine, first_late, lora_path="late")

    adapters.train_adapter(given, 4)
    async with engine_on(folder, *flags) as engine:
        await check_is_computed_anew(engine, first, lora_path="given")


if __name__ == "__main__":
    main(globals())
