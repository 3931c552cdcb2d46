"""A host pool of coded pages, in the place of SGLang's for full attention and for MLA."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, MHABufferInfo, MLABufferInfo
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS, hugepage_size_requested
from typing_extensions import override

from aginfer_sglang.codec.kernels import TritonCodec
from aginfer_sglang.codec.layout import Layout, Plane, Uncodable
from aginfer_sglang.codec.reference import Rows, TorchCodec

_FIRST_WITH_E4M3 = 8, 9


class CodedHostPool(HostKVCache):
    page_num: int

    def __init__(self, pool: Any, drafts: Sequence[Any], bits: int, *, ratio: float, **options: Any) -> None:
        """It takes the bytes that `ratio` would give a plain pool. `drafts` are MTP layers that move with it."""
        planes, rows = _describe([pool, *drafts])
        self.kind = "latent" if len(planes) == 1 else "attention"
        self.layer_num, self.target_layer_num = len(rows[0]), len(rows[0]) - len(drafts)
        self.coding = Layout(bits, options["page_size"], self.layer_num, planes, pool.dtype.itemsize)
        self.io_backend, self._transfer_device = options.pop("io_backend"), rows[0][0].device
        super().__init__(
            dtype=pool.dtype,
            device_capacity_tokens=pool.size,
            size_per_token=self.get_size_per_token(),
            start_layer=pool.start_layer,
            end_layer=pool.end_layer,
            host_to_device_ratio=ratio * self.coding.gain,
            pin_memory=True,
            device="cpu",
            **options,
        )
        # SGLang then leaves the host slots of a write on the CPU, as its own staged copy needs them.
        self.can_use_write_back_jit = True
        codec = TritonCodec if self._transfer_device.type == "cuda" else TorchCodec
        self._codec = codec(self.coding, rows, self.kv_buffer)

    @override
    def get_size_per_token(self) -> int:
        return math.ceil(self.coding.page_bytes / self.coding.page_size)

    @override
    def init_kv_buffer(self) -> Any:
        return ALLOC_MEMORY_FUNCS[self._transfer_device.type](
            (self.page_num, self.coding.page_bytes),
            dtype=torch.uint8,
            device=self.device,
            pin_memory=self.pin_memory,
            allocator=self.allocator,
            # Pieces would have to end at both a page and a huge page, and the two sizes may have no small multiple.
            registration_granularity_bytes=None if hugepage_size_requested() else self.coding.page_bytes,
        )

    @override
    def prepare_transfer_indices(self, host_indices: Any, device_indices: Any, io_backend: str) -> Any:
        if io_backend == "kernel":
            return host_indices, device_indices
        return tuple(slots.to(self._transfer_device, non_blocking=True) for slots in (host_indices, device_indices))

    @override
    def backup_from_device_all_layer(self, _pool: Any, host_indices: Any, device_indices: Any, _backend: str) -> None:
        self._codec.encode(device_indices, host_indices)

    @override
    def load_to_device_per_layer(
        self, _pool: Any, host_indices: Any, device_indices: Any, layer_id: int, _backend: str, is_draft: bool = False
    ) -> None:
        if is_draft or 0 <= layer_id < self.target_layer_num:
            self._codec.decode(layer_id, device_indices, host_indices)

    def get_page_buffer_meta(self, indices: Any) -> tuple[list[int], list[int]]:
        page_size, page_bytes, start = self.coding.page_size, self.coding.page_bytes, self.kv_buffer.data_ptr()
        pages = [slot // page_size for slot in indices[::page_size].tolist()]
        return [start + page * page_bytes for page in pages], [page_bytes] * len(pages)

    def _by_tensor(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("coded pages go only to the plugin's own store")

    get_data_page = get_dummy_flat_data_page = set_from_flat_data_page = _by_tensor


def _describe(pools: Sequence[Any]) -> tuple[tuple[Plane, ...], Rows]:
    infos, dtype = [pool.get_device_pool_infos()[0].buffer_info for pool in pools], pools[0].dtype
    first = infos[0]
    if first.scales is not None or getattr(first, "page_envelope", None) or not dtype.is_floating_point:
        raise Uncodable("its KV is packed, or has scales of its own")
    if first.device.type not in ("cpu", "cuda") or torch.version.hip:
        raise Uncodable("there are kernels for NVIDIA's GPUs only")
    is_e4m3_on_a_gpu = first.device.type == "cuda" and dtype == torch.float8_e4m3fn
    if is_e4m3_on_a_gpu and torch.cuda.get_device_capability() < _FIRST_WITH_E4M3:
        raise Uncodable("this GPU cannot convert its type")
    if isinstance(first, MHABufferInfo) and first.buffers.layout == KVBufferLayout.NHD:
        planes: tuple[Plane, ...] = (
            Plane(first.head_num, first.head_dim, True),
            Plane(first.head_num, first.v_head_dim, False),
        )
        buffers = [[layer for info in infos for layer in getattr(info.buffers, name)] for name in "kv"]
    elif isinstance(first, MLABufferInfo) and isinstance(first.buffers, tuple):
        planes, buffers = (Plane(1, first.kv_cache_dim, True),), [[layer for info in infos for layer in info.buffers]]
    else:
        raise Uncodable("its KV is not laid out in rows")
    if len({(pool.dtype, layer.stride()) for pool in pools for layer in buffers[0]}) > 1:
        raise Uncodable("its layers differ")
    return planes, [[layer.view(dtype).view(len(layer), -1) for layer in layers] for layers in buffers]
