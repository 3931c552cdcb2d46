"""`aginfer doctor`, and the checks that `serve` starts with, on faults that are really there."""

import asyncio
import importlib.metadata
import os
import re
import socket
import subprocess
import sys
from unittest import mock

from aiohttp import web

from aginfer.cli.doctor.runtime import check_kernel
from harness.daemons import serving
from harness.engines import shared_engine
from harness.fake_engine import fake_engine
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main

COMPILE_FOR_A_GPU = """
import triton
from triton.backends.compiler import GPUTarget
from aginfer.cli.doctor.kernel import double

types = {"source": "*fp32", "target": "*fp32", "size": "constexpr"}
triton.compile(triton.compiler.ASTSource(double, types, {"size": 128}), GPUTarget("cuda", 90, 32))
"""


async def run(command, env=None):
    with Process(command, env) as process:
        return await asyncio.to_thread(process.popen.wait, 300), process.log


async def aginfer(command, *flags, **env):
    own = ["--device", "cpu", "--port", free_port(), "--engine-port", free_port()]
    status, output = await run([*AGINFER, command, *own, *flags], {"SGLANG_CACHE_DIR": str(scratch())} | env)
    assert "Traceback" not in output, output
    return status, output


def broken_torch():
    """A folder for PYTHONPATH, with a torch that is too old and does not load."""
    folder = scratch()
    (folder / "torch.py").write_text("raise ImportError('libcudart.so.12: cannot open shared object file')")
    (folder / "torch-2.1.0.dist-info").mkdir()
    (folder / "torch-2.1.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.1.0\n")
    return str(folder)


async def stage_sound_machine_passes():
    status, output = await aginfer("doctor")
    assert status == 0 and "load together" in output and "FAIL" not in output, output


async def stage_each_fault_is_named_with_its_fix():
    (file := scratch() / "file").touch()
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        port = taken.getsockname()[1]
        status, output = await aginfer(
            "doctor",
            *("--port", port, "--disk-gb", 1, "--", "--hicache-size", 100_000),
            TRITON_CACHE_DIR="",
            TORCHINDUCTOR_CACHE_DIR=str(file / "inductor"),
            PYTHONPATH=broken_torch(),
            PATH="",
        )
    assert status == 78
    for cause, fix in (
        (f"cannot listen on 127.0.0.1:{port}", "--port"),
        ("TRITON_CACHE_DIR is set but empty", "unset TRITON_CACHE_DIR"),
        ("inductor, which cannot be written", "unset TORCHINDUCTOR_CACHE_DIR"),
        (f"torchvision {importlib.metadata.version('torchvision')} needs torch", "pip install 'torch"),
        ("do not load: ImportError: libcudart", "reinstall"),
        ("the disk tier needs g++", "apt-get install g++"),
        ("the DRAM tier needs 100000 GB", "free some memory"),
    ):
        assert re.search(f"FAIL .*{re.escape(cause)}.*\n +Fix: .*{re.escape(fix)}", output), f"{cause}:\n{output}"


async def stage_gpu_that_torch_cannot_see():
    status, output = await aginfer("doctor", "--device", "gpu", CUDA_VISIBLE_DEVICES="")
    assert status == 78 and re.search("FAIL gpu .*(sees no GPU|without CUDA)", output), output


async def stage_fix_for_a_corrupt_triton_cache_works():
    """Triton compiles for a GPU without one, so the cache and its failure are both real."""
    cache = scratch()
    env, compile_kernel = {"TRITON_CACHE_DIR": str(cache)}, [sys.executable, "-c", COMPILE_FOR_A_GPU]
    # The broken torch only cuts the slow checks short.
    doctor_env = env | {"PYTHONPATH": broken_torch()}
    assert (await run(compile_kernel, env))[0] == 0
    assert "no damage in the Triton cache" in (await aginfer("doctor", **doctor_env))[1]

    next(cache.glob("*/double.json")).write_bytes(b"")
    status, output = await run(compile_kernel, env)
    assert status and "JSONDecodeError" in output
    _, output = await aginfer("doctor", **doctor_env)
    subprocess.run(re.search("the Triton cache is corrupt.*\n +Fix: (.*)", output)[1], shell=True, check=True)
    assert (await run(compile_kernel, env))[0] == 0


async def stage_kernel_runs_in_the_interpreter():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1", TRITON_CACHE_DIR=str(scratch())):
        assert (finding := check_kernel("cpu")).level == "ok", finding


async def stage_running_engine():
    async def diagnosis(url):
        return await aginfer("doctor", "--engine-url", url)

    async def stock(_):
        return web.json_response({"detail": "Not Found"}, status=404)

    status, output = await diagnosis(shared_engine().url)
    assert status == 0 and "hbm, dram" in output
    async with serving(stock, free_port()) as url:
        status, output = await diagnosis(url)
        assert status == 78 and "has no aginfer plugin" in output and "AGINFER_NOTIFY_URL" in output
    assert "does not answer" in (await diagnosis(url))[1]
    async with fake_engine() as engine:
        engine.state["protocol"] = 2
        assert "speaks protocol 2" in (await diagnosis(engine.url))[1]
        engine.control_status = 401
        assert "AGINFER_TOKEN" in (await diagnosis(engine.url))[1]


async def stage_serve_starts_nothing_after_a_certain_fault():
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        status, output = await aginfer("serve", "--engine-port", taken.getsockname()[1], "--", "--hicache-size=100000")
    assert status == 78 and "--engine-port" in output and "the DRAM tier needs" in output and "launched" not in output


async def stage_serve_reports_a_doubtful_fault_and_tries():
    flags = [
        "--device",
        "cpu",
        "--model",
        scratch(),
        "--disk-gb",
        0,
        "--port",
        free_port(),
        "--engine-port",
        free_port(),
    ]
    status, output = await run([*AGINFER, "serve", *flags], {"PYTHONPATH": broken_torch()})
    assert status and output.index("2.1.0 is installed") < output.index("engine_launched") < output.index("libcudart")


if __name__ == "__main__":
    main(globals())
