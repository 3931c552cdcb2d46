"""A host pool of coded pages, in the place of SGLang's for full attention and for MLA."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, MHABufferInfo, MLABufferInfo
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from typing_extensions import override

from aginfer.protocol import CODEC_BITS
from aginfer_sglang.adapter.capacity.pins import huge_page_bytes
from aginfer_sglang.adapter.capacity.slots import on_cpu, remembering
from aginfer_sglang.codec.kernels.exact import ExactKernels
from aginfer_sglang.codec.kernels.lossy import LossyKernels
from aginfer_sglang.codec.layout import FORMAT, ExactLayout, Layout, Plane, Uncodable
from aginfer_sglang.codec.reference import ExactReference, LossyReference, Rows, escape_counts, pages_of

_FIRST_WITH_E4M3 = 8, 9
_EXACT_TYPES = {"cuda": [torch.bfloat16], "cpu": [torch.bfloat16, torch.float32]}


class Source(NamedTuple):
    """A device pool as a codec sees it, with the MTP layers that move with it."""

    codec: str
    pool: Any
    layout: Layout | ExactLayout
    rows: Rows
    indexer_bytes: int
    """Of sparse attention's keys, whose plain host pool has a slot for each of this one's."""

    @property
    def device(self) -> torch.device:
        return self.rows[0][0].device

    @property
    def uses_kernels(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def gain(self) -> float:
        """How many times as many tokens the same bytes hold, the indexer's included."""
        plain_bytes: int = sum(layer.nbytes for layers in self.rows for layer in layers)
        return (plain_bytes + self.indexer_bytes) / (plain_bytes / self.layout.gain + self.indexer_bytes)

    @classmethod
    def of(cls, codec: str, pools: Sequence[Any], page_size: int, holders: Sequence[Any] = ()) -> "Source":
        """`pools` are the model's and its MTP drafts'. `holders` are any others that may have an indexer."""
        planes, rows = _describe(pools)
        infos = [info for pool in {*pools, *holders} for info in pool.get_device_pool_infos()]
        indexers = [info.buffer_info.buffers for info in infos if info.pool_name != PoolName.KV]
        layout = _layout_of(codec, page_size, planes, rows)
        return cls(codec, pools[0], layout, rows, sum(layer.nbytes for layers in indexers for layer in layers))


class CodedHostPool(HostKVCache):
    page_num: int
    launch_bytes = 8 * 2**20
    """A load decodes as many layers at once as make this many bytes, which take far longer to cross than to ask for."""

    def __init__(self, source: Source, *, io_backend: str, **options: Any) -> None:
        pool, layout = source.pool, source.layout
        self.coding, self.io_backend, self._transfer_device = layout, io_backend, source.device
        self.kind = "latent" if len(source.rows) == 1 else "attention"
        self.layer_num, self.target_layer_num = layout.layers, pool.layer_num
        self.storage_format_tag = f"aginfer-{source.codec}-{FORMAT}"
        super().__init__(
            dtype=pool.dtype,
            device_capacity_tokens=pool.size,
            size_per_token=self.get_size_per_token(),
            start_layer=pool.start_layer,
            end_layer=pool.end_layer,
            page_size=layout.page_size,
            pin_memory=True,
            device="cpu",
            **options,
        )
        # SGLang then leaves the host slots of a write on the CPU, as its own staged copy needs them.
        self.can_use_write_back_jit = True
        self.codec = _codec_of(source, self.kv_buffer)
        self._writes: dict[int, Any] = {}
        """By page, the event that ends its latest write, until that has been waited for."""
        self._ahead: tuple[Any, Any, range] = None, None, range(0)
        """The slots of the load that is being asked for, and those of its next layers that are decoded already."""

    @override
    def get_size_per_token(self) -> int:
        return math.ceil(self.coding.page_bytes / self.coding.page_size)

    @override
    def init_kv_buffer(self) -> Any:
        return common.ALLOC_MEMORY_FUNCS[self._transfer_device.type](
            (self.page_num, self.coding.page_bytes),
            dtype=torch.uint8,
            device=self.device,
            pin_memory=self.pin_memory,
            allocator=self.allocator,
            # Pieces would have to end at both a page and a huge page, and the two sizes may have no small multiple.
            registration_granularity_bytes=None if huge_page_bytes() else self.coding.page_bytes,
        )

    @override
    def prepare_transfer_indices(self, host_indices: Any, device_indices: Any, io_backend: str) -> Any:
        if io_backend == "kernel":
            return host_indices, device_indices
        there, here = (slots.to(self._transfer_device, non_blocking=True) for slots in (host_indices, device_indices))
        return remembering(there, host_indices), here

    @override
    def backup_from_device_all_layer(self, _pool: Any, host_indices: Any, device_indices: Any, _backend: str) -> None:
        host_indices, written = on_cpu(host_indices), torch.get_device_module(self._transfer_device).Event()
        self.codec.encode(device_indices, host_indices)
        written.record()
        self._writes |= dict.fromkeys(pages_of(host_indices, self.page_size).tolist(), written)

    def has_overflowed(self, slots: Any) -> bool:
        """Whether any of these pages cannot be decoded. SGLang may load a page whose write is only queued."""
        if not isinstance(self.coding, ExactLayout):
            return False
        for written in {self._writes.pop(page, None) for page in pages_of(slots, self.page_size).tolist()} - {None}:
            written.synchronize()
        return bool((escape_counts(self.coding, self.kv_buffer, slots) > self.coding.reserve).any())

    @override
    def load_to_device_per_layer(
        self, _pool: Any, host_indices: Any, device_indices: Any, layer_id: int, _backend: str, is_draft: bool = False
    ) -> None:
        if is_draft:
            self.codec.decode(range(layer_id, layer_id + 1), device_indices, host_indices)
        elif 0 <= layer_id < self.target_layer_num:
            there, here, layers = self._ahead
            if there is not host_indices or here is not device_indices or layer_id not in layers[:1]:
                layer_bytes = len(host_indices) * self.size_per_token / self.layer_num
                layers = range(layer_id, self.target_layer_num)[: math.ceil(self.launch_bytes / max(1, layer_bytes))]
                self.codec.decode(layers, device_indices, host_indices)
            self._ahead = host_indices, device_indices, layers[1:]

    def get_page_buffer_meta(self, indices: Any) -> tuple[list[int], list[int]]:
        page_size, page_bytes, start = self.coding.page_size, self.coding.page_bytes, self.kv_buffer.data_ptr()
        pages = [slot // page_size for slot in indices[::page_size].tolist()]
        return [start + page * page_bytes for page in pages], [page_bytes] * len(pages)

    @override
    def get_data_page(self, index: Any, flat: bool = True) -> Any:
        return self.kv_buffer[int(index) // self.page_size]

    @override
    def get_dummy_flat_data_page(self) -> Any:
        return torch.zeros(self.coding.page_bytes, dtype=torch.uint8)

    @override
    def set_from_flat_data_page(self, index: Any, data_page: Any) -> None:
        self.get_data_page(index).copy_(data_page)


def _layout_of(codec: str, page_size: int, planes: tuple[Plane, ...], rows: Rows) -> Layout | ExactLayout:
    layers, device, dtype = len(rows[0]), rows[0][0].device.type, rows[0][0].dtype
    if codec in CODEC_BITS:
        if (device, dtype) == ("cuda", torch.float8_e4m3fn) and torch.cuda.get_device_capability() < _FIRST_WITH_E4M3:
            raise Uncodable("this GPU cannot convert its type")
        return Layout(CODEC_BITS[codec], page_size, layers, planes, dtype.itemsize)
    if dtype not in _EXACT_TYPES[device]:
        raise Uncodable(f"exact coding would save little on {str(dtype).removeprefix('torch.')}")
    return ExactLayout(page_size, layers, tuple(plane.width for plane in planes), dtype.itemsize)


def _codec_of(source: Source, host: Any) -> ExactKernels | ExactReference | LossyKernels | LossyReference:
    if isinstance(source.layout, ExactLayout):
        return (ExactKernels if source.uses_kernels else ExactReference)(source.layout, source.rows, host)
    return (LossyKernels if source.uses_kernels else LossyReference)(source.layout, source.rows, host)


def _describe(pools: Sequence[Any]) -> tuple[tuple[Plane, ...], Rows]:
    infos, dtype = [pool.get_device_pool_infos()[0].buffer_info for pool in pools], pools[0].dtype
    first = infos[0]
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
    is_packed = getattr(first, "page_envelope", None) or getattr(first, "packed_fp8", False)
    if is_packed or first.scales is not None or not dtype.is_floating_point:
        raise Uncodable("its KV is packed, or has scales of its own")
    if first.device.type not in ("cpu", "cuda") or torch.version.hip:
        raise Uncodable("there are kernels for NVIDIA's GPUs only")
    if len(buffers[0]) != sum(pool.layer_num for pool in pools) or not all(map(len, buffers[0])):
        raise Uncodable("some of its layers have no KV on this rank")
    rows = [[layer.view(dtype).view(len(layer), -1) for layer in layers] for layers in buffers]
    for plane, layers in zip(planes, rows, strict=True):
        shapes = {(layer.shape[1], layer.stride(), layer.data_ptr() % 16) for layer in layers}
        if shapes != {(plane.width, layers[0].stride(), 0)} or any(pool.dtype != dtype for pool in pools):
            raise Uncodable("its layers differ")
    return planes, rows
