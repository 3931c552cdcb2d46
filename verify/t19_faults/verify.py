"""Through faults, every request ends in the right answer or a clear error, and nothing is left over.

VERIFY_FAULTS sets how many the seeded run has, and VERIFY_SEED its seed. By default each kind comes once.
"""

import asyncio
import os
import random

import httpx
import pytest
from aiohttp import web

from harness.agents import Agents
from harness.apis import request_body
from harness.clients import tokens
from harness.daemons import run_daemon, webhook_sink
from harness.engines import HBM_TOKENS
from harness.fake_engine import CHAT, fake_engine
from harness.faults import DAMAGES, QUICK_FAULTS, engine_restarted, unwritable
from harness.guarded import DISK_BYTES, guarded_engine, load_weights, served_model
from harness.holding import busy_stack, hold
from harness.models import random_model
from harness.processes import scratch
from harness.rig import fault_rig
from harness.round_trip import TO_DISK, check_accounts
from harness.stages import main, only_when_slow, only_with_all_engines, until
from harness.tenants import ALICE, BOB
from harness.wire import connection, message

SEED = int(os.environ.get("VERIFY_SEED", 0))
FAULTS = int(os.environ.get("VERIFY_FAULTS", len(QUICK_FAULTS)))
FAULTS_PER_ENGINE_RESTART = 100
PROMPT_TOKENS = 640
Q8_ERROR = 0.25
"""In logprobs. Another agent's KV moves them by over 2."""


async def check_nothing_is_left(rig):
    daemon, engine = rig.daemon, rig.engine
    await daemon.settled()
    await engine.settled()
    check_accounts(await engine.state())
    assert all(program["state"] == "acting" for program in (await daemon.programs()).values())

    async def all_is_released():
        for name in await daemon.programs():
            await daemon.delete(f"/aginfer/programs/{name}")
        state, health = await engine.state(), await daemon.call("GET", "/health")
        return not state["paused"] and not state["ranks"][0]["units"] and health["status"] == "ok"

    await until(all_is_released, "the engine holds nothing for any program")


async def check_keys_are_apart(rig, alices_response):
    """The agents of both keys have one system prompt, and yet no KV in common."""
    for unit in await rig.engine.units():
        assert len({owner.split()[0].partition("~")[2] for owner in unit["programs"]} - {""}) <= 1, unit
    assert (await rig.daemon.get(f"/v1/responses/{alices_response}", headers=BOB)).status_code == 404


async def run_seeded_faults(codec, agents):
    rng = random.Random(SEED)
    faults = [*QUICK_FAULTS, *[engine_restarted] * (FAULTS // FAULTS_PER_ENGINE_RESTART)]
    faults += rng.choices(QUICK_FAULTS, k=max(0, FAULTS - len(faults)))
    rng.shuffle(faults)
    async with fault_rig(codec) as rig:
        await agents.learn_answers(rig.engine)
        body = request_body("/v1/responses", "Hi") | await served_model(rig.daemon, ALICE)
        stored = (await rig.daemon.post("/v1/responses", json=body, headers=ALICE)).raise_for_status()
        async with agents.running(rig.daemon):
            await agents.are_served(24)
            for number, fault in enumerate(faults):
                try:
                    await fault(rig, agents, random.Random(f"{SEED}-{number}"))
                    await agents.are_served()
                    await check_keys_are_apart(rig, stored.json()["id"])
                except Exception as error:
                    error.add_note(f"at fault {number} of seed {SEED}: {fault.__name__}")
                    raise
        await check_nothing_is_left(rig)
    return f"{len(faults)} faults; requests: {dict(agents.endings)}"


async def stage_seeded_faults_under_load():
    return await run_seeded_faults("none", Agents(SEED, keys=(ALICE, BOB)))


async def stage_seeded_faults_with_coded_pages():
    only_with_all_engines()
    agents = Agents(SEED, coding_error=Q8_ERROR, keys=(ALICE, BOB))
    findings = await run_seeded_faults("q8", agents)
    guarded_engine("q8").process.kill()
    assert agents.largest_error > Q8_ERROR / 100, "no coded page was used"
    return f"{findings}; logprobs moved by {agents.largest_error:.3f} at most"


async def stage_a_restarted_daemon_keeps_programs_warm():
    prompt = tokens(PROMPT_TOKENS + 3)
    async with fault_rig() as rig:
        daemon, engine = rig.daemon, rig.engine
        await daemon.turn("warm", prompt)
        # The old daemon's last word is to evict this program first.
        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        await daemon.settled()
        stamp = (await engine.state())["max_stamp"] + 10**6
        await engine.hint({"warm": -1.0}, ttl_s=600, stamp=stamp)
        await rig.kill_and_restart_daemon()

        await engine.until_hinted(after=stamp)
        for _ in range(7):
            await engine.turn(None, tokens(HBM_TOKENS // 2), 1)
        answer = await daemon.turn("warm", prompt)
        assert answer.cached == PROMPT_TOKENS and "disk" not in answer.hits
        assert await daemon.metric("gate_wait_seconds_count", grounds="warm") == 1


async def stage_the_gate_opens_without_state():
    impatient = scratch()
    (impatient / "sitecustomize.py").write_text("from aginfer.scheduler import loop\nloop.STALE_AFTER_S = 3.0")
    async with busy_stack(env={"PYTHONPATH": str(impatient)}) as (daemon, engine):
        sound = dict(engine.state)
        troubles = {
            "missing": lambda: setattr(engine, "control_status", 500),
            "senseless": lambda: engine.state.update(ranks=[]),
            "stale": engine.awake.clear,
        }
        for name, start in troubles.items():
            request, relayed = await hold(daemon, "/generate", name), len(engine.requests)
            start()
            await until(lambda relayed=relayed: len(engine.requests) > relayed, f"the gate opens on {name} state")
            engine.control_status, engine.state = 200, dict(sound)
            engine.awake.set()
            assert (await request).is_success
            await until(lambda: daemon.answers("/ready"), "the state is back")
        assert await daemon.metric("gate_wait_seconds_count", grounds="open") == len(troubles)


async def stage_a_damaged_page_is_a_miss_and_is_replaced():
    guarded = guarded_engine()
    async with guarded.client() as engine:
        for damage in DAMAGES:
            prompt, before = tokens(PROMPT_TOKENS + 3), set(guarded.disk_dir.glob("*.bin"))
            reference = await engine.turn("p", prompt)
            await engine.move("p", *TO_DISK)
            damage(min(set(guarded.disk_dir.glob("*.bin")) - before))
            answer = await engine.turn("p", prompt)
            assert answer.cached < PROMPT_TOKENS and answer.same_as(reference), damage.__name__
            await engine.move("p", *TO_DISK)
            answer = await engine.turn("p", prompt)
            assert answer.hits == {"disk": PROMPT_TOKENS} and answer.same_as(reference), damage.__name__


async def stage_a_full_disk_loses_no_answer():
    guarded = guarded_engine()
    async with guarded.client() as engine, webhook_sink(guarded.daemon_port) as events:
        # An earlier stage may have taken the folder away in mid-write.
        stranded = set(guarded.disk_dir.glob(".*.tmp"))
        prompt = tokens(PROMPT_TOKENS + 3)
        reference = await engine.turn("p", prompt)
        with unwritable(guarded.disk_dir):
            await engine.move("p", *TO_DISK)
        await until(lambda: any(event.get("reason") == "copy_failed" for event in events), "the failure is reported")
        assert await engine.resident("p") == PROMPT_TOKENS

        async def has_recovered():
            return not (await engine.state())["ranks"][0].get("disk_fault")

        # Until then the store writes and deletes a probe, and may be counting its folder again.
        await until(has_recovered, "the disk tier is in use again")
        await engine.move("p", *TO_DISK)
        for _ in range(5):
            await engine.turn("filler", tokens(HBM_TOKENS // 2), 1)
            await engine.move("filler", *TO_DISK)
        assert sum(page.stat().st_size for page in set(guarded.disk_dir.iterdir()) - stranded) <= DISK_BYTES
        answer = await engine.turn("p", prompt)
        assert answer.cached == 0 and answer.same_as(reference)


async def stage_a_reader_that_never_reads_is_dropped():
    only_when_slow()

    async def flood(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        for _ in range(1000):
            await reply.write(b": %s\n\n" % bytes(1 << 16))
        return reply

    async with fake_engine() as engine, run_daemon(engine.url) as daemon, connection(daemon) as (_, writer):
        engine.generate = flood
        writer.write(message(b"/generate", CHAT | {"program_id": "p"}))
        await until(lambda: daemon.is_in_state("p", "reasoning"), "its reply has begun")
        await until(lambda: daemon.is_in_state("p", "acting"), "it is dropped", 300)
        assert await daemon.metric("turns_total", outcome="unserved") == 1


async def stage_engine_restart_after_a_weight_update():
    """It comes back on its first weights, to a disk that holds the KV of others for the agents' very prompts."""
    agents = Agents(SEED)
    async with fault_rig() as rig:
        daemon, engine = rig.daemon, rig.engine
        await agents.learn_answers(engine)
        await load_weights(engine, random_model(seed=1))
        poisoned = list(agents.prompts)[:4]
        for name in poisoned:
            await engine.turn("trained", agents.prompts[name])
            await engine.move("trained", *TO_DISK)

        unstreamed = asyncio.create_task(daemon.post("/generate", json=agents.body(poisoned[0], False, 3000)))
        await until(lambda: daemon.is_in_state(poisoned[0], "reasoning"), "a turn is in the engine")
        async with daemon.stream("POST", "/generate", json=agents.body(poisoned[0], True, 3000)) as streamed:
            rig.guarded.relaunch()
            with pytest.raises(httpx.RemoteProtocolError):
                await streamed.aread()
        assert (await unstreamed).status_code == 502

        async with agents.running(daemon):
            await rig.engine_is_back()
            await agents.are_served()
        assert [await agents.ask(daemon, name, False) for name in poisoned] == ["right"] * len(poisoned)
        await check_nothing_is_left(rig)
    rig.guarded.process.kill()
    return f"requests: {dict(agents.endings)}"


if __name__ == "__main__":
    main(globals())
