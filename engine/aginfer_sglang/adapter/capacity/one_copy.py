"""One copy a host: builds the host pools larger, in memory that the ranks which hold the same KV share.

If any step fails on any rank, all ranks give that memory back and build SGLang's own pools.
"""

import contextlib
import gc
import logging
import math
import mmap
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import base, common
from sglang.srt.runtime_context import get_memory, get_parallel

from aginfer import levels
from aginfer_sglang.adapter import announce
from aginfer_sglang.adapter.capacity import replication, transfers
from aginfer_sglang.adapter.capacity.pins import Pins, huge_page_bytes
from aginfer_sglang.adapter.capacity.shared import Shared
from aginfer_sglang.adapter.wrap import Hook, around, around_while
from aginfer_sglang.host.memory import Sharers, Unshareable
from aginfer_sglang.host.order import CopyOrder

_log = logging.getLogger(__name__)


def sharers(host_pool: Any) -> range | None:
    """The tensor-parallel ranks that map this pool's memory, or None if it is this rank's own."""
    return getattr(host_pool, "aginfer_sharers", None)


class OneCopy:
    def __init__(self, runner: Any, draft_plan: Any) -> None:
        self._runner = runner
        self._device = torch.device(runner.device)
        self._draft_plan = draft_plan
        self.sharing_ranks = 1
        self.gain = 1.0
        self.outcome = ""
        """Empty if no two ranks hold the same KV."""

    def build_pools(self, build: Hook, cache: Any, params: Any, server_args: Any, **given: Any) -> None:
        replicated = replication.of_model(self._runner, get_parallel().attn_tp_size)
        if replicated.alike > 1:
            cause = levels.why_no_one_copy(server_args.resolved_dict())
            cause = cause or _why_not(self._device, cache, given["storage_backend"])
            cause = cause or self._try(lambda: build(cache, params, server_args, **given), params, replicated)
            if not cause:
                _refuse_other_storage(cache)
                self.outcome = (
                    f"{self.sharing_ranks} ranks share one copy of the host tier, "
                    f"so that it holds {self.gain:.2f} times the tokens"
                )
                return
            self.outcome = f"Each rank keeps its own copy of the host tier, since {cause}"
            _log.warning("aginfer: %s", self.outcome)
            # What is left of an attempt holds staging buffers on the GPU.
            gc.collect()
        build(cache, params, server_args, **given)

    def _try(self, build: Hook, params: Any, replicated: replication.Replication) -> str | None:
        """Returns why it failed."""
        try:
            # Groups of data-parallel attention agree too, since building pools takes collectives over them all.
            ranks = Sharers(get_parallel().tp_group.cpu_group, math.gcd(replicated.alike, base.ranks_per_host()))
            if len(ranks.ranks) == 1:
                return "those that hold the same KV are on different hosts"
            gain = min(ranks.agree("size it", lambda: replication.gain(params, self._draft_plan, len(ranks.ranks))))
            with _larger_by(gain), sharing(ranks, self._device, replicated):
                build()
        except Unshareable as cause:
            return str(cause)
        self.sharing_ranks, self.gain = len(ranks.ranks), gain
        return None


def _why_not(device: torch.device, cache: Any, storage_backend: str | None) -> str | None:
    if not announce.demands().one_copy:
        return "--no-one-copy is given"
    if torch.version.hip or device.type not in ("cuda", "cpu"):
        return "one copy is made for NVIDIA's GPUs only"
    if storage_backend and not _is_our_store(cache, storage_backend):
        return f"every rank would write pages from the storage backend `{storage_backend}`"
    return None


def _is_our_store(cache: Any, storage_backend: str) -> bool:
    """It takes the place of `file` under the plugin's cache, and not under SGLang's own."""
    return storage_backend == "file" and type(cache).__module__.startswith("aginfer_sglang.")


def _refuse_other_storage(cache: Any) -> None:
    @around(HybridCacheController, "attach_storage_backend")
    def _(attach: Hook, controller: Any, storage_backend: str, *args: Any, **kwargs: Any) -> Any:
        if not _is_our_store(cache, storage_backend):
            raise ValueError(f"the ranks share one host tier: to attach `{storage_backend}`, start with --no-one-copy")
        return attach(controller, storage_backend, *args, **kwargs)


@contextlib.contextmanager
def _larger_by(gain: float) -> Iterator[None]:
    """SGLang charges a rank for all of each pool, and so its budget grows alike. The host's bytes stay the same."""
    memory, budget = get_memory(), base._host_memory_budget.get()
    if budget is None:
        free_bytes = base.available_host_memory_bytes(allow_cgroup_fallback=True)
        budget = (free_bytes - base.HICACHE_HOST_MEMORY_RESERVE_BYTES) // base.ranks_per_host()
    # A pair is plain memory and huge pages. SGLang charges a shared pool to the first, wherever it lies.
    larger = (int(max(budget) * gain), int(budget[1] * gain)) if isinstance(budget, tuple) else int(budget * gain)
    with (
        memory.override(hicache_ratio=memory.hicache_ratio * gain, hicache_size=memory.hicache_size * gain),
        base.host_memory_budget_scope(larger),
    ):
        yield


@contextlib.contextmanager
def sharing(ranks: Sharers, device: torch.device, replicated: replication.Replication) -> Iterator[None]:
    """The host pools that are built inside are shared, but for recurrent states."""
    registry, pins = common.ALLOC_MEMORY_FUNCS, Pins(device)
    allocate_privately = registry[device.type]
    cut_pages: dict[Any, list[int]] = {}
    """The pages at which registered pieces begin, for each shared pool. A pool is known by its allocator."""

    def allocate(dims: tuple[int, ...], dtype: torch.dtype, *_: Any, allocator: Any, **options: Any) -> torch.Tensor:
        size_bytes, page_bytes = math.prod(dims) * dtype.itemsize, options.get("registration_granularity_bytes")
        memory = ranks.map(size_bytes, huge_page_bytes())
        unit_bytes = page_bytes and math.lcm(page_bytes, huge_page_bytes() or mmap.PAGESIZE)
        ranks.agree("register shared memory with its GPU", lambda: pins.add(memory, unit_bytes))
        buffer = memory[:size_bytes].view(dtype).view(dims)
        # SGLang notes on a tensor what it must unregister at exit.
        vars(buffer).update(vars(memory))
        cut_pages.setdefault(allocator, []).extend(cut // (page_bytes or 1) for cut in pins.cuts(memory))
        return buffer

    def build_states(build: Hook, *args: Any, **kwargs: Any) -> Any:
        registry[device.type] = allocate_privately
        pool = build(*args, **kwargs)
        undo.callback(pool.destroy)
        registry[device.type] = allocate
        return pool

    def build_entry(build: Hook, *, host_pool: Any, name: Any, **given: Any) -> Any:
        if host_pool.allocator in cut_pages:
            if not replicated.covers(host_pool):
                raise Unshareable(f"a {type(host_pool).__name__} may differ between ranks")
            host_pool.aginfer_sharers, host_pool.aginfer_shared = ranks.ranks, Shared(str(name), order)
            if not order.is_writer:
                transfers.refuse_writes(host_pool)
            elif pages := cut_pages[host_pool.allocator]:
                transfers.split_writes(host_pool, pages)
        transfers.reuse_slots_in_order(host_pool)
        return build(host_pool=host_pool, name=name, **given)

    undo = contextlib.ExitStack()
    undo.callback(ranks.release)
    undo.callback(pins.remove_all)
    try:
        order = CopyOrder(ranks, device, pins.add)
        transfers.seams.attach()
        registry[device.type] = allocate
        with (
            around_while(assembler, "build_mamba_host_pool", build_states),
            around_while(assembler, "build_pool_entry", build_entry),
        ):
            yield
    except Unshareable:
        undo.close()
        raise
    finally:
        registry[device.type] = allocate_privately
