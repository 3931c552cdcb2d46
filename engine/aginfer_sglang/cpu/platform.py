"""The CPU platform. Its "HBM" and "DRAM" are two pools of ordinary memory, with real copies between them."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from aginfer_sglang.wrap import Hook, around

_DEFAULTS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "grammar_backend": "none",
    "sleep_on_idle": True,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "layer_first",
    "page_size": 16,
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


def attach() -> None:
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.mem_cache.pool_host import base, common, mha
    from sglang.srt.server_args import ServerArgs

    common.ALLOC_MEMORY_FUNCS["cpu"] = common.alloc_with_pin_memory
    # SGLang leaves 10 GiB of host memory alone, which is more than many laptops have free.
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30
    mha.transfer_kv_direct = _copy_rows
    # Pinning needs a GPU driver, and a disk read into a buffer that could not be pinned fails with only a log line.
    base.HostKVCache.pin_memory = property(lambda _pool: False, lambda _pool, _value: None)
    # Releasing memory ends by waiting for the accelerator that torch was built for, which is fatal with no driver.
    torch.cuda.synchronize = torch.cpu.synchronize
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        around(TorchNativeAttnBackend, name)(_attend)

    # The adapters' code pins memory without asking the platform.
    @around(LoRAManager, "__init__")
    def _(init: Hook, *args: Any, **kwargs: Any) -> None:
        torch.Tensor.pin_memory = lambda tensor: tensor
        for name in ("tensor", "zeros"):
            around(torch, name)(_unpinned)
        init(*args, **kwargs)

    @around(ServerArgs, "add_cli_args")
    def _(add_cli_args: Hook, parser: argparse.ArgumentParser) -> None:
        add_cli_args(parser)
        parser.set_defaults(**_DEFAULTS)


def _unpinned(make: Hook, *args: Any, **options: Any) -> Any:
    return make(*args, **options | {"pin_memory": False})


def _attend(attend: Hook, backend: Any, *args: Any, **options: Any) -> Any:
    """SGLang's torch attention writes a sliding layer's pool by that pool's slots, but reads it by the full pool's."""
    if not backend.use_sliding_window_kv_pool or options["sliding_window_size"] is None:
        return attend(backend, *args, **options)
    query, output, keys, values, slots, requests, lengths, *rest = args
    slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots[requests, : lengths.max()].long())
    return attend(backend, query, output, keys, values, slots, range(len(requests)), lengths, *rest, **options)


def _copy_rows(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    **_: Any,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]
