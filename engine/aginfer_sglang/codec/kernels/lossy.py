"""The lossy codecs' kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from typing_extensions import override

from aginfer_sglang.codec.kernels.base import A_BLOCK_A_TILE, Kernels, kernel
from aginfer_sglang.codec.layout import Layout
from aginfer_sglang.codec.reference import Rows

_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
}
_LEAST_STEP = tl.constexpr(2.0**-126)
_ROUNDER = tl.constexpr(2.0**23)
"""A float32 plus this has the nearest whole number in its low bits, sooner than a conversion gives it."""


class LossyKernels(Kernels):
    decode_blocks = 56
    """On an H200, decoding fills the bus with 40 to 64."""

    def __init__(self, layout: Layout, rows: Rows, host: Tensor) -> None:
        super().__init__(layout, rows[0][0].device, host)
        self._layout = layout
        self._rows = rows
        self._addresses = [self._table([layer.data_ptr() for layer in layers]) for layers in rows]

    @override
    def decode(self, layers: range, device_slots: Tensor, host_slots: Tensor) -> None:
        self._launch(_decode, self.decode_blocks, layers, device_slots, self._host, host_slots)

    @override
    def _stage(self, device_slots: Tensor, staging: Tensor, staging_slots: Tensor) -> None:
        self._launch(_encode, A_BLOCK_A_TILE, range(self._layout.layers), device_slots, staging, staging_slots)

    def _launch(
        self, function: Any, blocks: int, layers: range, device_slots: Tensor, coded: Tensor, coded_slots: Tensor
    ) -> None:
        layout, pages = self._layout, len(device_slots) // self._layout.page_size
        for index, plane in enumerate(layout.planes if pages else ()):
            tiles, rows = pages * len(layers) * plane.tiles, self._rows[index][0]
            function[(min(blocks, tiles),)](
                *(self._addresses[index], device_slots, coded, coded_slots, tiles, layers.start, len(layers)),
                DTYPE=_TYPES[rows.dtype],
                BITS=layout.bits,
                BY_CHANNEL=plane.by_channel,
                SHAPE=(plane.tiles, layout.page_size, plane.tile_width, rows.stride(0)),
                BYTES=(layout.page_bytes, layout.layer_bytes, layout.plane_starts[index], layout.record_bytes(plane)),
                num_warps=self.warps,
            )


@triton.jit
def _locate(tile, addresses, device_slots, coded, coded_slots, first_layer, layers, DTYPE, BITS, SHAPE, BYTES):
    """Pointers to a tile's first quarter, by token and channel; to its words' first bytes; and to its bounds."""
    TILES: tl.constexpr = SHAPE[0]
    PAGE: tl.constexpr = SHAPE[1]
    WIDTH: tl.constexpr = SHAPE[2]
    column, layer, page = tile % TILES, first_layer + tile // TILES % layers, tile // (TILES * layers)
    rows = tl.multiple_of(tl.load(addresses + layer).to(tl.pointer_type(DTYPE)), 16)
    first_row = tl.load(device_slots + page * PAGE).to(tl.int64)
    coded_page = tl.load(coded_slots + page * PAGE).to(tl.int64) // PAGE
    record = coded + coded_page * BYTES[0] + layer * BYTES[1] + BYTES[2] + column * BYTES[3]

    token, channel = tl.arange(0, PAGE // 4)[:, None], tl.arange(0, WIDTH)[None, :]
    places = rows + (first_row + token) * SHAPE[3] + column * WIDTH + channel
    bounds = tl.multiple_of((record + PAGE * WIDTH * BITS // 8).to(tl.pointer_type(DTYPE)), 16)
    return places, record + token * WIDTH + channel, bounds


@kernel
def _encode(
    addresses, device_slots, coded, coded_slots, tiles, first_layer, layers,
    DTYPE: tl.constexpr, BITS: tl.constexpr, BY_CHANNEL: tl.constexpr, SHAPE: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    TOP: tl.constexpr = (1 << BITS) - 1
    QUARTER: tl.constexpr = SHAPE[1] // 4
    WIDTH: tl.constexpr = SHAPE[2]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        places, first_bytes, bounds = _locate(
            tile, addresses, device_slots, coded, coded_slots, first_layer, layers, DTYPE, BITS, SHAPE, BYTES
        )
        # As four tensors, so that the numbers of a word meet in one thread.
        quarters = [tl.load(places + index * QUARTER * SHAPE[3]).to(tl.float32) for index in (0, 1, 2, 3)]
        if BY_CHANNEL:
            first, second, third, fourth = quarters
            low = tl.min(tl.minimum(tl.minimum(first, second), tl.minimum(third, fourth)), 0, keep_dims=True)
            high = tl.max(tl.maximum(tl.maximum(first, second), tl.maximum(third, fourth)), 0, keep_dims=True)
            _store_bounds(bounds + tl.arange(0, WIDTH)[None, :], WIDTH, low, high)
        words = tl.zeros((QUARTER, WIDTH), tl.uint32)
        for index in tl.static_range(4):
            numbers = quarters[index]
            if not BY_CHANNEL:
                low, high = tl.min(numbers, 1, keep_dims=True), tl.max(numbers, 1, keep_dims=True)
                _store_bounds(bounds + index * QUARTER + tl.arange(0, QUARTER)[:, None], SHAPE[1], low, high)
            per_step = 1 / tl.maximum(high / TOP - low / TOP, _LEAST_STEP)
            codes = tl.minimum((numbers - low) * per_step + _ROUNDER, _ROUNDER + TOP)
            words |= (codes.to(tl.uint32, bitcast=True) & TOP) << BITS * index
        for index in tl.static_range(BITS // 2):
            tl.store(first_bytes + index * QUARTER * WIDTH, (words >> 8 * index).to(tl.uint8))


@triton.jit
def _store_bounds(places, COUNT: tl.constexpr, low, high):
    tl.store(places, low.to(places.dtype.element_ty))
    tl.store(places + COUNT, high.to(places.dtype.element_ty))


@kernel
def _decode(
    addresses, device_slots, coded, coded_slots, tiles, first_layer, layers,
    DTYPE: tl.constexpr, BITS: tl.constexpr, BY_CHANNEL: tl.constexpr, SHAPE: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    TOP: tl.constexpr = (1 << BITS) - 1
    QUARTER: tl.constexpr = SHAPE[1] // 4
    WIDTH: tl.constexpr = SHAPE[2]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        places, first_bytes, bounds = _locate(
            tile, addresses, device_slots, coded, coded_slots, first_layer, layers, DTYPE, BITS, SHAPE, BYTES
        )
        # As one vector, since the compiler would repeat a smaller load in every thread that needs it, across the bus.
        both = tl.load(bounds + tl.arange(0, 2 * (WIDTH if BY_CHANNEL else SHAPE[1])))
        words = tl.load(first_bytes).to(tl.uint32)
        for index in tl.static_range(1, BITS // 2):
            words |= tl.load(first_bytes + index * QUARTER * WIDTH).to(tl.uint32) << 8 * index
        low, high = tl.split(tl.trans(tl.reshape(both.to(tl.float32), 2, both.shape[0] // 2)))
        if BY_CHANNEL:
            low, high = low[None, None, :], high[None, None, :]
        else:
            low, high = tl.reshape(low, 4, QUARTER, 1), tl.reshape(high, 4, QUARTER, 1)
        quarter = tl.arange(0, 4)[:, None, None]
        codes = words[None] >> (BITS * quarter).to(tl.uint32) & TOP
        numbers = tl.minimum(low + codes.to(tl.float32) * (high / TOP - low / TOP), high)
        tl.store(places[None] + quarter * QUARTER * SHAPE[3], tl.where(codes == TOP, high, numbers).to(DTYPE))
