"""Copies between HBM and DRAM: each codec, beside SGLang's own host pool and a plain pinned copy. It needs a GPU.

The KV has the shape of Qwen2.5-7B's, in pages of 64 tokens that lie scattered in both tiers. A plain copy moves the
uncoded bytes in one piece, and so shows the most that the bus can do, and the least that a copy slows others.
`--sweep` goes on to vary each of the kernels' settings in turn. `--rehearse` runs it all on a CPU, on a little KV
and with the kernels in Triton's interpreter. Its times mean nothing.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any
from unittest import mock

if IS_REHEARSAL := "--rehearse" in sys.argv:
    # Both are read as modules are imported.
    os.environ |= {"TRITON_INTERPRET": "1", "SGLANG_PLATFORM": "aginfer_cpu"}

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from aginfer.protocol import CODEC_BITS
from aginfer_sglang.adapter.capacity.coded_pool import CodedHostPool, Source
from aginfer_sglang.adapter.cpu import copies
from aginfer_sglang.codec.kernels import exact, lossy

PAGE, HEAD_WIDTH = 64, 128
DEVICE, LAYERS, HEADS, REPEATS = ("cpu", 2, 1, 1) if IS_REHEARSAL else ("cuda", 28, 4, 5)
TOKEN_BYTES = 2 * LAYERS * HEADS * HEAD_WIDTH * 2
BACKEND, LAYOUT = ("direct", "layer_first") if IS_REHEARSAL else ("kernel", "page_first")
SETTINGS = [
    ("exact", exact, "_DECODE_WARPS", [64, 96, 160, 224, 320, 528]),
    ("exact", exact, "_NUMBERS_PER_WARP", [1024, 4096]),
    ("exact", CodedHostPool, "launch_bytes", [1, 2**22, 2**24, 2**26]),
    ("exact", exact.ExactKernels, "staging_bytes", [2**23, 2**24, 2**26]),
    ("q6", lossy.LossyKernels, "decode_blocks", [24, 32, 44, 80]),
]
Copy = Callable[[], object]
Copies = Callable[[int], tuple[Copy, Copy]]
"""Down and up, for so many tokens."""
gpu = torch.get_device_module(DEVICE)


class Mark:
    """A moment in the current stream's work."""

    def __init__(self) -> None:
        self._made_at, self._event = time.perf_counter(), None if IS_REHEARSAL else gpu.Event(enable_timing=True)
        if self._event:
            self._event.record()

    def ms_until(self, later: "Mark") -> float:
        gpu.synchronize()
        return self._event.elapsed_time(later._event) if self._event else 1e3 * (later._made_at - self._made_at)


class Rig:
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.pool = MHATokenToKVPool(tokens, PAGE, torch.bfloat16, HEADS, HEAD_WIDTH, LAYERS, DEVICE, False)
        self._layers = [*self.pool.k_buffer, *self.pool.v_buffer]
        for layer in self._layers:
            layer.normal_()

    @contextlib.contextmanager
    def host_pool(self, codec: str) -> Iterator[Any]:
        options = {"host_to_device_ratio": 1.0, "host_size": 0, "layout": LAYOUT, "io_backend": BACKEND}
        if codec == "none":
            host = MHATokenToKVPoolHost(
                self.pool.get_device_pool_infos()[0].buffer_info,
                page_size=PAGE,
                device_capacity_tokens=self.tokens,
                start_layer=0,
                end_layer=LAYERS,
                write_back_staging=self.pool.hicache_write_back_staging,
                **options,
            )
        else:
            host = CodedHostPool(Source.of(codec, [self.pool], PAGE), **options)
        if codec in ("none", "exact"):
            self._check(host)
        yield host
        host.destroy()

    def copies(self, host: Any, tokens: int) -> tuple[Copy, Copy]:
        """As SGLang's transfer engine calls them."""
        there, here = (self._slots(tokens) for _ in range(2))
        there_on_cpu = there.cpu()
        there_when_saving = there_on_cpu if host.can_use_write_back_jit else there

        def load() -> None:
            assert not (isinstance(host, CodedHostPool) and host.has_overflowed(there_on_cpu))
            for layer in range(LAYERS):
                host.load_to_device_per_layer(self.pool, there, here, layer, BACKEND)

        save = host.backup_from_device_all_layer
        save(self.pool, there_when_saving, here, BACKEND)
        return lambda: save(self.pool, there_when_saving, here, BACKEND), load

    def _check(self, host: Any) -> None:
        """A time counts only for a copy that returns every bit."""
        _, load = self.copies(host, self.tokens)
        before = [layer[: self.tokens].clone() for layer in self._layers]
        for layer in self._layers:
            layer[: self.tokens] = 0
        load()
        assert all(layer[: self.tokens].equal(was) for layer, was in zip(self._layers, before, strict=True))

    def _slots(self, tokens: int) -> torch.Tensor:
        pages = torch.randperm(self.tokens // PAGE)[: tokens // PAGE]
        return (pages[:, None] * PAGE + torch.arange(PAGE)).flatten().to(DEVICE)


def milliseconds(work: Copy) -> float:
    def once() -> float:
        start = Mark()
        work()
        return start.ms_until(Mark())

    once()
    return statistics.median(once() for _ in range(REPEATS))


def asking_ms(work: Copy) -> float:
    """How long the caller is held. The scheduler starts no step meanwhile."""
    gpu.synchronize()
    started = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - started)


class Decoding:
    """Stands for other requests: a batch of 16 through as many weights as a 7B model has."""

    def __init__(self) -> None:
        weights = torch.randn(16, *(16, 16) if IS_REHEARSAL else (8192, 4096), dtype=torch.bfloat16, device=DEVICE)
        batch, self._side = weights[0, :16].clone(), gpu.Stream()

        def step() -> None:
            for index in range(14 * len(weights)):
                batch @ weights[index % len(weights)].T

        self._step = self._kept = step
        step()
        if not IS_REHEARSAL:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            self._step = graph.replay

    def step_ms(self, copy: Copy) -> float:
        """Of a step while the copy runs, which must outlast several. Asking for a copy takes time, so they go first."""
        gpu.synchronize()
        marks = []
        for _ in range(6):
            self._step()
            marks.append(Mark())
        with gpu.stream(self._side):
            for _ in range(2):
                copy()
        return statistics.median(start.ms_until(end) for start, end in pairwise(marks))


class Table:
    def __init__(self, sizes: list[int]) -> None:
        self._sizes, self._others, self._stock_ms = sizes, Decoding(), {}
        self._pinned = torch.empty(sizes[-1], TOKEN_BYTES, dtype=torch.uint8, pin_memory=not IS_REHEARSAL)
        self._on_gpu = torch.empty_like(self._pinned, device=DEVICE)
        print("Cells are milliseconds, GB/s on the bus, and the time over SGLang's.")
        print(f"| Copy | Way | {' | '.join(map(str, sizes))} | Decoding beside it | Ms to ask for it |")

    def plain(self, tokens: int) -> tuple[Copy, Copy]:
        there, here = self._pinned[:tokens], self._on_gpu[:tokens]
        return lambda: there.copy_(here, non_blocking=True), lambda: here.copy_(there, non_blocking=True)

    def add(self, name: str, token_bytes: int, copies: Copies) -> None:
        """SGLang's must come first."""
        for index, way in enumerate(("down", "up")):
            cells = []
            for tokens in self._sizes:
                ms = milliseconds(copies(tokens)[index])
                stock_ms = self._stock_ms.setdefault((way, tokens), ms)
                cells.append(f"{ms:.2f}, {tokens * token_bytes / ms / 1e6:.1f}, {ms / stock_ms:.2f}")
            steps_ms = [self._others.step_ms(each(self._sizes[-1])[index]) for each in (copies, self.plain)]
            cells += f"{steps_ms[0] / steps_ms[1]:.2f}", f"{asking_ms(copies(self._sizes[-1])[index]):.1f}"
            print(f"| {name} | {way} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 128] if IS_REHEARSAL else [1024, 16384, 131072])
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if IS_REHEARSAL:
        copies.attach()
        Source.uses_kernels = True
    print("A rehearsal" if IS_REHEARSAL else torch.cuda.get_device_name())
    rig, table = Rig(max(options.tokens)), Table(sorted(options.tokens))

    def add(name: str, codec: str) -> None:
        with rig.host_pool(codec) as host:
            table.add(name, host.size_per_token, lambda tokens: rig.copies(host, tokens))

    add("SGLang", "none")
    table.add("Plain", TOKEN_BYTES, table.plain)
    for codec in ("exact", *CODEC_BITS):
        add(codec, codec)
    for codec, owner, name, values in SETTINGS * options.sweep:
        for value in values[: 1 if IS_REHEARSAL else None]:
            with mock.patch.object(owner, name, value):
                add(f"{codec}, {name.strip('_').lower()} {value}", codec)


if __name__ == "__main__":
    main()
