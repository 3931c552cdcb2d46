"""Where each byte of a coded page is. A page holds all its layers, each cut into tiles that are coded apart."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from aginfer.protocol import EXACT_SAVED_BITS

FORMAT = 1
"""Part of a disk page's identity."""
QUARTERS = 4
"""A token from each quarter of a page makes one word of codes."""
_WIDEST_TILE = 128
_NARROWEST_TILE = 16
_EXACT_TILE_NUMBERS = 8192
_NUMBERS_PER_BASE = 64
_LINE_BYTES = 128
"""The most that a GPU asks of the bus at once."""


class Uncodable(Exception):
    pass


def check_page_size(tokens: int) -> None:
    if tokens < QUARTERS * QUARTERS or tokens.bit_count() != 1:
        raise Uncodable(f"a page of {tokens} tokens is not a power of two from 16 up")


@dataclass(frozen=True)
class Plane:
    """A layer's keys, values or latents."""

    heads: int
    head_width: int
    by_channel: bool

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def tile_width(self) -> int:
        return math.gcd(self.head_width, _WIDEST_TILE)

    @property
    def tiles(self) -> int:
        return self.width // self.tile_width


@dataclass(frozen=True)
class Layout:
    """A page under a lossy codec. A tile has all of the page's tokens, and up to a head's channels.

    Every number becomes the nearest of 2^bits even steps between two bounds: those of its channel within the page, or
    for values those of its token within the tile. Keys have a few large channels, and values do not.

    A tile's record is its codes, then its lower bounds, then its upper ones. The codes are the words' first bytes, then
    their second, and so on. The bounds are numbers of the tile itself, in the pool's own type. So they come back
    exactly, and coding a decoded page changes nothing.
    """

    bits: int
    page_size: int
    layers: int
    planes: tuple[Plane, ...]
    item_bytes: int

    def __post_init__(self) -> None:
        check_page_size(self.page_size)
        if any(plane.tile_width < _NARROWEST_TILE for plane in self.planes):
            raise Uncodable(f"a head's width is not a multiple of {_NARROWEST_TILE}")
        if self.gain <= 1:
            raise Uncodable(f"it saves nothing on KV of {8 * self.item_bytes} bits")

    def code_bytes(self, plane: Plane) -> int:
        return self.page_size * plane.tile_width * self.bits // 8

    def record_bytes(self, plane: Plane) -> int:
        bounds = plane.tile_width if plane.by_channel else self.page_size
        return self.code_bytes(plane) + 2 * bounds * self.item_bytes

    @cached_property
    def plane_starts(self) -> tuple[int, ...]:
        """Within a layer, and then the layer's end."""
        sizes = [plane.tiles * self.record_bytes(plane) for plane in self.planes]
        return tuple(sum(sizes[:index]) for index in range(len(sizes) + 1))

    @property
    def layer_bytes(self) -> int:
        return self.plane_starts[-1]

    @property
    def page_bytes(self) -> int:
        return self.layers * self.layer_bytes

    @property
    def gain(self) -> float:
        """How many times as many tokens the same bytes hold."""
        channels = sum(plane.width for plane in self.planes)
        return self.page_size * channels * self.item_bytes / self.layer_bytes


class ExactParts(NamedTuple):
    """The parts of an exact page, in order, as slices of its bytes."""

    words: slice
    """For each tile, three blocks of 16-bit words with the shape of a quarter: the signs and mantissas of the first two
    quarters, those of the last two, and the codes of all four."""
    bases: slice
    """For each tile, a byte for each channel, or in a page of under 64 tokens for each few."""
    lower_halves: slice
    """Of float32 numbers, whose upper halves are coded as bfloat16."""
    escape_count: slice
    """How many numbers escaped, as an int32. If the reserve is smaller, the page has overflowed and cannot be read."""
    escapes: slice
    """The reserve. An escape is an int32: a place in its tile, above the number's 16 bits."""
    spans: slice
    """For each tile, where its escapes start and end in the reserve, as two int32."""


@dataclass(frozen=True)
class ExactLayout:
    """A page under the exact codec. A tile has all of the page's tokens, and some channels of one plane of one layer.

    A number keeps its sign and mantissa. Its exponent becomes a code of four bits: how far it lies below a base, which
    is the largest exponent in its channel. The last code stands for an exponent of zero, and a number that no code
    fits escapes. All tiles share one reserve for escapes, since they come in bursts: a token that fills a page repeats
    each of its escapes in the first layer.
    """

    page_size: int
    layers: int
    widths: tuple[int, ...]
    """Of each plane."""
    item_bytes: int

    def __post_init__(self) -> None:
        check_page_size(self.page_size)
        if self.tile_width < _NARROWEST_TILE:
            raise Uncodable(f"a page cannot be cut into tiles of {_NARROWEST_TILE} channels or more")
        if self.gain <= 1:
            raise Uncodable("it saves nothing on pages as small as these")

    @cached_property
    def tile_width(self) -> int:
        return math.gcd(*self.widths, max(1, _EXACT_TILE_NUMBERS // self.page_size))

    @cached_property
    def layer_tiles(self) -> int:
        return sum(self.widths) // self.tile_width

    @property
    def channels_per_base(self) -> int:
        return max(1, _NUMBERS_PER_BASE // self.page_size)

    @property
    def numbers(self) -> int:
        return self.layers * self.page_size * sum(self.widths)

    @cached_property
    def parts(self) -> ExactParts:
        """The reserve takes what is left of a fixed size, but always holds two whole channels."""
        numbers, tiles = self.numbers, self.layers * self.layer_tiles
        bases = tiles * self.tile_width // self.channels_per_base
        before, spans = [numbers * 3 // 2, bases, numbers * (self.item_bytes - 2), 4], 8 * tiles
        taken = sum(before) + spans
        lines = max(
            int(numbers * (self.item_bytes - EXACT_SAVED_BITS / 8)) // _LINE_BYTES,
            math.ceil((taken + 4 * 2 * self.page_size) / _LINE_BYTES),
        )
        edges = accumulate([0, *before, lines * _LINE_BYTES - taken, spans])
        return ExactParts(*(slice(start, end) for start, end in pairwise(edges)))

    @property
    def reserve(self) -> int:
        """How many escapes a page can hold."""
        return int(self.parts.escapes.stop - self.parts.escapes.start) // 4

    @property
    def page_bytes(self) -> int:
        return int(self.parts[-1].stop)

    @property
    def gain(self) -> float:
        return self.numbers * self.item_bytes / self.page_bytes
