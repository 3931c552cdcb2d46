"""How coded pages cross the bus, whatever the codec.

Decoding reads pinned host memory itself, with a few small blocks that each walk many tiles. That is enough requests in
flight to fill the bus, and leaves the rest of the GPU to the forward pass. A kernel that writes to the host slows the
forward pass by half or more, so encoding writes to a buffer in HBM, and the copy engine takes the pages from there.
"""

from abc import ABC, abstractmethod
from itertools import cycle

import torch
import triton
from torch import Tensor

from aginfer_sglang.codec.layout import ExactLayout, Layout

A_BLOCK_A_TILE = 2**31 - 1
"""How many blocks encode. On an H200 that disturbs others least."""

kernel = triton.jit(do_not_specialize=["device_slots", "coded_slots", "tiles", "first_layer", "layers"])
"""Compiled once for a pool, so that no transfer's size or place stalls the scheduler for another compilation."""


class Kernels(ABC):
    """It takes what a reference takes, and works in order with the current stream.

    Slots are on the device, but for `encode`'s host slots, which it would have to wait for there.
    """

    decode_blocks: int
    warps = 4
    staging_bytes = 32 * 2**20

    def __init__(self, layout: Layout | ExactLayout, device: torch.device, host: Tensor) -> None:
        pages = max(1, self.staging_bytes // layout.page_bytes)
        self._page_size = layout.page_size
        self._device = device
        self._host = host
        self._streams = torch.get_device_module(device)
        self._staging_slots = torch.arange(pages * layout.page_size, device=device)
        self._lanes = [(self._streams.Stream(), host.new_empty(pages, host.shape[1], device=device)) for _ in range(2)]
        """One is filled while the other is copied."""

    def encode(self, device_slots: Tensor, host_slots: Tensor) -> None:
        page_size, batch, current = self._page_size, len(self._staging_slots), self._streams.current_stream()
        lanes = self._lanes[: triton.cdiv(len(host_slots), batch)]
        for stream, _ in lanes:
            stream.wait_stream(current)
        for here, there, (stream, staging) in zip(
            device_slots.split(batch), host_slots.cpu().split(batch), cycle(lanes)
        ):
            with self._streams.stream(stream):
                self._stage(here, staging, self._staging_slots)
                # A page at a time, since a copy must not span two of the ranges in which the host pool is pinned.
                for slot, page in zip(there[::page_size].tolist(), staging, strict=False):
                    self._host[slot // page_size].copy_(page, non_blocking=True)
        for stream, _ in lanes:
            current.wait_stream(stream)

    @abstractmethod
    def decode(self, layers: range, device_slots: Tensor, host_slots: Tensor) -> None: ...

    @abstractmethod
    def _stage(self, device_slots: Tensor, staging: Tensor, staging_slots: Tensor) -> None:
        """Encode all layers of these slots into the first pages of `staging`."""

    def _table(self, addresses: list[int]) -> Tensor:
        return torch.tensor(addresses, dtype=torch.int64, device=self._device)
