"""What cannot work stops at start-up with its cause, and a plugin that is not switched on changes nothing."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.clients import Client, tokens
from harness.daemons import run_daemon
from harness.engines import shared_engine
from harness.fake_engine import FakeEngine, fake_engine
from harness.models import configuration_only, random_model
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, until

STOCK = [Path(sys.executable).with_name("sglang"), "serve", "--max-total-tokens", 4096, "--model-path"]
CPU = {"SGLANG_PLATFORM": "aginfer_cpu"}
ON = CPU | {"AGINFER_NOTIFY_URL": "http://127.0.0.1:1"}
ALL_SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 128}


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


async def stage_untested_sglang_is_refused():
    info = scratch() / "sglang-9.9.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang\nVersion: 9.9\n")
    await check_refused([*STOCK, random_model()], "SGLang 9.9 is installed", ON | {"PYTHONPATH": str(info.parent)})


async def stage_unsupported_models_and_modes_are_refused_by_name():
    llama, sliding = configuration_only("llama", "LlamaForCausalLM"), ("gemma2", "Gemma2ForCausalLM")
    cases = {
        "MLA models": [configuration_only("deepseek_v3", "DeepseekV3ForCausalLM")],
        "state-space": [configuration_only("falcon_h1", "FalconH1ForCausalLM")],
        "linear-attention": [configuration_only("qwen3_next", "Qwen3NextForCausalLM")],
        "a disk tier under a sliding-window": [configuration_only(*sliding), "--hicache-storage-backend", "file"],
        "no full-attention layer": [
            configuration_only("granite", "GraniteSWAForCausalLM", num_hidden_layers=1, **ALL_SLIDING)
        ],
        "remove --disable-radix-cache": [llama, "--disable-radix-cache"],
        "FP8": [llama, "--kv-cache-dtype", "fp8_e4m3"],
        "speculative decoding": [llama, "--speculative-algorithm", "NGRAM"],
        "pipeline parallelism": [llama, "--pp-size", 2],
        "prefill-decode disaggregation": [llama, "--disaggregation-mode", "prefill"],
    }
    results, commands = scratch() / "results", json.dumps([list(map(str, flags)) for flags in cases.values()])
    with Process([sys.executable, Path(__file__).with_name("launch_each.py"), commands, results], ON) as process:
        await until(lambda: not process.alive, "each gives up", 300)
        for cause, (status, log) in zip(cases, json.loads(results.read_text()), strict=True):
            messages = [line for line in log.splitlines() if line.startswith("aginfer: ")]
            assert status == 78 and len(messages) == 1 and cause in messages[0] and "Traceback" not in log, log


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
