"""Compiles the codecs' kernels for NVIDIA's GPUs, and reads their machine code. It needs no GPU.

Each is compiled as a real launch would compile it. A wide access moves 16 bytes a thread.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from aginfer_sglang.codec.kernels.exact import ExactKernels
from aginfer_sglang.codec.kernels.lossy import LossyKernels
from aginfer_sglang.codec.layout import ExactLayout, Layout, Plane

LAYOUTS = {
    "exact, 4 heads of 128": ExactLayout(64, 28, (512, 512), 2),
    "exact, latent": ExactLayout(64, 61, (576,), 2),
    "exact, pages of 16": ExactLayout(16, 28, (512, 512), 2),
    "exact, narrower values": ExactLayout(128, 48, (192, 128), 2),
    "q6": Layout(6, 64, 28, (Plane(4, 128, True), Plane(4, 128, False)), 2),
}


class Reading(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: int
    wide_loads: int
    other_loads: int
    wide_stores: int
    other_stores: int


def readings(layout: Layout | ExactLayout, architecture: int) -> Iterator[Reading]:
    is_exact = isinstance(layout, ExactLayout)
    widths = layout.widths if is_exact else [plane.width for plane in layout.planes]
    rows = [list(torch.empty(layout.layers, layout.page_size, width, dtype=torch.bfloat16)) for width in widths]
    host, slots = torch.empty(1, layout.page_bytes, dtype=torch.uint8), torch.arange(layout.page_size)
    codec, compiled, run = (ExactKernels if is_exact else LossyKernels)(layout, rows, host), [], triton.JITFunction.run
    gpu = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def only_compile(*args: Any, **options: Any) -> None:
        compiled.append(run(*args, **options | {"warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", gpu),
        mock.patch.object(triton.JITFunction, "run", only_compile),
    ):
        codec.encode(slots, slots)
        codec.decode(range(layout.layers), slots, slots)
    return map(read, compiled)


def read(kernel: Any) -> Reading:
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", cubin.name]
        path = {"PATH": str(triton.knobs.nvidia.nvdisasm.path).rpartition("/")[0]}
        text = subprocess.run(dump, capture_output=True, text=True, check=True, env=path).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    steps = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(\S+)", text)
    accesses = [
        sum(step.startswith(kind) and (".128" in step) == is_wide for step in steps)
        for kind in ("LDG", "STG")
        for is_wide in (True, False)
    ]
    return Reading(kernel.name.strip("_"), registers, stack, kernel.metadata.shared, len(steps), *accesses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", type=int, nargs="+", default=[90, 100])
    print("| Pool | GPU |", " | ".join(Reading._fields).replace("_", " "), "|")
    for architecture in parser.parse_args().architectures:
        for name, layout in LAYOUTS.items():
            for reading in readings(layout, architecture):
                print(f"| {name} | sm_{architecture} | {' | '.join(map(str, reading))} |", flush=True)


if __name__ == "__main__":
    main()
