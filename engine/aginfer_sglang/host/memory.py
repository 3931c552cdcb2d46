"""Memory that several ranks of one host map. Each step is taken by all of them, or by none."""

import math
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_STRIPE_BYTES = 32 << 20
"""The ranks touch a new mapping in turns of this size, which spreads it over their NUMA nodes."""


class Unshareable(Exception):
    """Raised on every rank of the group at the same step, so that all can go on with memory of their own."""


def host_id() -> str:
    """The same for processes that can reach each other's files through /proc."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")


def largest_block(hosts: Sequence[str], alike: int) -> int:
    """How many neighbouring ranks can share, if each run of `alike` holds the same KV and `hosts` says where each is.

    All blocks are one size, since every rank's host tier must hold as many tokens.
    """
    return math.gcd(alike, *(rank for rank in range(1, len(hosts)) if hosts[rank] != hosts[rank - 1]))


class Sharers:
    """This rank's block of a process group. Making one, and each method, is a collective over the whole group."""

    def __init__(self, group: Any, alike: int) -> None:
        self._group = group
        self._rank = dist.get_rank(group)
        hosts, pids = zip(*self.agree("tell its host", lambda: (host_id(), os.getpid())), strict=True)
        size = largest_block(hosts, alike)
        self.index = self._rank % size
        self.ranks = range(self._rank - self.index, self._rank - self.index + size)
        self.pids: list[int] = [pids[rank] for rank in self.ranks]
        self._mappings: list[mmap.mmap] = []

    def agree(self, what: str, step: Callable[[], T]) -> list[T]:
        """Every rank's result of `step`, once all have taken it."""
        result, fault = None, None
        try:
            result = step()
        except Exception as error:
            fault = f"rank {self._rank} could not {what}: {error}"
        outcomes: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(outcomes, (result, fault), self._group)
        if faults := [fault for _, fault in outcomes if fault]:
            raise Unshareable(faults[0])
        return [result for result, _ in outcomes]

    def map(self, size_bytes: int, huge_page_bytes: int = 0) -> torch.Tensor:
        """Zeroed bytes, rounded up to whole pages. They have no name, and so go with the last process that has them."""
        page_bytes = huge_page_bytes or mmap.PAGESIZE
        size_bytes = max(1, -(-size_bytes // page_bytes)) * page_bytes
        descriptors: list[int] = []

        def create() -> int | None:
            if self.index:
                return None
            huge = os.MFD_HUGETLB | page_bytes.bit_length() - 1 << os.MFD_HUGE_SHIFT if huge_page_bytes else 0
            descriptors.append(os.memfd_create("aginfer-host-tier", os.MFD_CLOEXEC | huge))
            os.ftruncate(descriptors[0], size_bytes)
            return descriptors[0]

        def attach(descriptor: int | None) -> None:
            with open(f"/proc/{self.pids[0]}/fd/{descriptor}", "r+b") as file:
                if (found_bytes := os.fstat(file.fileno()).st_size) != size_bytes:
                    raise ValueError(f"it wants {size_bytes} bytes, and rank {self.ranks[0]} {found_bytes}")
                self._mappings.append(mmap.mmap(file.fileno(), size_bytes))

        try:
            first = self.agree("create shared memory", create)[self.ranks[0]]
            self.agree("map shared memory", lambda: attach(first))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        memory = torch.frombuffer(self._mappings[-1], dtype=torch.uint8)
        self.agree("fill shared memory", lambda: self._touch(memory, page_bytes))
        self.check_all_see(memory[: len(self.ranks)], lambda own: own.fill_(1))
        return memory

    def check_all_see(self, cells: torch.Tensor, write_one: Callable[[torch.Tensor], object]) -> None:
        """Each rank writes a 1 to its own cell, and must find everyone's. The cells end as zeros."""

        def look() -> None:
            if unseen := [rank for rank, cell in zip(self.ranks, cells.tolist(), strict=True) if cell != 1]:
                raise ValueError(f"that of rank {unseen[0]} is missing")

        own = cells[self.index : self.index + 1]
        self.agree("write to shared memory", lambda: write_one(own) is None)
        self.agree("see the others' writes", look)
        self.agree("write to shared memory", lambda: own.zero_() is None)

    def release(self) -> None:
        """Give all the memory back now, whatever still refers to it."""
        while self._mappings:
            self._mappings.pop().madvise(mmap.MADV_REMOVE)
        dist.barrier(self._group)

    def _touch(self, memory: torch.Tensor, page_bytes: int) -> None:
        """A page lies on the NUMA node of the process that touches it first."""
        for stripe in memory.split(max(_STRIPE_BYTES, page_bytes))[self.index :: len(self.ranks)]:
            stripe[::page_bytes] = 0
