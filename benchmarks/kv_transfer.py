"""Copies between HBM and DRAM: each codec, beside SGLang's own host pool and a plain pinned copy. It needs a GPU.

The KV has the shape of Qwen2.5-7B's, in pages of 64 tokens that lie scattered in both tiers. A plain copy moves the
uncoded bytes in one piece, and so shows the most that the bus can do, and the least that a copy slows others.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from aginfer.protocol import CODEC_BITS
from aginfer_sglang.adapter.coded_pool import CodedHostPool

PAGE, LAYERS, HEADS, HEAD_WIDTH = 64, 28, 4, 128
TOKEN_BYTES = 2 * LAYERS * HEADS * HEAD_WIDTH * 2
Copy = Callable[[], object]


class Rig:
    def __init__(self, tokens: int, device: str) -> None:
        self.tokens, self.device = tokens, device
        self.pool = MHATokenToKVPool(tokens, PAGE, torch.bfloat16, HEADS, HEAD_WIDTH, LAYERS, device, False)
        for layer in (*self.pool.k_buffer, *self.pool.v_buffer):
            layer.normal_()
        self._options = {"host_size": 0, "page_size": PAGE, "layout": "page_first", "io_backend": "kernel"}

    def stock_pool(self) -> Any:
        return MHATokenToKVPoolHost(
            self.pool.get_device_pool_infos()[0].buffer_info,
            1.0,
            device_capacity_tokens=self.tokens,
            start_layer=0,
            end_layer=LAYERS,
            write_back_staging=self.pool.hicache_write_back_staging,
            **self._options,
        )

    def coded_pool(self, bits: int) -> CodedHostPool:
        return CodedHostPool(self.pool, (), bits, ratio=0, host_token_capacity=self.tokens, **self._options)

    def copies(self, host: Any, tokens: int) -> tuple[Copy, Copy]:
        """Down, and up, as SGLang's transfer engine calls them."""
        there, here = (self._slots(tokens) for _ in range(2))
        there_when_saving = there.cpu() if host.can_use_write_back_jit else there

        def load() -> None:
            for layer in range(LAYERS):
                host.load_to_device_per_layer(self.pool, there, here, layer, "kernel")

        return lambda: host.backup_from_device_all_layer(self.pool, there_when_saving, here, "kernel"), load

    def _slots(self, tokens: int) -> torch.Tensor:
        pages = torch.randperm(self.tokens // PAGE)[: tokens // PAGE]
        return (pages[:, None] * PAGE + torch.arange(PAGE)).flatten().to(self.device)


def milliseconds(work: Copy, repeats: int = 5) -> float:
    work()
    samples = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return statistics.median(samples)


class Decoding:
    """Stands for other requests: a batch of 16 through as many weights as a 7B model has."""

    def __init__(self) -> None:
        weights = torch.zeros(16, 8192, 4096, dtype=torch.bfloat16, device="cuda")
        batch, self._graph, self._side = weights[0, :16].clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._kept = weights, batch @ weights[0].T, batch
        with torch.cuda.graph(self._graph):
            for index in range(14 * len(weights)):
                batch @ weights[index % len(weights)].T

    def step_ms(self, copy: Copy) -> float:
        """Of a step while the copy runs, which must outlast several. Asking for a copy takes time, so they go first."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for mark in marks:
            self._graph.replay()
            mark.record()
        with torch.cuda.stream(self._side):
            for _ in range(2):
                copy()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))


def report(
    name: str,
    token_bytes: int,
    sizes: list[int],
    copies: Callable[[int], tuple[Copy, Copy]],
    others: Decoding,
    plain: tuple[Copy, Copy],
) -> None:
    for index, direction in enumerate(("down", "up")):
        times_ms = [milliseconds(copies(tokens)[index]) for tokens in sizes]
        cells = (
            f"{ms:.2f} ms, {tokens * token_bytes / ms / 1e6:.1f} GB/s"
            for tokens, ms in zip(sizes, times_ms, strict=True)
        )
        slowdown = others.step_ms(copies(sizes[-1])[index]) / others.step_ms(plain[index])
        print(f"| {name} | {direction} | {' | '.join(cells)} | {slowdown:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 16384, 131072])
    sizes = sorted(parser.parse_args().tokens)
    rig, others = Rig(sizes[-1], "cuda"), Decoding()
    print(
        torch.cuda.get_device_name(), f"| Copy | Way | {' | '.join(map(str, sizes))} | Decoding beside it |", sep="\n"
    )

    pinned = torch.empty(sizes[-1], TOKEN_BYTES, dtype=torch.uint8, pin_memory=True)
    on_gpu = torch.empty_like(pinned, device="cuda")

    def plain(tokens: int) -> tuple[Copy, Copy]:
        there, here = pinned[:tokens], on_gpu[:tokens]
        return lambda: there.copy_(here, non_blocking=True), lambda: here.copy_(there, non_blocking=True)

    report("Plain", TOKEN_BYTES, sizes, plain, others, plain(sizes[-1]))
    builders = {name: partial(rig.coded_pool, bits) for name, bits in CODEC_BITS.items()} | {"SGLang": rig.stock_pool}
    for name, build in builders.items():
        host = build()
        report(name, host.size_per_token, sizes, partial(rig.copies, host), others, plain(sizes[-1]))
        host.destroy()


if __name__ == "__main__":
    main()
