"""`resolve_each.py CASES FILE`: write what SGLang's resolver makes of each GPU and flags, stock and with the plugin.

Importing SGLang takes far longer than resolving does, so one process does them all.
"""

import contextlib
import json
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from sglang.srt.arg_groups import memory_hook
from sglang.srt.layers import quantization
from sglang.srt.mem_cache.pool_host import base
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args

from aginfer_sglang.adapter import announce, defaults, support

GPUS = {
    "H200": ((9, 0), 141, {"is_sm90": True, "is_hopper_with_cuda_12_3": True}),
    "B200": ((10, 0), 180, {"is_sm100": True, "is_sm100_or_sm110": True, "is_blackwell": True}),
    "GB10": ((12, 1), 120, {"is_sm120": True, "is_blackwell": True, "is_integrated_gpu": True}),
}


@contextlib.contextmanager
def on(gpu):
    (major, minor), memory_gib, facts = GPUS[gpu]
    with (
        override_platform(
            is_cuda=True, has_flashinfer=True, device_capability=(major, minor), device_sm=10 * major + minor, **facts
        ),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *_: (major, minor)),
        mock.patch.object(memory_hook, "get_device_memory_capacity", lambda _: memory_gib << 10),
        # SGLang lists this method only if it was imported on a GPU.
        mock.patch.dict(quantization.QUANTIZATION_METHODS, mxfp4=quantization.Mxfp4Config),
    ):
        yield


def refuse(cause):
    raise ValueError(cause)


def resolve(gpu, flags, variables, *, plugin):
    variables = {"FREE_GIB": "1000"} | variables
    with (
        on(gpu),
        mock.patch.dict(os.environ, variables),
        mock.patch.object(base, "available_host_memory_bytes", lambda **_: int(variables["FREE_GIB"]) << 30),
    ):
        try:
            options = prepare_server_args(["--device", "cuda", "--random-seed", "1", *flags])
            options.resolve_once()
            options.check_server_args()
        except Exception as error:
            return {"refusal": f"{type(error).__name__}: {error}"}
        set_by_sglang = {name: value for name, value in os.environ.items() if name.startswith("SGLANG_")}
        level = {"level": str(support.foresee(options).support)} if plugin else {}
        return options.resolved_dict() | set_by_sglang | level


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    cases = json.loads(Path(sys.argv[1]).read_text())
    stock = [resolve(*case, plugin=False) for case in cases]
    announce.refuse = refuse
    defaults.attach()
    ours = [resolve(*case, plugin=True) for case in cases]
    Path(sys.argv[2]).write_text(json.dumps(list(zip(stock, ours, strict=True)), default=repr))
