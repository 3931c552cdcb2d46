"""The daemon schedules for an engine that has no plugin."""

import asyncio

from aiohttp import web

from harness.apis import request_body, words
from harness.clients import tokens
from harness.daemons import run_daemon, serving
from harness.engines import HBM_TOKENS
from harness.fake_engine import CHAT, FakeEngine, fake_engine
from harness.overload import HOLDING, SIZE, cold_turn_that_warm_ones_pass, long_turn, overload
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, until
from harness.stock import STOCK, unpatched_sglang
from harness.tenants import ALICE, BOB, CAROL, DAVE, tenants_file
from harness.wire import check_refusal

HOST_TIER = "--enable-hierarchical-cache", "--hicache-ratio", 2, "--hicache-write-policy", "write_back"


async def stage_unpatched_sglang_is_gated_observed_and_recorded():
    async with unpatched_sglang("--enable-cache-report", *HOST_TIER) as (url, _):
        async with run_daemon(url, *STOCK, "--max-wait-s", 10, *HOLDING) as daemon, overload(daemon) as warm:
            async with long_turn(daemon):
                cold = await cold_turn_that_warm_ones_pass(daemon, warm)
            waited_ms = (await cold).headers["x-aginfer-wait-ms"]
            assert (await daemon.call("GET", "/health"))["level"] == "gated"
            assert await daemon.metric("outbound_requests_total") == 0

        path = scratch() / "traffic.jsonl"
        async with run_daemon(url, *STOCK, "--mode", "observe", "--record", path) as daemon:
            sizes = [await daemon.metric("tier_capacity_tokens", tier=tier) for tier in ("hbm", "dram")]
            assert sizes == [HBM_TOKENS, 2 * HBM_TOKENS]
            await daemon.turn("seen", tokens(SIZE))
            await until(lambda: path.read_text().count("\n") == 1, "the turn is recorded")
            assert (await daemon.programs())["seen"]["cached_tokens"] >= SIZE

        async with run_daemon(url, *STOCK, "--classes", tenants_file()) as daemon:
            await until(lambda: daemon.answers("/ready"), "the two have met")
            body, hits = request_body("/generate", words(200), 1), []
            for key in (ALICE, BOB, CAROL, {}, ALICE, DAVE):
                hits.append(
                    (await daemon.post("/generate", json=body, headers=key)).json()["meta_info"]["cached_tokens"]
                )
            assert list(map(bool, hits)) == [False, False, False, False, True, True]
            for route in ("/v1/score", "/v1/embeddings", "/v1/rerank", "/encode", "/v1/audio/transcriptions"):
                check_refusal(await daemon.post(route, json={}, headers=ALICE), route, 403)

        # Told a sixth of the true size, it learns better from hits.
        async with run_daemon(url, *STOCK, "--cache-tokens", HBM_TOKENS // 2) as daemon:
            prompts = {f"p{number}": tokens(SIZE) for number in range(8)}
            for name, prompt in [*prompts.items()] * 3:
                await daemon.turn(name, prompt, 1)
                await asyncio.sleep(0.1)
            (rank,) = (await daemon.call("GET", "/aginfer/state"))["ranks"]
            assert rank["tiers"]["hbm"]["capacity_tokens"] > 0.75 * HBM_TOKENS
            assert await daemon.metric("tier_capacity_tokens") == HBM_TOKENS // 2
    return f"held for {waited_ms} ms"


async def stage_another_server_needs_its_size_and_may_come_and_go():
    async with fake_engine() as engine:
        with Process([*AGINFER, "daemon", "--engine-url", engine.url, "--port", free_port(), *STOCK]) as process:
            await until(lambda: not process.alive, "it exits")
            assert process.popen.returncode == 78 and "pass --cache-tokens" in process.log

    async with run_daemon(engine.url, *STOCK, "--cache-tokens", 5000, healthy=False) as daemon:

        async def is_away():
            return not await daemon.answers("/ready")

        for _ in range(2):
            await until(is_away, "the engine is missed")
            async with engine.up():
                await until(lambda: daemon.answers("/ready"), "the engine is found")
                assert all(program["cached_tokens"] == 0 for program in (await daemon.programs()).values())
                assert (await daemon.post("/v1/chat/completions", json=CHAT)).is_success
                assert (await daemon.call("GET", "/aginfer/overview"))["tiers"].keys() == {"hbm"}
        assert not engine.orders


async def stage_a_hit_on_one_route_does_not_make_silence_on_another_a_miss():
    async with fake_engine() as engine, run_daemon(engine.url, *STOCK, "--cache-tokens", 5000) as daemon:
        silently = engine.generate

        async def answer(request):
            told = {"text": "Hi", "meta_info": {"prompt_tokens": 90, "completion_tokens": 1, "cached_tokens": 80}}
            return web.json_response(told) if request.path == "/generate" else await silently(request)

        engine.generate = answer
        for route in ("/generate", "/v1/chat/completions"):
            await daemon.call("POST", route, request_body(route, "Hello"))
        turns = (await daemon.call("GET", "/aginfer/turns"))["turns"]
        assert {turn["route"]: turn["cached_tokens"] for turn in turns} == {
            "/generate": 80,
            "/v1/chat/completions": None,
        }


async def stage_an_engine_that_comes_back_gated_is_healthy():
    engine = FakeEngine()
    async with run_daemon(engine.url, healthy=False) as daemon:

        async def health(*names):
            report = await daemon.call("GET", "/health")
            return [report[name] for name in names]

        async def has_failed():
            await daemon.post("/v1/chat/completions", json=CHAT)
            return await daemon.metric("outbound_consecutive_failures")

        async def is_well():
            return await health("status", "level", "outbound_oldest_age_ms") == ["ok", "gated", 0]

        assert await health("status", "level", "state", "load") == ["degraded", None, "unknown", None]
        async with engine.up():
            await until(lambda: daemon.answers("/ready"), "the engine is found")
        await until(has_failed, "orders fail")

        async def gated(request):
            info = {"max_total_num_tokens": 5000, "aginfer": {"level": "gated", "reason": "a flag"}}
            bodies = {"/v1/models": {"data": []}, "/server_info": info}
            return web.json_response(bodies.get(request.path), status=200 if request.path in bodies else 404)

        async with serving(gated, engine.port):
            await until(is_well, "the daemon is well")


if __name__ == "__main__":
    main(globals())
