"""Copies between the two pools, which on a CPU are both ordinary memory."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache import memory_pool_host
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler
from sglang.srt.mem_cache.pool_host import base, common, dsa, mamba, mha, mla

from aginfer_sglang.adapter.wrap import replace

Layers = Sequence[torch.Tensor]


def attach() -> None:
    common.ALLOC_MEMORY_FUNCS["cpu"] = common.alloc_with_pin_memory
    # SGLang leaves 10 GiB of host memory alone, which is more than many laptops have free.
    replace(base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 1 << 30)
    # Pinning needs a GPU driver, and a disk read into a buffer that could not be pinned fails with only a log line.
    base.HostKVCache.pin_memory = property(lambda _pool: False, lambda _pool, _value: None)
    # SGLang defines these only where it has kernels for them.
    for pools in (dsa, mamba, memory_pool_host, mha, mla):
        pools.transfer_kv_direct = _copy_rows
        pools.transfer_kv_per_layer_direct_pf_lf = _load_pages
        pools.transfer_kv_all_layer_direct_lf_pf = _save_pages
    replace(hybrid_pool_assembler, "_state_host_layout", lambda: "page_first_direct")


def _copy_rows(
    src_layers: Layers, dst_layers: Layers, src_indices: torch.Tensor, dst_indices: torch.Tensor, **_: Any
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def _load_pages(
    src_ptrs: Layers,
    dst_ptrs: Layers,
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    """From host buffers that are laid out by page, layer and token."""
    for pages, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = pages[src_indices // page_size, layer_id, src_indices % page_size]


def _save_pages(
    src_ptrs: Layers, dst_ptrs: Layers, src_indices: torch.Tensor, dst_indices: torch.Tensor, page_size: int
) -> None:
    targets = [layer for pages in dst_ptrs for layer in pages.unbind(1)]
    for source, target in zip(src_ptrs, targets, strict=True):
        target[dst_indices // page_size, dst_indices % page_size] = source[src_indices]
