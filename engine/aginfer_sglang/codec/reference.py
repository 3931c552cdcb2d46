"""The codecs in torch. They serve the CPU engine, and are what the kernels are tested against.

Slots come in whole pages. `host` has a row of bytes for each page.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from aginfer_sglang.codec.layout import QUARTERS, ExactLayout, Layout, Plane

Rows = Sequence[Sequence[Tensor]]
"""For each plane, each layer's KV on the device: a row for each slot."""

_LAST_CODE = 15
_BATCH_NUMBERS = 2**22
"""The exact codec works on so many at a time, which bounds the memory that it needs."""


def pages_of(slots: Tensor, page_size: int) -> Tensor:
    return slots[::page_size].cpu() // page_size


def escape_counts(layout: ExactLayout, host: Tensor, slots: Tensor) -> Tensor:
    """For each page of these slots. One with more than `layout.reserve` must not be decoded."""
    return host[:, layout.parts.escape_count].view(torch.int32)[pages_of(slots, layout.page_size), 0]


class ExactReference:
    def __init__(self, layout: ExactLayout, rows: Rows, host: Tensor) -> None:
        self._layout = layout
        self._rows = [[layer.view(torch.int16) for layer in layers] for layers in rows]
        parts, tiles, width = layout.parts, layout.layers * layout.layer_tiles, layout.tile_width
        self._words = host[:, parts.words].view(torch.int16).unflatten(1, (tiles, 3, -1, width))
        self._bases = host[:, parts.bases].unflatten(1, (tiles, -1))
        self._count = host[:, parts.escape_count].view(torch.int32)
        self._escapes = host[:, parts.escapes].view(torch.int32)
        self._spans = host[:, parts.spans].view(torch.int32).unflatten(1, (tiles, 2))
        self._halves = layout.item_bytes // 2
        lower_shape = tiles, layout.page_size, width, self._halves - 1
        self._lower_halves = host[:, parts.lower_halves].view(torch.int16).unflatten(1, lower_shape)

    def encode(self, device_slots: Tensor, host_slots: Tensor) -> None:
        layout = self._layout
        for slots, pages in self._batches(device_slots, host_slots):
            rows = torch.cat([plane[layer][slots] for layer in range(layout.layers) for plane in self._rows], dim=1)
            tiles = rows.view(len(pages), layout.page_size, -1, layout.tile_width, self._halves).transpose(1, 2)
            self._lower_halves[pages] = tiles[..., :-1]
            self._encode(tiles[..., -1].contiguous(), pages)

    def decode(self, layers: range, device_slots: Tensor, host_slots: Tensor) -> None:
        targets = [plane[layer] for layer in layers for plane in self._rows]
        tiles = slice(layers.start * self._layout.layer_tiles, layers.stop * self._layout.layer_tiles)
        for slots, pages in self._batches(device_slots, host_slots):
            halves = torch.cat([self._lower_halves[pages, tiles], self._decode(pages, tiles)[..., None]], dim=-1)
            rows = halves.transpose(1, 2).reshape(len(slots), -1)
            for target, part in zip(targets, rows.split([each.shape[1] for each in targets], dim=1), strict=True):
                target[slots] = part

    def _batches(self, device_slots: Tensor, host_slots: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        layout = self._layout
        tokens = layout.page_size * max(1, _BATCH_NUMBERS // layout.numbers)
        for at in range(0, len(host_slots), tokens):
            yield device_slots[at : at + tokens], pages_of(host_slots[at : at + tokens], layout.page_size)

    def _encode(self, numbers: Tensor, pages: Tensor) -> None:
        """`numbers` is by page, tile, token and channel."""
        shared, reserve = self._layout.channels_per_base, self._layout.reserve
        exponents = numbers >> 7 & 255
        bases = exponents.amax(2).unflatten(2, (-1, shared)).amax(3)
        codes = (bases.repeat_interleave(shared, 2)[:, :, None] - exponents).clamp(max=_LAST_CODE)
        rests = (numbers & 127 | numbers >> 8 & 128).chunk(QUARTERS, dim=2)
        packed = sum(quarter << 4 * index for index, quarter in enumerate(codes.chunk(QUARTERS, dim=2)))
        self._words[pages] = torch.stack([rests[0] | rests[1] << 8, rests[2] | rests[3] << 8, packed], dim=2)
        self._bases[pages] = bases.byte()

        escaped = ((codes == _LAST_CODE) & (exponents != 0)).flatten(2)
        counts = escaped.sum(2, dtype=torch.int32)
        ends = counts.cumsum(1, dtype=torch.int32)
        self._count[pages] = ends[:, -1:]
        self._spans[pages] = torch.stack([ends - counts, ends], dim=2).clamp(max=reserve)
        page, tile, place = escaped.nonzero(as_tuple=True)
        escapes, at = (place << 16 | numbers.flatten(2)[page, tile, place].long() & 0xFFFF).int(), _ranks(ends[:, -1])
        self._escapes[pages[page[at < reserve]], at[at < reserve]] = escapes[at < reserve]

    def _decode(self, pages: Tensor, tiles: slice) -> Tensor:
        early, late, packed = self._words[pages, tiles].unbind(2)
        bases = self._bases[pages, tiles].short().repeat_interleave(self._layout.channels_per_base, 2)[:, :, None]
        codes = torch.cat([packed >> 4 * index for index in range(QUARTERS)], dim=2) & _LAST_CODE
        rests = torch.cat([early, early >> 8, late, late >> 8], dim=2)
        numbers = (rests & 128) << 8 | (bases - codes).masked_fill(codes == _LAST_CODE, 0) << 7 | rests & 127

        starts, ends = self._spans[pages, tiles].flatten(0, 1).unbind(1)
        tile = torch.repeat_interleave(ends - starts).long()
        escapes = self._escapes[pages[tile // numbers.shape[1]], starts[tile] + _ranks(ends - starts)]
        numbers.flatten(2).flatten(0, 1)[tile, escapes >> 16] = escapes.short()
        return numbers


def _ranks(counts: Tensor) -> Tensor:
    """Counts from zero up to each of `counts` in turn."""
    starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    return torch.arange(len(starts)) - starts


class LossyReference:
    def __init__(self, layout: Layout, rows: Rows, host: Tensor) -> None:
        self._layout = layout
        self._rows = rows
        self._host = host.view(len(host), layout.layers, layout.layer_bytes)

    def encode(self, device_slots: Tensor, host_slots: Tensor) -> None:
        layout, pages = self._layout, pages_of(host_slots, self._layout.page_size)
        for index, plane in enumerate(layout.planes):
            for layer, rows in enumerate(self._rows[index]):
                tiles = _as_bytes(rows)[device_slots].view(rows.dtype)
                tiles = tiles.view(len(pages), layout.page_size, plane.tiles, plane.tile_width).transpose(1, 2)
                self._host[pages, layer, self._span(index)] = _encode(tiles, plane, layout.bits).flatten(1).cpu()

    def decode(self, layers: range, device_slots: Tensor, host_slots: Tensor) -> None:
        layout, pages = self._layout, pages_of(host_slots, self._layout.page_size)
        for layer, (index, plane) in product(layers, enumerate(layout.planes)):
            rows = self._rows[index][layer]
            records = self._host[pages, layer, self._span(index)].to(rows.device)
            tiles = _decode(
                records.view(len(pages), plane.tiles, layout.record_bytes(plane)), plane, layout, rows.dtype
            )
            _as_bytes(rows)[device_slots] = _as_bytes(tiles.transpose(1, 2).reshape(-1, rows.shape[1]).contiguous())

    def _span(self, index: int) -> slice:
        return slice(*self._layout.plane_starts[index : index + 2])


def _encode(tiles: Tensor, plane: Plane, bits: int) -> Tensor:
    numbers, top = tiles.float(), 2**bits - 1
    low, high = numbers.aminmax(dim=-2 if plane.by_channel else -1, keepdim=True)
    step = high / top - low / top
    codes = torch.where(step > 0, (numbers - low) / step + 0.5, 0).clamp(0, top).long()
    words: Tensor = sum(quarter << bits * index for index, quarter in enumerate(codes.chunk(QUARTERS, dim=-2)))
    parts = [(words >> 8 * index & 255).byte() for index in range(bits // 2)]
    parts += [_as_bytes(bound.to(tiles.dtype).flatten(2).contiguous()) for bound in (low, high)]
    return torch.cat([part.flatten(2) for part in parts], dim=2)


def _decode(records: Tensor, plane: Plane, layout: Layout, dtype: torch.dtype) -> Tensor:
    bits, top, code_bytes = layout.bits, 2**layout.bits - 1, layout.code_bytes(plane)
    parts = records[..., :code_bytes].unflatten(2, (bits // 2, layout.page_size // QUARTERS, plane.tile_width)).long()
    words = sum(part << 8 * index for index, part in enumerate(parts.unbind(2)))
    codes = torch.cat([words >> bits * index & top for index in range(QUARTERS)], dim=2)
    bounds = records[..., code_bytes:].contiguous().view(dtype).float()
    low, high = (bound.unsqueeze(-2 if plane.by_channel else -1) for bound in bounds.chunk(2, dim=2))
    numbers = torch.minimum(low + codes * (high / top - low / top), high)
    return torch.where(codes == top, high, numbers).to(dtype)


def _as_bytes(tensor: Tensor) -> Tensor:
    """torch cannot index FP8."""
    return tensor.view(torch.uint8)
