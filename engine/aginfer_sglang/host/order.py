"""Keeps one rank from reading a shared page before another's write has landed, or rewriting it under another's read.

Every rank starts the same copies in the same order, so each copy has one number on all of them. Before it starts one, a
rank posts that number with a checksum of the slots, and waits for the others' posts: ranks whose slots differ stop
before a byte moves. When the copy has ended, the device posts the number again, from the copy's own stream. A new copy
waits only for unfinished ones that touch its pages, which is rare, so copies go on running beside the forward pass.

None of this depends on what SGLang has locked, or on when it takes a copy to have ended.
"""

import os
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aginfer_sglang.host.memory import Sharers

_RING = 256
"""The most copies that can be unfinished."""
_POLL_INTERVAL_S = 20e-6


class Access(NamedTuple):
    """The slots of one pool that a copy reads or writes."""

    pool: str
    slots: torch.Tensor
    page_size: int

    @property
    def pages(self) -> Any:
        slots = self.slots.numpy()
        return (slots if len(slots) % self.page_size else slots[:: self.page_size]) // self.page_size

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.slots.contiguous().numpy(), zlib.crc32(self.pool.encode()))


class _Copy(NamedTuple):
    number: int
    is_write: bool
    accesses: Sequence[Access]

    def touches(self, accesses: Sequence[Access]) -> bool:
        pairs = ((ours, theirs) for ours in self.accesses for theirs in accesses if ours.pool == theirs.pool)
        return any(np.isin(ours.pages, theirs.pages).any() for ours, theirs in pairs)


class CopyOrder:
    """One thread of each rank starts copies. Any thread may wait."""

    def __init__(self, sharers: Sharers, device: torch.device, pin: Callable[[torch.Tensor], None]) -> None:
        """A collective, which ends by checking that all ranks see what each one's device writes."""
        self._sharers = sharers
        self._device = device
        self.is_writer = sharers.index == 0
        """Ranks' KV may differ in its last bits, so only one copies it down."""
        self._last_number = 0
        self._unfinished: list[_Copy] = []
        """Replaced and never changed, so that another thread can walk it."""
        count = 2 * _RING * len(sharers.ranks)
        memory = sharers.map(count * 8)
        sharers.agree("register shared memory with its GPU", lambda: pin(memory))
        begun, self._ended_cells = memory.view(torch.int64)[:count].view(2, _RING, -1)
        self._begun, self._ended = begun.numpy(), self._ended_cells.numpy()

        def post_and_wait(cell: torch.Tensor) -> None:
            self._post(cell, 1)
            torch.get_device_module(device).synchronize()

        sharers.check_all_see(self._ended_cells[0], post_and_wait)

    def begin(self, accesses: Sequence[Access], *, is_write: bool) -> None:
        """Returns once this copy may start. `end` must follow it."""
        number = self._last_number = self._last_number + 1
        self._agree_on(number, is_write + sum(access.checksum for access in accesses))
        self._unfinished = [copy for copy in self._unfinished if not self._has_ended(copy)]
        for earlier in self._unfinished:
            if earlier.number == number - _RING or ((is_write or earlier.is_write) and earlier.touches(accesses)):
                self._await(earlier)
        self._unfinished = [*self._unfinished, _Copy(number, is_write, accesses)]

    def end(self) -> None:
        """Call it on the copy's stream, once this rank's part is queued there, even if it has none."""
        index = self._sharers.index
        self._post(self._ended_cells[self._last_number % _RING, index : index + 1], self._last_number)

    def await_writes_to(self, access: Access) -> None:
        for copy in self._unfinished:
            if copy.is_write and not self._has_ended(copy) and copy.touches([access]):
                self._await(copy)

    def await_all(self) -> None:
        """Those that have begun by now."""
        for copy in self._unfinished:
            self._await(copy)

    def _post(self, cell: torch.Tensor, number: int) -> None:
        cell.copy_(torch.full((1,), number, dtype=torch.int64, device=self._device), non_blocking=True)

    def _agree_on(self, number: int, checksum: int) -> None:
        posts, own = self._begun[number % _RING], number << 24 | checksum % (1 << 24)
        posts[self._sharers.index] = own
        self._poll(lambda: bool(posts.min() >> 24 >= number))
        if (posts != own).any():
            raise RuntimeError("aginfer: the ranks that share a host tier disagree on its slots: pass --no-one-copy")

    def _has_ended(self, copy: _Copy) -> bool:
        return bool(self._ended[copy.number % _RING].min() >= copy.number)

    def _await(self, copy: _Copy) -> None:
        self._poll(lambda: self._has_ended(copy))

    def _poll(self, is_so: Callable[[], bool]) -> None:
        """With no time limit, since SGLang's watchdog ends a rank that hangs."""
        while not is_so():
            for rank, pid in zip(self._sharers.ranks, self._sharers.pids, strict=True):
                # The link goes as the process dies, even if nobody has reaped it.
                if not os.path.exists(f"/proc/{pid}/exe") and not is_so():
                    raise RuntimeError(f"aginfer: rank {rank}, which shares this host tier, has died")
            time.sleep(_POLL_INTERVAL_S)
