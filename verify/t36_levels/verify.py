"""Whatever SGLang serves gets the best level that is safe, and the level is told with its reason."""

import json
import sys
from pathlib import Path

from harness.clients import Client, tokens
from harness.daemons import DaemonClient, run_daemon, stack
from harness.engines import HBM_TOKENS, NO_DISK, in_place_of_shared, own_engine
from harness.models import configuration_only, random_model
from harness.processes import AGINFER, Process, free_port, scratch
from harness.round_trip import DOWN
from harness.stages import main, only_with_all_engines, run_stages, until

ON = {"SGLANG_PLATFORM": "aginfer_cpu", "AGINFER_NOTIFY_URL": "http://127.0.0.1:1"}
FP8 = "--kv-cache-dtype", "fp8_e4m3"
MTP = "--speculative-algorithm", "EAGLE", "--speculative-num-steps", 3, "--speculative-eagle-topk", 1
MTP += "--speculative-num-draft-tokens", 4
HICACHE = "--enable-hierarchical-cache", "--hicache-write-policy", "write_back"
WORKERS = "--tokenizer-worker-num", 4
COMPRESSED = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "sliding_window": 128, "index_head_dim": 128}
TP8 = "--tp-size", 8


def recipes():
    """The kinds of model and flags that agents are served with, each with its level and a word of the reason."""
    llama = configuration_only("llama", "LlamaForCausalLM")
    mla = configuration_only("deepseek_v3", "DeepseekV3ForCausalLM", num_nextn_predict_layers=1)
    sparse = configuration_only("glm_moe_dsa", "GlmMoeDsaForCausalLM", index_topk=2048, num_nextn_predict_layers=1)
    compressed = configuration_only("deepseek_v4", "DeepseekV4ForCausalLM", **COMPRESSED)
    linear = configuration_only("qwen3_next", "Qwen3NextForCausalLM")
    all_sliding = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 128}
    return [
        ([llama], "managed", "attention"),
        ([llama, *FP8, *WORKERS], "managed", "attention"),
        ([llama, "--speculative-algorithm", "NGRAM", "--speculative-ngram-max-bfs-breadth", 1], "managed", "attention"),
        ([mla, *TP8, *FP8, *MTP, *HICACHE, *WORKERS], "managed", "latent, draft"),
        ([linear, *FP8, *MTP, *HICACHE], "managed", "state"),
        ([configuration_only("gemma2", "Gemma2ForCausalLM")], "managed", "window"),
        ([sparse, *TP8, *FP8, *MTP, *HICACHE], "managed", "indexer"),
        ([linear, *FP8, "--hicache-write-policy", "write_through"], "hinted", "--hicache-write-policy"),
        ([mla, "--hicache-storage-backend", "mooncake"], "hinted", "storage backend"),
        ([llama, "--kv-cache-dtype", "nvfp4"], "hinted", "nvfp4"),
        ([compressed, *TP8, *FP8, *MTP, *HICACHE], "gated", "compressed"),
        ([mla, *TP8, *FP8, *MTP, "--attn-dp-size", 8], "gated", "data-parallel attention"),
        ([mla, *FP8, "--disaggregation-mode", "prefill"], "gated", "disaggregation"),
        ([llama, "--pp-size", 2], "gated", "pipeline"),
        ([llama, "--disable-radix-cache"], "gated", "disabled prefix cache"),
        ([configuration_only("granite", "GraniteSWAForCausalLM", **all_sliding)], "gated", "no full-attention layer"),
    ]


async def stage_the_level_is_foreseen_without_weights():
    cases, results = recipes(), scratch() / "results"
    commands = json.dumps([list(map(str, flags)) for flags, _, _ in cases])
    with Process([sys.executable, Path(__file__).with_name("predict_each.py"), commands, results], ON) as process:
        await until(lambda: not process.alive, "each is predicted", 300)
        predictions = json.loads(results.read_text())
    for (flags, level, cause), prediction in zip(cases, predictions, strict=True):
        support = prediction["support"]
        assert support["level"] == level and cause in support["reason"], (flags, prediction)
        # Some kinds need a GPU to start at all, and sparse attention is the one of them that is managed.
        assert level != "managed" or cause == "indexer" or not prediction["refusal"], (flags, prediction)
        assert not prediction["unmet"]


def serve(*flags, env=None):
    port = free_port()
    options = ["--device", "cpu", "--model", random_model(), "--port", port, "--engine-port", free_port()]
    command = [*AGINFER, "serve", *options, "--disk-dir", scratch(), *flags]
    return Process(command, {"AGINFER_TOKEN": "token"} | (env or {})), f"http://127.0.0.1:{port}"


async def check_is_served_gated(process, url, cause):
    process.wait_for_url(f"{url}/ready")
    async with DaemonClient(url, headers={"x-aginfer-token": "token"}) as daemon:
        health, overview = await daemon.call("GET", "/health"), await daemon.call("GET", "/aginfer/overview")
        assert health["level"] == overview["level"] == "gated" and health["status"] == "ok"
        assert cause in health["level_reason"] and f"the level is gated: {health['level_reason']}" in process.log
        assert [(await daemon.turn("a", tokens(323, "a"))).cached for _ in range(2)] == [0, 320]
        assert await daemon.metric("outbound_requests_total") == 0


async def check_is_refused(process, cause):
    await until(lambda: not process.alive, "it gives up", 300)
    assert process.popen.returncode == 78 and cause in process.log and "Traceback" not in process.log
    assert "Load weight" not in process.log


def another_sglang():
    (info := scratch() / "sglang-9.9.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang\nVersion: 9.9\n")
    return {"PYTHONPATH": str(info.parent)}


async def stage_a_level_that_is_too_low_can_be_an_error():
    with serve("--require-level", "managed", "--", "--hicache-write-policy", "write_through")[0] as process:
        await check_is_refused(process, "this engine can only be hinted: a host tier that copies all of HBM")
    with serve("--require-level", "hinted", env=another_sglang())[0] as process:
        await check_is_refused(process, "this engine can only be gated: SGLang 9.9 is installed")


async def stage_a_disk_that_the_level_lacks_is_an_error():
    with serve("--disk-gb", 1, "--", "--enable-session-radix-cache")[0] as process:
        await check_is_refused(process, "no disk tier, since this engine can only be gated: the session cache")


async def stage_serve_falls_back_to_the_gate():
    only_with_all_engines()
    process, url = serve("--", "--max-total-tokens", HBM_TOKENS, "--enable-session-radix-cache")
    with process:
        await check_is_served_gated(process, url, "the session cache")
        assert "disk pages are named" not in process.log


async def stage_another_sglang_is_gated():
    only_with_all_engines()
    process, url = serve("--", "--max-total-tokens", HBM_TOKENS, env=another_sglang())
    with process:
        await check_is_served_gated(process, url, "SGLang 9.9 is installed")


async def stage_no_default_of_the_plugins_stops_sglang():
    """It takes no host tier without a prefix cache."""
    only_with_all_engines()
    with own_engine("--disable-radix-cache", env=NO_DISK) as own:
        async with run_daemon(own.url) as daemon, Client(own.url) as engine:
            assert (await daemon.turn("a", tokens(100))).ids
            assert (await daemon.call("GET", "/health"))["level"] == "gated"
            assert (await engine.get("/aginfer/state")).status_code == 404
        with Process([*AGINFER, "doctor", "--engine-url", own.url]) as doctor:
            await until(lambda: not doctor.alive, "the doctor is done")
            assert doctor.popen.returncode == 0 and "gated: " in doctor.log


async def stage_a_hinted_engine_takes_hints_and_no_migrations():
    only_with_all_engines()
    with in_place_of_shared("--hicache-write-policy", "write_through", env=NO_DISK) as own:
        await run_stages("t03_hints/verify.py", "without_hints_lru_evicts", "hint_keeps_a_program_in_hbm")
        async with own.client() as engine:
            await engine.turn("a", tokens(323))
            await engine.settled()
            reply = await engine.migrate(*((unit, *DOWN) for unit in await engine.units("a")))
            assert {skip["reason"] for skip in reply["skipped"]} == {"no_such_tier"} and not reply["applied"]
        async with stack(own) as (daemon, engine):
            prompts = {f"p{number}": tokens(HBM_TOKENS // 8 + 3) for number in range(12)}
            answers = {name: await daemon.turn(name, prompt) for name, prompt in prompts.items()}
            for name, prompt in prompts.items():
                again = await daemon.turn(name, prompt)
                assert again.cached == HBM_TOKENS // 8 and again.same_as(answers[name])
            assert (await daemon.call("GET", "/health"))["level"] == "hinted"
            await until(lambda: daemon.metric("outbound_requests_total", endpoint="hints"), "hints have been sent")
            assert await daemon.metric("outbound_requests_total", endpoint="migrate") == 0


if __name__ == "__main__":
    main(globals())
