"""The exact codec's kernels, for bfloat16. One launch covers both planes of any run of layers.

Numbers and coded words are both 16 bits wide and have a quarter's shape. So a thread keeps the same channels from its
load to its store, and moves 16 bytes at a time on both sides.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from typing_extensions import override

from aginfer_sglang.codec.kernels.base import A_BLOCK_A_TILE, Kernels, kernel
from aginfer_sglang.codec.layout import ExactLayout
from aginfer_sglang.codec.reference import Rows

_LAST_CODE = tl.constexpr(15)
_NO_ESCAPE = tl.constexpr(2**31 - 1)
_ESCAPES_AT_ONCE = tl.constexpr(128)
_NUMBERS_PER_WARP = 2048
_DECODE_WARPS = 128
"""They keep 384 KiB in flight, which all but fills an H200's bus. More slow the forward pass, and gain little."""


class ExactKernels(Kernels):
    def __init__(self, layout: ExactLayout, rows: Rows, host: Tensor) -> None:
        super().__init__(layout, rows[0][0].device, host)
        self.warps = max(1, layout.page_size * layout.tile_width // _NUMBERS_PER_WARP)
        self.decode_blocks = _DECODE_WARPS // self.warps
        self._layout = layout
        width, parts = layout.tile_width, layout.parts
        planes = [plane[layer] for layer in range(layout.layers) for plane in rows]
        self._addresses = self._table([tile.data_ptr() for plane in planes for tile in plane.split(width, dim=1)])
        self._constants = {
            "SHAPE": (layout.page_size, width, layout.channels_per_base, layout.reserve),
            "ROWS": (layout.layer_tiles, layout.widths[0] // width, rows[0][0].stride(0), rows[-1][0].stride(0)),
            "BYTES": (layout.page_bytes, parts.bases.start, parts.escapes.start, parts.spans.start),
        }

    @override
    def decode(self, layers: range, device_slots: Tensor, host_slots: Tensor) -> None:
        self._launch(_decode, self.decode_blocks, layers, device_slots, self._host, host_slots)

    @override
    def _stage(self, device_slots: Tensor, staging: Tensor, staging_slots: Tensor) -> None:
        staging[:, self._layout.parts.escape_count].zero_()
        self._launch(_encode, A_BLOCK_A_TILE, range(self._layout.layers), device_slots, staging, staging_slots)

    def _launch(
        self, function: Any, blocks: int, layers: range, device_slots: Tensor, coded: Tensor, coded_slots: Tensor
    ) -> None:
        if tiles := len(device_slots) // self._page_size * len(layers) * self._layout.layer_tiles:
            function[(min(blocks, tiles),)](
                *(self._addresses, device_slots, coded, coded_slots, tiles, layers.start, len(layers)),
                **self._constants,
                num_warps=self.warps,
            )


@triton.jit
def _locate(index, addresses, device_slots, coded, coded_slots, first_layer, layers, SHAPE, ROWS, BYTES):
    """A tile's first number and row stride; its first block of words, its bases and its span; and the reserve."""
    PAGE: tl.constexpr = SHAPE[0]
    WIDTH: tl.constexpr = SHAPE[1]
    BASES: tl.constexpr = WIDTH // SHAPE[2]
    page, tile = index // (layers * ROWS[0]), first_layer * ROWS[0] + index % (layers * ROWS[0])
    stride = tl.where(tile % ROWS[0] < ROWS[1], ROWS[2], ROWS[3])
    first = tl.multiple_of(tl.load(addresses + tile).to(tl.pointer_type(tl.uint16)), 16)
    first += tl.load(device_slots + page * PAGE).to(tl.int64) * stride

    start = coded + tl.load(coded_slots + page * PAGE).to(tl.int64) // PAGE * BYTES[0]
    words = tl.multiple_of((start + tile * (PAGE * WIDTH * 3 // 2)).to(tl.pointer_type(tl.uint16)), 16)
    bases = start + BYTES[1] + tile * BASES + tl.arange(0, BASES)
    span = (start + BYTES[3]).to(tl.pointer_type(tl.int64)) + tile
    return first, stride, words, bases, span, (start + BYTES[2]).to(tl.pointer_type(tl.int32))


@triton.jit
def _by_channel(bases, WIDTH: tl.constexpr):
    COUNT: tl.constexpr = bases.shape[0]
    return tl.reshape(tl.broadcast_to(bases[:, None], COUNT, WIDTH // COUNT), WIDTH)[None, :]


@triton.jit
def _escapes(numbers, base):
    exponents = numbers >> 7 & 255
    return (base - exponents >= _LAST_CODE) & (exponents != 0)


@kernel
def _encode(
    addresses, device_slots, coded, coded_slots, tiles, first_layer, layers,
    SHAPE: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    QUARTER: tl.constexpr = SHAPE[0] // 4
    WIDTH: tl.constexpr = SHAPE[1]
    RESERVE: tl.constexpr = SHAPE[3]
    first, stride, words, bases, span, reserve = _locate(
        tl.program_id(0), addresses, device_slots, coded, coded_slots, first_layer, layers, SHAPE, ROWS, BYTES
    )
    token, channel = tl.arange(0, QUARTER)[:, None], tl.arange(0, WIDTH)[None, :]
    place, places = token * WIDTH + channel, first + token * stride + channel
    # As four tensors, so that the numbers of a word meet in one thread.
    quarters = [tl.load(places + each * QUARTER * stride).to(tl.int32) for each in (0, 1, 2, 3)]
    exponents = [quarters[each] >> 7 & 255 for each in (0, 1, 2, 3)]
    largest = tl.maximum(tl.maximum(exponents[0], exponents[1]), tl.maximum(exponents[2], exponents[3]))
    largest = tl.max(tl.reshape(tl.max(largest, 0), WIDTH // SHAPE[2], SHAPE[2]), 1)
    tl.store(bases, largest.to(tl.uint8))

    base, codes, counts = _by_channel(largest, WIDTH), tl.zeros_like(place), tl.zeros_like(place)
    for each in tl.static_range(4):
        codes |= tl.minimum(base - exponents[each], _LAST_CODE) << 4 * each
        counts += _escapes(quarters[each], base)
    rests = [quarters[each] & 127 | quarters[each] >> 8 & 128 for each in (0, 1, 2, 3)]
    tl.store(words + place, (rests[0] | rests[1] << 8).to(tl.uint16))
    tl.store(words + QUARTER * WIDTH + place, (rests[2] | rests[3] << 8).to(tl.uint16))
    tl.store(words + 2 * QUARTER * WIDTH + place, codes.to(tl.uint16))

    count, start, end = tl.sum(counts), 0, 0
    if count > 0:
        # The page's count lies just before its reserve.
        start = tl.minimum(tl.atomic_add(reserve - 1, count, sem="relaxed"), RESERVE)
        end = start
        # A tile has about one escape. Reading it again and taking them one by one needs half the registers of a scan.
        for quarter in range(4):
            numbers = tl.load(places + quarter * QUARTER * stride).to(tl.int32)
            escapes = tl.where(_escapes(numbers, base), (quarter * QUARTER * WIDTH + place) << 16 | numbers, _NO_ESCAPE)
            escape = tl.min(escapes)
            while (escape != _NO_ESCAPE) & (end < RESERVE):
                tl.store(reserve + end, escape)
                escape, end = tl.min(tl.where(escapes > escape, escapes, _NO_ESCAPE)), end + 1
    tl.store(span, tl.cast(end, tl.int64) << 32 | start)


@kernel
def _decode(
    addresses, device_slots, coded, coded_slots, tiles, first_layer, layers,
    SHAPE: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    QUARTER: tl.constexpr = SHAPE[0] // 4
    WIDTH: tl.constexpr = SHAPE[1]
    token, channel = tl.arange(0, QUARTER)[:, None], tl.arange(0, WIDTH)[None, :]
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        first, stride, words, bases, span, reserve = _locate(
            index, addresses, device_slots, coded, coded_slots, first_layer, layers, SHAPE, ROWS, BYTES
        )
        # All are asked for before any is used, so a tile with no escapes waits for the bus once.
        blocks = [tl.load(words + (each * QUARTER + token) * WIDTH + channel) for each in (0, 1, 2)]
        ends = tl.load(span)
        base = _by_channel(tl.load(bases), WIDTH).to(tl.int32)
        for each in tl.static_range(4):
            rest = blocks[each // 2].to(tl.int32) >> each % 2 * 8
            code = blocks[2].to(tl.int32) >> 4 * each & _LAST_CODE
            numbers = (rest & 128) << 8 | tl.where(code == _LAST_CODE, 0, base - code) << 7 | rest & 127
            tl.store(first + (each * QUARTER + token) * stride + channel, numbers.to(tl.uint16))

        end = (ends >> 32).to(tl.int32)
        for start in range(ends.to(tl.int32), end, _ESCAPES_AT_ONCE):
            at = start + tl.arange(0, _ESCAPES_AT_ONCE)
            escapes = tl.load(reserve + at, mask=at < end, other=0)
            # An escape overwrites what another thread has just stored.
            tl.debug_barrier()
            place = escapes >> 16
            tl.store(first + place // WIDTH * stride + place % WIDTH, escapes.to(tl.uint16), mask=at < end)
