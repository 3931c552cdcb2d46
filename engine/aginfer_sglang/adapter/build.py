"""Builds each scheduler's cache: the plugin's, or at the lowest level SGLang's own."""

import os
from functools import partial
from typing import Any

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.unified_cache.tree_core_registry import register_tree_core_backend
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.common import TypeBasedDispatcher

from aginfer import levels
from aginfer.protocol import Support
from aginfer_sglang.adapter import announce, liveness, pool_kinds, scheduler, support, training
from aginfer_sglang.adapter.disk import Disk, folders_of
from aginfer_sglang.adapter.envelopes import ControlReq, ControlReqOutput, context_of
from aginfer_sglang.adapter.inputs import inputs_of
from aginfer_sglang.adapter.state import rank_state
from aginfer_sglang.adapter.tree import OwnedTreeCore
from aginfer_sglang.adapter.wrap import Hook, around
from aginfer_sglang.adapter.writeback import WriteBackCache
from aginfer_sglang.rank.agent import RankAgent
from aginfer_sglang.store.identity import EngineName


def attach() -> None:
    register_tree_core_backend("aginfer", OwnedTreeCore)
    builder = _Builder()
    around(registry, "default_radix_cache_factory")(builder.build_cache)
    around(StorageBackendFactory, "_do_create_backend")(builder.build_storage)
    around(Scheduler, "init_request_dispatcher")(builder.finish)

    @around(HiCacheController, "_generic_page_set")
    def _(stock: Hook, controller: Any, *args: Any) -> Any:
        return controller._page_set_zero_copy(*args) if _has_disk(controller) else stock(controller, *args)

    @around(HiCacheController, "_generic_page_get")
    def _(stock: Hook, controller: Any, *args: Any) -> Any:
        return controller._page_get_zero_copy(*args) if _has_disk(controller) else stock(controller, *args)


def _has_disk(controller: Any) -> bool:
    return isinstance(controller.storage_backend, Disk)


class _Builder:
    def __init__(self) -> None:
        self._name = EngineName()
        self._context: Any = None
        """What the plugin's cache is built from, if it is."""
        self._on_device = Support()

    def build_cache(self, stock: Hook, context: Any) -> Any:
        self._on_device = levels.of_pools(pool_kinds.on_device(context))
        if context.disable_radix_cache:
            self._on_device = Support("gated", "the prefix cache is disabled")
        announce.check_demands(known := support.with_pools(context.server_args, self._on_device))
        if known.level == "gated":
            return stock(context)
        self._context, context.params.tree_core_backend = context, "aginfer"
        self._start_naming()
        cache = registry.create_unified_radix_cache(context, cache_class=WriteBackCache)
        # Now, since the scheduler goes on to hand its methods to its parts.
        for seams in (scheduler.seams, training.with_own_cache, liveness.in_scheduler):
            seams.attach()
        return cache

    def _start_naming(self) -> None:
        self._name.on_start(f"{os.environ['SGLANG_RUN_ID']} {get_parallel().dp_rank}")

    def build_storage(self, stock: Hook, backend: str, config: Any, *args: Any, **kwargs: Any) -> Any:
        if backend != "file" or not self._context:
            return stock(backend, config, *args, **kwargs)
        self._name.on_load(partial(inputs_of, self._context), *map(str, folders_of(config)))
        return Disk(config, self._name)

    def finish(self, init_request_dispatcher: Hook, engine: Any) -> None:
        """By now a draft model has added its pools."""
        init_request_dispatcher(engine)
        pools = levels.of_pools(pool_kinds.built(engine.tree_cache)) if self._context else self._on_device
        engine.aginfer_support = support.with_pools(engine.server_args, pools)
        announce.check_demands(engine.aginfer_support)
        _limit_prompts(engine)
        engine.aginfer_name = self._name
        if self._context:
            _take_charge(engine)
        else:
            self._start_naming()


def _limit_prompts(engine: Any) -> None:
    """A prompt is admitted only if its pages and one more leave room. SGLang would queue a longer one for ever."""
    pages = engine.max_total_num_tokens * engine.kv_shard_widening // engine.page_size
    engine.max_req_input_len = min(engine.max_req_input_len, (pages - 2) * engine.page_size)


def _take_charge(engine: Any) -> None:
    cache: WriteBackCache = engine.tree_cache
    token_pools = [entry for entry in cache.host_pool_group.entries if pool_kinds.holds_every_token(entry.name, cache)]
    cache.is_managed = engine.aginfer_support.level == "managed"
    cache.bytes_per_token = int(sum(entry.host_pool.size_per_token for entry in token_pools))
    cache.order.queued_contexts = lambda: {context_of(request) for request in engine.waiting_queue}
    if disk := cache.tiers.disk:
        disk.token_pools, cache.tree_core.has_disk = [entry.name for entry in token_pools], cache.tiers.has_disk
    if cache.tiers.has_disk and cache.tree_core.tails:
        # A path is read in stretches, each ending at a window or a state, and the last may be one short reply.
        cache.prefetch_threshold = cache.page_size
    agent = RankAgent(get_parallel().dp_rank or 0, cache, partial(rank_state, engine))

    def handle(request: ControlReq) -> ControlReqOutput:
        return ControlReqOutput(call_id=request.call_id, body=agent.handle(request.body))

    engine._request_dispatcher += TypeBasedDispatcher([(ControlReq, handle)])
