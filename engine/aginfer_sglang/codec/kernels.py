"""The codec in Triton. Only coded bytes cross the bus.

Decoding reads pinned host memory itself, with a few small blocks that each walk many tiles. That is enough requests in
flight to fill the bus, and leaves the rest of the GPU to the forward pass. A kernel that writes to the host slows the
forward pass by half or more, so encoding writes to a buffer in HBM, and the copy engine takes the pages from there.
"""

from itertools import cycle
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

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


class TritonCodec:
    """It takes what `TorchCodec` takes, and works in order with the current stream.

    Slots are on the device, but for `encode`'s host slots, which it would have to wait for there.
    """

    encode_blocks, decode_blocks, warps = 2**20, 56, 4
    """On an H200, encoding disturbs least with a block for each tile, and decoding fills the bus with 40 to 64."""
    staging_bytes = 32 * 2**20

    def __init__(self, layout: Layout, rows: Rows, host: Tensor) -> None:
        device, pages = rows[0][0].device, max(1, self.staging_bytes // layout.page_bytes)
        self._layout = layout
        self._rows = rows
        self._host = host
        self._addresses = [
            torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.int64, device=device) for layers in rows
        ]
        self._streams = torch.get_device_module(device)
        self._staging_slots = torch.arange(pages * layout.page_size, device=device)
        self._lanes = [(self._streams.Stream(), host.new_empty(pages, host.shape[1], device=device)) for _ in range(2)]
        """One is filled while the other is copied."""

    def encode(self, device_slots: Tensor, host_slots: Tensor) -> None:
        layout, batch, current = self._layout, len(self._staging_slots), self._streams.current_stream()
        lanes = self._lanes[: triton.cdiv(len(host_slots), batch)]
        for stream, _ in lanes:
            stream.wait_stream(current)
        for here, there, (stream, staging) in zip(
            device_slots.split(batch), host_slots.cpu().split(batch), cycle(lanes)
        ):
            with self._streams.stream(stream):
                self._launch(_encode, self.encode_blocks, range(layout.layers), here, staging, self._staging_slots)
                # A page at a time, since a copy must not span two of the ranges in which the host pool is pinned.
                for slot, page in zip(there[:: layout.page_size].tolist(), staging, strict=False):
                    self._host[slot // layout.page_size].copy_(page, non_blocking=True)
        for stream, _ in lanes:
            current.wait_stream(stream)

    def decode(self, layer: int, device_slots: Tensor, host_slots: Tensor) -> None:
        self._launch(_decode, self.decode_blocks, range(layer, layer + 1), device_slots, self._host, host_slots)

    def _launch(
        self, kernel: Any, blocks: int, layers: range, device_slots: Tensor, coded: Tensor, coded_slots: Tensor
    ) -> None:
        layout, pages = self._layout, len(device_slots) // self._layout.page_size
        for index, plane in enumerate(layout.planes if pages else ()):
            tiles, rows = pages * len(layers) * plane.tiles, self._rows[index][0]
            kernel[(min(blocks, tiles),)](
                *(self._addresses[index], device_slots, coded, coded_slots, tiles, layers.start),
                DTYPE=_TYPES[rows.dtype],
                BITS=layout.bits,
                BY_CHANNEL=plane.by_channel,
                SHAPE=(len(layers), plane.tiles, layout.page_size, plane.tile_width, rows.stride(0)),
                BYTES=(layout.page_bytes, layout.layer_bytes, layout.plane_starts[index], layout.record_bytes(plane)),
                num_warps=self.warps,
            )


@triton.jit
def _locate(tile, addresses, device_slots, coded, coded_slots, first_layer, DTYPE, BITS, SHAPE, BYTES):
    """Pointers to a tile's first quarter, by token and channel; to its words' first bytes; and to its bounds."""
    LAYERS: tl.constexpr = SHAPE[0]
    TILES: tl.constexpr = SHAPE[1]
    PAGE: tl.constexpr = SHAPE[2]
    WIDTH: tl.constexpr = SHAPE[3]
    column, layer, page = tile % TILES, first_layer + tile // TILES % LAYERS, tile // (TILES * LAYERS)
    rows = tl.multiple_of(tl.load(addresses + layer).to(tl.pointer_type(DTYPE)), 16)
    first_row = tl.load(device_slots + page * PAGE).to(tl.int64)
    coded_page = tl.load(coded_slots + page * PAGE).to(tl.int64) // PAGE
    record = coded + coded_page * BYTES[0] + layer * BYTES[1] + BYTES[2] + column * BYTES[3]

    token, channel = tl.arange(0, PAGE // 4)[:, None], tl.arange(0, WIDTH)[None, :]
    places = rows + (first_row + token) * SHAPE[4] + column * WIDTH + channel
    bounds = tl.multiple_of((record + PAGE * WIDTH * BITS // 8).to(tl.pointer_type(DTYPE)), 16)
    return places, record + token * WIDTH + channel, bounds


@triton.jit(do_not_specialize=["tiles", "first_layer"])
def _encode(
    addresses, device_slots, coded, coded_slots, tiles, first_layer,
    DTYPE: tl.constexpr, BITS: tl.constexpr, BY_CHANNEL: tl.constexpr, SHAPE: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    TOP: tl.constexpr = (1 << BITS) - 1
    QUARTER: tl.constexpr = SHAPE[2] // 4
    WIDTH: tl.constexpr = SHAPE[3]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        places, first_bytes, bounds = _locate(
            tile, addresses, device_slots, coded, coded_slots, first_layer, DTYPE, BITS, SHAPE, BYTES
        )
        # As four tensors, so that the numbers of a word meet in one thread.
        quarters = [tl.load(places + index * QUARTER * SHAPE[4]).to(tl.float32) for index in (0, 1, 2, 3)]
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
                _store_bounds(bounds + index * QUARTER + tl.arange(0, QUARTER)[:, None], SHAPE[2], low, high)
            per_step = 1 / tl.maximum(high / TOP - low / TOP, _LEAST_STEP)
            codes = tl.minimum((numbers - low) * per_step + _ROUNDER, _ROUNDER + TOP)
            words |= (codes.to(tl.uint32, bitcast=True) & TOP) << BITS * index
        for index in tl.static_range(BITS // 2):
            tl.store(first_bytes + index * QUARTER * WIDTH, (words >> 8 * index).to(tl.uint8))


@triton.jit
def _store_bounds(places, COUNT: tl.constexpr, low, high):
    tl.store(places, low.to(places.dtype.element_ty))
    tl.store(places + COUNT, high.to(places.dtype.element_ty))


@triton.jit(do_not_specialize=["tiles", "first_layer"])
def _decode(
    addresses, device_slots, coded, coded_slots, tiles, first_layer,
    DTYPE: tl.constexpr, BITS: tl.constexpr, BY_CHANNEL: tl.constexpr, SHAPE: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    TOP: tl.constexpr = (1 << BITS) - 1
    QUARTER: tl.constexpr = SHAPE[2] // 4
    WIDTH: tl.constexpr = SHAPE[3]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        places, first_bytes, bounds = _locate(
            tile, addresses, device_slots, coded, coded_slots, first_layer, DTYPE, BITS, SHAPE, BYTES
        )
        # As one vector, since the compiler would repeat a smaller load in every thread that needs it, across the bus.
        both = tl.load(bounds + tl.arange(0, 2 * (WIDTH if BY_CHANNEL else SHAPE[2])))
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
        tl.store(places[None] + quarter * QUARTER * SHAPE[4], tl.where(codes == TOP, high, numbers).to(DTYPE))
