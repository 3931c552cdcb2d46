"""A stand-in for nvidia-smi."""

import shlex

from harness.processes import scratch

BROKEN_DRIVER = "Failed to initialize NVML: Driver/library version mismatch"


def nvidia_smi(output, status=0):
    """The variables that put it on the path."""
    script = scratch() / "nvidia-smi"
    script.write_text(f"#!/bin/sh\necho {shlex.quote(output)}\nexit {status}\n")
    script.chmod(0o755)
    return {"PATH": f"{script.parent}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": "0"}
