"""Registering host memory with a GPU."""

import contextlib
import logging
import os

import torch
from sglang.srt.mem_cache.pool_host import common

_HUGE_PAGE_BYTES = {"2mb": 1 << 21, "1gb": 1 << 30}

_log = logging.getLogger(__name__)


def huge_page_bytes() -> int:
    """The size of page that SGLang's variables ask for, or 0."""
    size, mode = (os.environ.get(f"SGLANG_HUGEPAGE_{name}", "").strip().lower() for name in ("SIZE", "MODE"))
    return 0 if mode == "off" else _HUGE_PAGE_BYTES.get(size, 0)


class Pins:
    """The shared memory that is registered with this rank's GPU, if it has one."""

    def __init__(self, device: torch.device) -> None:
        self._has_gpu = device.type == "cuda"
        self._buffers: list[torch.Tensor] = []
        self._spare_bytes = torch.cuda.mem_get_info()[0] // 4 if self._has_gpu else 0
        """The rest of what is free is left to the forward pass."""

    def add(self, memory: torch.Tensor, unit_bytes: int | None = None) -> None:
        """A GPU may keep tables of what it has mapped in its own memory, and each now maps all of the host's pool."""
        if not self._has_gpu:
            return
        free_bytes = torch.cuda.mem_get_info()[0]
        try:
            common._cuda_host_register(memory, unit_bytes)
        except RuntimeError:
            # CUDA keeps the error until a launch reports it, which would be one of those that build private pools.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device="cuda")
            raise
        self._buffers.append(memory)
        if (taken_bytes := free_bytes - torch.cuda.mem_get_info()[0]) > 0:
            _log.info("aginfer: mapping %.1f GB of DRAM took %.2f GB of HBM", len(memory) / 1e9, taken_bytes / 1e9)
        self._spare_bytes -= taken_bytes
        if self._spare_bytes < 0:
            raise MemoryError("that takes over a quarter of the GPU's free memory. Lower --mem-fraction-static")

    @staticmethod
    def cuts(memory: torch.Tensor) -> list[int]:
        """SGLang registers much memory in pieces. These are the bytes at which all but the first begin."""
        pieces = getattr(memory, common._CUDA_HOST_REGISTERED_RANGES_ATTR, [])
        return [address - memory.data_ptr() for address, _ in pieces[1:]]

    def remove_all(self) -> None:
        while self._buffers:
            common._cuda_host_unregister(self._buffers.pop())
