"""`aginfer plan` as a user runs it: from a config, and from a running daemon with its recording."""

import asyncio
import json
import shlex
import sys
import unittest
from pathlib import Path

import msgspec
import pytest
from aiohttp import web

from aginfer.protocol import Work
from harness.daemons import DaemonClient, run_daemon
from harness.fake_engine import CHAT, fake_engine
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, until
from harness.stand_in import folder_with_stand_in
from t38_plan.sizes import PUBLIC_CONFIGS, check_sizes

WITH_THE_BASE_INSTALL = """
import sys
import unittest
sys.modules.update(dict.fromkeys(["torch", "transformers", "sglang", "numpy", "matplotlib", "huggingface_hub"]))
from aginfer.cli import main
main()
"""
RECORDING = Path(__file__).parents[2] / "tests" / "samples" / "recording-v1.jsonl"
CONFIG = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}


async def plan(*flags, env=None):
    with Process([sys.executable, "-c", WITH_THE_BASE_INSTALL, "plan", *flags], env) as process:
        await asyncio.to_thread(process.popen.wait)
    return process.popen.returncode, process.log


async def plan_json(*flags, env=None):
    status, output = await plan("--json", *flags, env=env)
    assert status == 0, output
    return json.loads(output)


async def stage_each_kind_of_model_has_the_sizes_that_sglang_gives_it():
    return check_sizes(of_public_models=False)


async def stage_public_models_have_the_sizes_that_sglang_gives_them():
    if not PUBLIC_CONFIGS.exists():
        raise unittest.SkipTest(f"there is no {PUBLIC_CONFIGS}")
    return check_sizes(of_public_models=True)


async def stage_serve_starts_with_the_printed_command():
    model, port = scratch() / "my model", free_port()
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    flags = "--model", model, "--gpu", "L40S", "--ram-gb", 13, "--disk-gb", 100, "--target-wait-s", 90
    flags += "--min-tokens-per-s", 2, "--kv-cache-dtype", "bfloat16", "--disk-write-gb-per-day", "unlimited"
    status, output = await plan(*flags, env={"TTY_COMPATIBLE": "1", "TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "200"})
    assert status == 0 and "Simulating" in output and "131,072 bytes a token" in output, output
    assert all(
        words in output for words in ("Estimate: ", "with aginfer", "An agent's", "q6 codec", "written a day")
    ), output

    found = await plan_json(*flags)
    assert output.splitlines()[-1].strip() == found["command" if found["advice"] == "aginfer" else "stock_command"]
    _, serve, *words = shlex.split(next(setup["command"] for setup in found["setups"] if setup["name"] == "disk"))
    here = "--device", "cpu", "--port", port, "--engine-port", free_port(), "--disk-dir", scratch()
    with Process([*AGINFER, serve, *here, *words], {"AGINFER_TOKEN": "t"}, folder_with_stand_in()) as process:
        async with DaemonClient(f"http://127.0.0.1:{port}", headers={"x-aginfer-token": "t"}) as daemon:
            daemon.process = process
            await until(lambda: daemon.answers("/ready"), "the pair is ready", 120)
            assert (await daemon.call("GET", "/aginfer/sizing"))["target_wait_s"] == 90
        process.popen.terminate()
        await until(lambda: not process.alive, "it exits")


async def stage_a_managed_daemon_gives_sizes_and_fitted_costs():
    prefill, decode, env = Work(), Work(), {"AGINFER_TOKEN": "secret"}
    prefill.add([(0, 4000)], seconds=80.0)
    decode.add([(4000, 4100)], seconds=30.0, steps=100)
    async with fake_engine() as engine:
        engine.state["ranks"][0] |= msgspec.to_builtins({"prefill": prefill, "decode": decode})
        async with run_daemon(engine.url, env=env) as daemon:

            async def is_fitted():
                return (await daemon.call("GET", "/aginfer/sizing"))["knows_decode"]

            await until(is_fitted, "the daemon has fitted its costs")
            status, output = await plan("--url", daemon.base_url)
            assert status == 1 and "Set AGINFER_TOKEN" in output
            found = await plan_json("--url", daemon.base_url, "--trace", RECORDING, "--min-tokens-per-s", 1, env=env)

    costs = found["costs"]
    assert (found["level"], found["kv_bytes_per_token"]) == ("managed", 512) and found["agents"] > 0
    assert found["tier_tokens"] == {"hbm": 4096, "dram": 8192, "disk": 0}
    assert costs["prefill_source"] == costs["decode_source"] == "fitted"
    prefill_s = costs["prefill_base_s"] + 4000 * costs["prefill_token_s"] + 4000**2 * costs["prefill_square_s"]
    assert prefill_s == pytest.approx(80.0, rel=0.05)


async def stage_a_stock_server_is_planned_from_its_recording():
    path = scratch() / "traffic.jsonl"
    flags = "--engine-kind", "stock", "--cache-tokens", 8000, "--mode", "observe", "--record", path
    async with fake_engine() as engine, run_daemon(engine.url, *flags) as daemon:
        reply = engine.generate

        async def reply_with_hits(request):
            body = json.loads((await reply(request)).body)
            body["usage"]["prompt_tokens_details"] = {"cached_tokens": max(0, body["usage"]["prompt_tokens"] - 1020)}
            return web.json_response(body)

        async def converse(name):
            for turns in range(1, 5):
                chat = CHAT | {"messages": [{"role": "user", "content": name * 4000}] * turns}
                await daemon.post("/v1/chat/completions", json=chat, headers={"x-aginfer-program": name})

        engine.generate = reply_with_hits
        await asyncio.gather(*map(converse, "abc"))
        await until(lambda: path.read_text().count("\n") == 12, "the turns are recorded")
        found = await plan_json(
            "--url", daemon.base_url, "--trace", path, "--target-wait-s", 2, "--min-tokens-per-s", 0.1
        )

    assert (found["level"], found["tier_tokens"]["hbm"]) == ("gated", 8000) and found["agents"] > 0
    assert (found["workload"]["source"], found["workload"]["programs"]) == (path.name, 3)
    assert found["costs"]["decode_source"] == "scaled"
    assert [setup["name"] for setup in found["setups"] if setup["why_not"]][:2] == ["codec", "disk"]
    status, output = await plan("--url", daemon.base_url)
    assert status == 1 and "Cannot reach a daemon" in output


if __name__ == "__main__":
    main(globals())
