"""One copy a host, under asynchronous copies: whether each family of SGLang's pools keeps its bytes, and what it costs.

Each rank is a process, on a GPU of its own or, if there are too few, on a shared one. They build SGLang's own pools on
one mapping, and copy through its transfer engine. First the writer's stream is held back while the others load, and
then a reader's while the writer reuses its pages. Each rank must end with the bytes that a private pool gives. The same
is then run with the waits taken out, which must go wrong. It exits with 1 if any KV is wrong with the waits in.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import msgspec
import torch
import torch.distributed as dist

import aginfer_sglang

# For the CPU's platform, if SGLANG_PLATFORM selects it.
aginfer_sglang.install()

from sglang.srt.managers.cache_controller import CacheOperation  # noqa: E402
from sglang.srt.mem_cache import memory_pool  # noqa: E402
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool  # noqa: E402
from sglang.srt.mem_cache.hicache_storage import PoolTransfer  # noqa: E402
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler  # noqa: E402
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController  # noqa: E402
from sglang.srt.runtime_context import get_context, get_memory  # noqa: E402

from aginfer_sglang.adapter.capacity import one_copy  # noqa: E402
from aginfer_sglang.adapter.capacity.coded_pool import CodedHostPool, Source  # noqa: E402
from aginfer_sglang.adapter.capacity.replication import Replication  # noqa: E402
from aginfer_sglang.adapter.capacity.slots import move_indices  # noqa: E402
from aginfer_sglang.adapter.wrap import around, around_while  # noqa: E402
from aginfer_sglang.host.memory import Sharers  # noqa: E402
from aginfer_sglang.host.order import CopyOrder  # noqa: E402

TOKENS, LAYERS, COPIED_PAGES = 2048, 2, 3
LATE_CYCLES = 200_000_000
CODED = "MLA, under the exact codec"
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def families(device: str) -> dict[str, Callable[[], list[Any]]]:
    """The device pools of a model, and of its MTP draft."""
    place = {"device": device, "enable_memory_saver": False}

    def latent(dtype: torch.dtype, layers: int = LAYERS) -> Any:
        return memory_pool.MLATokenToKVPool(TOKENS, 64, dtype, 512, 64, layers, **place)

    def sparse(dtype: torch.dtype, width: int, layers: int = LAYERS) -> Any:
        return memory_pool.DSATokenToKVPool(
            TOKENS, 64, 512, dtype, 64, layers, index_head_dim=128, kv_cache_dim=width, **place
        )

    def compressed() -> Any:
        sizes = {"swa_size": TOKENS, "c4_size": TOKENS // 4, "c128_size": TOKENS // 128, "full_size": TOKENS}
        sizes |= {"max_num_reqs": 4, "c4_state_pool_size": 256, "c128_state_pool_size": 1024}
        sizes |= {"page_size": 256, "swa_page_size": 256, "layer_num": 2}
        sizes |= {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128}
        types = {"dtype": FP8, "c4_state_dtype": torch.float32, "c128_state_dtype": torch.float32}
        return DeepSeekV4TokenToKVPool(compression_ratios=[4, 128], **sizes, **types, **place)

    def indexed_heads() -> Any:
        layers = {"disable_value_sparse_layer_ids": [1], "start_layer": 0, "end_layer": 2}
        return memory_pool.MiniMaxSparseKVPool(TOKENS, 64, BF16, 1, 128, 128, [0], [1], **layers, **place)

    return {
        "MLA": lambda: [latent(BF16)],
        "MLA in FP8, with an MTP draft": lambda: [latent(FP8), latent(FP8, 1)],
        CODED: lambda: [latent(BF16)],
        "Sparse attention": lambda: [sparse(BF16, 576)],
        "Sparse attention in FP8, with an MTP draft": lambda: [sparse(FP8, 656), sparse(FP8, 656, 1)],
        "DeepSeek-V4": lambda: [compressed()],
        "One KV head": lambda: [memory_pool.MHATokenToKVPool(TOKENS, 64, BF16, 1, 128, LAYERS, **place)],
        "MiniMax-M3": lambda: [indexed_heads()],
    }


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.dim() > 1:
        yield value.view(torch.uint8)
    elif isinstance(value, msgspec.Struct | tuple | list):
        for part in msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value:
            yield from tensors_in(part)


def coded_pool(_stock: Any, kv_pool: Any, page_size: int, **_: Any) -> CodedHostPool:
    layout, backend = get_memory().hicache_mem_layout, get_memory().hicache_io_backend
    source = Source.of("exact", [kv_pool], page_size)
    return CodedHostPool(source, host_to_device_ratio=2, host_size=0, layout=layout, io_backend=backend)


class Tier:
    """SGLang's host pools and its controller, for these device pools, with no tree above them."""

    made: ClassVar[list["Tier"]] = []
    """They last as an engine's do. CUDA refuses a new mapping at the address of one that went while registered."""

    def __init__(self, pools: list[Any], *, is_coded: bool = False) -> None:
        self.made.append(self)
        target, *drafts = pools
        allocator = mock.Mock(size_full=TOKENS, get_kvcache=lambda: target)
        groups = dict.fromkeys(("tp_cache_group", "attn_cp_cache_group", "attn_tp_cache_group", "pp_cache_group"))
        params = SimpleNamespace(page_size=target.page_size, token_to_kv_pool_allocator=allocator, pp_size=1, **groups)
        params.mtp_draft_device_pools, params.sidecar_draft_device_pools = tuple(drafts), ()
        components = {assembler.ComponentType.FULL}
        components |= {assembler.ComponentType.SWA} if isinstance(target, DeepSeekV4TokenToKVPool) else set()
        cache = SimpleNamespace(components=components)
        strategy = assembler._select_strategy(target, components)
        with around_while(assembler, "build_kv_host_pool", coded_pool) if is_coded else contextlib.nullcontext():
            built = strategy.build(cache=cache, kvcache=target, params=params, server_args=None, load_cache_event=None)
        self.controller: HybridCacheController = built.cache_controller
        self.engine, self.entries = self.controller.l2_transfer_engine, built.host_pool_group.entries
        self._page_size, self._device = target.page_size, target.device
        parts = [part for pool in pools for part in self._parts(pool)]
        self.buffers = list(tensors_in([info.buffer_info for part in parts for info in part.get_device_pool_infos()]))

    @staticmethod
    def _parts(pool: Any) -> list[Any]:
        return [pool.main_pool, pool.index_k_pool] if isinstance(pool, memory_pool.MiniMaxSparseKVPool) else [pool]

    def fill(self, seed: int | None) -> None:
        noise = torch.Generator().manual_seed(seed or 0)
        for buffer in self.buffers:
            numbers = torch.randn(buffer.numel() // 2, generator=noise, dtype=BF16)
            buffer.zero_() if seed is None else buffer.copy_(numbers.view(torch.uint8).view(buffer.shape))

    def copy(self, first_device_page: int, *, down: bool, late: bool = False, pages: int = COPIED_PAGES) -> Any:
        """To or from the same host pages, as the tree would ask for it. Returns the event of its end."""
        slots = torch.arange(pages * self._page_size)
        host, device = slots + self._page_size, (slots + first_device_page * self._page_size).to(self._device)
        others = [PoolTransfer(name=each.name, host_indices=host, device_indices=device) for each in self.entries[1:]]
        controller = self.controller
        if late:
            stream = self.engine.device_to_host_stream if down else self.engine.host_to_device_stream
            with torch.get_device_module(self._device).stream(stream):
                torch.cuda._sleep(LATE_CYCLES)
        (controller.write_queue if down else controller.load_queue).append(
            CacheOperation(host, device, 0, pool_transfers=others or None)
        )
        controller.start_writing() if down else controller.start_loading()
        return (controller.ack_write_queue if down else controller.ack_load_queue).pop().finish_event

    def with_a_late_writer(self, rank: int) -> list[torch.Tensor]:
        """The ranks' KV differs here, so that a second writer would show."""
        self.fill(rank + 1)
        # As at an eviction, only the stream waits.
        torch.get_device_module(self._device).current_stream().wait_event(self.copy(1, down=True, late=rank == 0))
        self.fill(None)
        self.copy(1, down=False).synchronize()
        return [buffer.clone() for buffer in self.buffers]

    def with_a_slow_reader(self, rank: int) -> list[torch.Tensor]:
        self.fill(100)
        load = self.copy(1, down=False, late=rank == 1)
        if rank != 1:
            load.synchronize()
        self.copy(1 + COPIED_PAGES, down=True).synchronize()
        load.synchronize()
        return [buffer.clone() for buffer in self.buffers]

    def milliseconds(self, *, down: bool) -> float:
        samples = []
        for _ in range(5):
            dist.barrier()
            started_at = time.perf_counter()
            self.copy(0, down=down, pages=TOKENS // self._page_size).synchronize()
            dist.barrier()
            samples.append(time.perf_counter() - started_at)
        return min(samples) * 1e3


@contextlib.contextmanager
def shared_by_all(device: str) -> Iterator[None]:
    ranks = dist.get_world_size()
    with one_copy.sharing(Sharers(dist.group.WORLD, ranks), torch.device(device), Replication(ranks, has_heads=True)):
        yield


def is_right(tier: Tier, expected: list[list[torch.Tensor]]) -> list[bool]:
    """With a late writer, and with a slow reader, on all ranks."""
    verdicts = []
    for trial, right in zip((tier.with_a_late_writer, tier.with_a_slow_reader), expected, strict=True):
        verdict = torch.tensor(int(all(map(torch.equal, trial(dist.get_rank()), right))))
        dist.all_reduce(verdict, dist.ReduceOp.MIN)
        verdicts.append(bool(verdict))
    return verdicts


def check(device: str, say: Callable[[str], None]) -> bool:
    say("| Pools | Shared | Late writer | Slow reader | Down, ms | Private | Up, ms | Private |\n" + "|---" * 8 + "|")
    ordered, unordered = [], []
    for name, build in families(device).items():
        make = partial(Tier, build(), is_coded=name == CODED)
        private = make()
        expected = [private.with_a_late_writer(0), private.with_a_slow_reader(0)]
        assert all(buffer.any() for buffer in expected[0]), f"{name}: some of its KV was not copied"
        with shared_by_all(device):
            shared, careless = make(), make()
        ordered += (verdicts := is_right(shared, expected))
        names = ", ".join(str(each.name) for each in shared.entries if one_copy.sharers(each.host_pool))
        times = [f"{tier.milliseconds(down=down):.2f}" for down in (True, False) for tier in (shared, private)]
        say("| " + " | ".join([name, names, *("right" if each else "WRONG" for each in verdicts), *times]) + " |")
        with mock.patch.object(CopyOrder, "_await"):
            unordered.append(is_right(careless, expected))
    writer, reader = ("right" if all(column) else "wrong" for column in zip(*unordered, strict=True))
    say(f"\nUnordered, a late writer gave {writer} KV, and a slow reader gave {reader} KV.")
    return all(ordered)


def measure_start(device: str, size_gb: float, say: Callable[[str], None]) -> None:
    """Each rank maps and registers all of the host's pool, where it would have only its own part."""
    pools = families(device)["MLA"]()
    for name, parts, memory in (("Private", dist.get_world_size(), contextlib.nullcontext()), ("Shared", 1, None)):
        dist.barrier()
        free_bytes, started_at = torch.cuda.mem_get_info()[0] if device == "cuda" else 0, time.perf_counter()
        with get_memory().override(hicache_size=size_gb / parts), memory or shared_by_all(device):
            tier = Tier(pools)
        dist.barrier()
        taken_bytes = free_bytes - torch.cuda.mem_get_info()[0] if device == "cuda" else 0
        tokens, elapsed_s = tier.entries[0].host_pool.size, time.perf_counter() - started_at
        say(f"{name}: {tokens:,} tokens in {size_gb:g} GB, {elapsed_s:.1f} s to make, {taken_bytes >> 20} MiB of HBM")
        tier.controller.mem_pool_host.destroy()


def run(rank: int, options: argparse.Namespace, meeting: str) -> None:
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=options.ranks)
    around(HybridCacheController, "move_indices")(move_indices)
    settings = {"hicache_ratio": 2.0, "hicache_io_backend": "kernel", "hicache_mem_layout": "page_first"}
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    else:
        torch.set_num_threads(1)
        settings |= {"hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"}

    def say(line: str) -> None:
        if not rank:
            print(line, flush=True)

    with get_context().override_server_args(device=options.device, **settings):
        has_passed = check(options.device, say)
        measure_start(options.device, options.gb, say)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="verify/t47_one_copy runs it on a CPU"
    )
    parser.add_argument("--ranks", type=int, choices=range(2, 9), default=2)
    parser.add_argument("--gb", type=float, default=32, help="the size of the pool whose start is timed")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        start = "spawn" if given.device == "cuda" else "fork"
        arguments = given, os.path.join(folder, "meeting")
        torch.multiprocessing.start_processes(run, arguments, given.ranks, start_method=start)
