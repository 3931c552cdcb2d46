"""The CPU platform. Its "HBM" and "DRAM" are two pools of ordinary memory, with real copies between them."""

import argparse
import math
import os
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from aginfer_sglang.adapter.wrap import Hook, around

_PAGE_TOKENS = 16
_DEFAULTS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "grammar_backend": "none",
    "sleep_on_idle": True,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "layer_first",
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "max_mamba_cache_size": 128,
    "page_size": None,
    "max_total_tokens": 16384,
    # Control messages are read between steps, and a CPU takes a second or two for this many tokens.
    "chunked_prefill_size": 512,
}


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    # SGLang's own CPU platform would call its compiled kernels.
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return True

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == "triton"

    def get_default_speculative_draft_attention_backend(self, algorithm: str) -> str:
        return "triton"


def attach() -> None:
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.model_executor import model_runner
    from sglang.srt.server_args import ServerArgs

    from aginfer_sglang.adapter.cpu import attention, copies, interpreted, linear_attention

    # For the processes that this one starts, which are the ones that run kernels.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", "float32")
    attention.attach()
    copies.attach()
    linear_attention.attach()
    interpreted.attach()
    # Releasing memory ends by waiting for the accelerator that torch was built for, which is fatal with no driver.
    torch.cuda.synchronize = lambda _device=None: None
    # Compiling would take minutes, and a C++ compiler.
    torch.compiler.set_stance("force_eager")
    # SGLang's choice for a CPU takes one kind of scaling only.
    around(factory, "get_rope_cpu")(lambda _stock, *args: factory.get_rope(*args[:-1]))
    # For its compiled kernels SGLang pads the KV heads to the number of ranks. Here ranks repeat them, as on a GPU.
    around(model_runner, "adjust_config_with_unaligned_cpu_tp")(lambda pad, model, load, _ranks: pad(model, load, 1))

    # Some code pins memory without asking the platform.
    torch.Tensor.pin_memory = lambda tensor: tensor

    @around(LoRAManager, "__init__")
    def _(init: Hook, *args: Any, **kwargs: Any) -> None:
        for name in ("tensor", "zeros"):
            around(torch, name)(_unpinned)
        init(*args, **kwargs)

    @around(ServerArgs, "add_cli_args")
    def _(add_cli_args: Hook, parser: argparse.ArgumentParser) -> None:
        add_cli_args(parser)
        parser.set_defaults(**_DEFAULTS)

    @around(ServerArgs, "from_cli_args")
    def _(from_cli_args: Hook, options: argparse.Namespace) -> Any:
        if options.speculative_algorithm and options.attention_backend == "torch_native":
            options.attention_backend = "triton"
        # A chunk of prefill must be whole pages.
        options.page_size = options.page_size or math.gcd(_PAGE_TOKENS, max(0, options.chunked_prefill_size))
        return from_cli_args(options)


def _unpinned(make: Hook, *args: Any, **options: Any) -> Any:
    return make(*args, **options | {"pin_memory": False})
