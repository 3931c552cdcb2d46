"""What cannot work stops at start-up with its cause, and a plugin that is not switched on changes nothing."""

import sys
from pathlib import Path

from harness.clients import Client, tokens
from harness.daemons import run_daemon
from harness.engines import shared_engine
from harness.fake_engine import FakeEngine, fake_engine
from harness.models import random_model
from harness.processes import AGINFER, Process, free_port
from harness.stages import main, until

STOCK = [Path(sys.executable).with_name("sglang"), "serve", "--max-total-tokens", 4096, "--model-path"]
CPU = {"SGLANG_PLATFORM": "aginfer_cpu"}
ON = CPU | {"AGINFER_NOTIFY_URL": "http://127.0.0.1:1"}


async def check_refused(command, cause, env=None):
    with Process(command, env) as process:
        await until(lambda: not process.alive, "it gives up", 300)
        assert process.popen.returncode == 78 and cause in process.log and "Traceback" not in process.log


def daemon_for(url, *flags):
    return [*AGINFER, "daemon", "--engine-url", url, "--port", free_port(), *flags]


async def stage_plugin_off_is_stock():
    port, prompt = free_port(), tokens(200)
    url = f"http://127.0.0.1:{port}"
    with Process([*STOCK, random_model(), "--port", port], CPU) as process:
        process.wait_for_url(f"{url}/ready")
        async with Client(url) as stock, shared_engine().client() as patched:
            assert (await stock.turn("p", prompt)).same_as(await patched.turn("p", prompt))
            assert not (await stock.call("GET", "/server_info"))["enable_hierarchical_cache"]
        assert "impl=UnifiedRadixCache" in process.log
        await check_refused(daemon_for(url), "has no aginfer plugin")


async def stage_a_name_that_sglang_has_lost_stops_the_start():
    for module, name in (
        ("managers.scheduler", "Scheduler._should_defer_prefill"),
        ("mem_cache.unified_radix_cache", "UnifiedRadixCache._demote"),
    ):
        script = f"from sglang.srt.{module} import {name.partition('.')[0]}; del {name}"
        script += "; import aginfer_sglang; aginfer_sglang.install()"
        await check_refused([sys.executable, "-c", script], name.partition(".")[2], ON)


async def stage_a_prompt_that_nearly_fills_the_pool_is_served_or_refused():
    async with shared_engine().client() as engine:
        state = await engine.state()
        most = state["ranks"][0]["tiers"]["hbm"]["capacity_tokens"] - 2 * state["page_size"]
        for size in (most + 1, most + 16, most + 26):
            assert (await engine.post("/generate", json={"input_ids": tokens(size)}, timeout=30)).status_code == 400
        assert (await engine.turn("a", tokens(most))).ids


async def stage_no_other_sites_page_can_call_a_keyless_engine():
    async with shared_engine().client() as engine:
        for status, headers in (
            (403, {"origin": "https://site.example", "sec-fetch-site": "cross-site"}),
            (403, {"origin": "http://rebound.example"}),
            (403, {"sec-fetch-site": "cross-site"}),
            (200, {"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"}),
            (200, {"origin": "https://listed.example", "sec-fetch-site": "cross-site", "via": "1.1 aginfer"}),
            (200, {}),
        ):
            assert (await engine.get("/v1/models", headers=headers)).status_code == status, headers


async def stage_bad_settings_are_refused():
    async with fake_engine() as engine:
        await check_refused(daemon_for("localhost:30000"), "is not a URL")
        await check_refused(daemon_for(engine.url), "--max-wait-s", {"AGINFER_MAX_WAIT_S": "nan"})
        await check_refused(daemon_for(engine.url, "--theta-lo", 0.95), "theta_lo < theta_hi")
        await check_refused(daemon_for(engine.url, "--port", engine.port), "cannot listen on")


async def stage_mismatch_at_first_contact_is_refused():
    async with fake_engine() as engine:
        engine.state["protocol"] = 2
        await check_refused(daemon_for(engine.url), "speaks protocol 2")
        engine.control_status = 401
        await check_refused(daemon_for(engine.url), "AGINFER_TOKEN")


async def stage_daemon_may_start_first():
    engine = FakeEngine()
    async with run_daemon(engine.url, "--theta-lo", 0.5, healthy=False) as daemon:
        assert (await daemon.get("/ready")).status_code == (await daemon.get("/aginfer/state")).status_code == 503
        async with engine.up():
            await until(lambda: engine.thresholds["theta_lo"] == 0.5, "the engine is sent the thresholds")
            assert await daemon.call("GET", "/aginfer/state") == engine.state


if __name__ == "__main__":
    main(globals())
