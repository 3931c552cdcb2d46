"""Real SGLang with no plugin."""

import contextlib
import sys

from harness.clients import EngineClient
from harness.engines import HBM_TOKENS, SITE
from harness.models import random_model
from harness.processes import Process, free_port

STOCK = "--engine-kind", "stock"


@contextlib.asynccontextmanager
async def unpatched_sglang(*flags):
    """As (url, process). Only the platform for a CPU is aginfer's. With no AGINFER_NOTIFY_URL the plugin stays off."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "aginfer_sglang", random_model(), "--port", port, "--page-size", 16]
    command += ["--max-total-tokens", HBM_TOKENS, *flags]
    with Process(command, SITE | {"SGLANG_PLATFORM": "aginfer_cpu", "OMP_WAIT_POLICY": "PASSIVE"}) as process:
        process.wait_for_url(f"{url}/ready")
        async with EngineClient(url) as engine:
            assert (await engine.get("/aginfer/state")).status_code == 404
        yield url, process
