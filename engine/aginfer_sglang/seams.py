"""Every point at which the plugin attaches to SGLang."""

import argparse
import os
from pathlib import Path
from typing import Any

from sglang.srt.managers import io_struct
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.mem_cache import allocation, registry
from sglang.srt.mem_cache.hicache_storage import HiCacheFile
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.mem_cache.unified_cache.tree_core_registry import register_tree_core_backend
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.common import TypeBasedDispatcher

from aginfer.protocol import PROGRAM_HEADER
from aginfer.rules import DecodePacer
from aginfer_sglang import support
from aginfer_sglang.identity.name import EngineName
from aginfer_sglang.messages import ControlReq, ControlReqOutput, Heartbeat, label_request
from aginfer_sglang.rank.agent import RankAgent
from aginfer_sglang.rank.cache import OwnedTreeCore
from aginfer_sglang.rank.folder import make_private
from aginfer_sglang.rank.writeback import WriteBackCache
from aginfer_sglang.wrap import Hook, around

_DEFAULTS = {
    "enable_hierarchical_cache": True,
    "hicache_write_policy": "write_back",
    "hicache_host_memory_mode": "cache",
    "schedule_policy": "fcfs",
    "enable_cache_report": True,
    "page_size": 64,
}


def attach() -> None:
    os.environ.setdefault("SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE", "16G")
    io_struct.hook_custom_types(ControlReq, ControlReqOutput, Heartbeat)
    _attach_to_options()
    engine_name = EngineName()
    _attach_to_scheduler(engine_name)
    _attach_to_batching()
    _attach_to_timing()
    _attach_to_allocation()
    _attach_to_disk(engine_name)
    _attach_to_training(engine_name)
    _attach_to_server()


def _attach_to_options() -> None:
    @around(ServerArgs, "add_cli_args")
    def _(add_cli_args: Hook, parser: argparse.ArgumentParser) -> None:
        add_cli_args(parser)
        # A default already set, as by the CPU platform, stands.
        parser.set_defaults(**(_DEFAULTS | parser._defaults))

    @around(ServerArgs, "from_cli_args")
    def _(from_cli_args: Hook, options: argparse.Namespace) -> Any:
        support.check_options(options)
        return from_cli_args(options)


def _attach_to_scheduler(engine_name: EngineName) -> None:
    register_tree_core_backend("aginfer", OwnedTreeCore)

    @around(registry, "default_radix_cache_factory")
    def _(_stock_factory: Hook, context: Any) -> Any:
        # Again, since SGLang resolves some options by the model, and its Python API has no command line.
        support.check_options(context.server_args)
        if kind := support.unsupported_model(context):
            raise ValueError(f"aginfer: {kind} are not supported")
        context.params.tree_core_backend = "aginfer"
        cache = registry.create_unified_radix_cache(context, cache_class=WriteBackCache)
        cache.cache_controller.aginfer_pages = cache.pages
        if cache.tiers.has_disk:
            engine_name.on_load(context, cache.cache_controller.storage_backend.file_path)
        return cache

    @around(Scheduler, "init_request_dispatcher")
    def _(init_request_dispatcher: Hook, scheduler: Any) -> None:
        init_request_dispatcher(scheduler)
        scheduler._request_dispatcher += TypeBasedDispatcher([(ControlReq, RankAgent(scheduler).handle)])


def _attach_to_batching() -> None:
    pacer = DecodePacer()

    @around(Scheduler, "_arm_prefill_decode_interval")
    def _(arm: Hook, scheduler: Any, batch: Any) -> None:
        arm(scheduler, batch)
        if batch is not None and batch.forward_mode.is_extend():
            left_some_out = scheduler.prefill_admission_no_token and scheduler.chunked_req is None
            pacer.on_prefill(left_some_out=left_some_out, has_disk=scheduler.tree_cache.tiers.has_disk)

    @around(Scheduler, "_should_defer_prefill")
    def _(should_defer: Hook, scheduler: Any, running: Any) -> bool:
        cache = scheduler.tree_cache
        decoding = 0 if running.is_prefill_only else running.batch_size()
        defers = pacer.defers(decoding, is_copying=bool(cache.ongoing_write_through))
        return bool(should_defer(scheduler, running) or (defers and cache.tree_core.eviction_strategy.standings))


def _attach_to_timing() -> None:
    @around(Scheduler, "process_batch_result")
    def _(process: Hook, scheduler: Any, batch: Any, result: Any) -> None:
        process(scheduler, batch, result)
        scheduler.tree_cache.step_times.on_result(batch)


def _attach_to_allocation() -> None:
    """Only a batch waits for the disk. A load from DRAM may fail, and could not bear the tree changing."""

    @around(StaticKVStorage, "take_extend")
    def _(take: Hook, storage: Any, **extend: Any) -> Any:
        slots = take(storage, **extend)
        while slots is None and extend["tree_cache"].await_disk():
            slots = take(storage, **extend)
        return slots

    # The same, where a page is one token.
    @around(allocation, "alloc_token_slots")
    def _(allocate: Hook, cache: Any, tokens: int) -> Any:
        allocation.evict_from_tree_cache(cache, tokens)
        while cache.tiers.free_hbm_tokens < tokens and cache.await_disk():
            allocation.evict_from_tree_cache(cache, tokens)
        return allocate(cache, tokens)

    @around(ScheduleBatch, "check_decode_mem")
    def _(check: Hook, batch: Any, *args: Any, **kwargs: Any) -> Any:
        fits = check(batch, *args, **kwargs)
        while not fits and batch.tree_cache.await_disk():
            fits = check(batch, *args, **kwargs)
        return fits


def _attach_to_disk(engine_name: EngineName) -> None:
    @around(HiCacheController, "_generic_page_set")
    def _(_stock: Hook, controller: Any, names: list[str], host_indices: Any, _extra: Any = None) -> Any:
        return controller.aginfer_pages.write(controller, names, host_indices)

    @around(HiCacheController, "_generic_page_get")
    def _(_stock: Hook, controller: Any, _read: Any, names: list[str], host_indices: Any, _extra: Any = None) -> Any:
        return controller.aginfer_pages.read(controller, names, host_indices)

    @around(Scheduler, "_prefetch_kvcache")
    def _(prefetch: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        return None if scheduler.tree_cache.leaves_reading_to_daemon(req) else prefetch(scheduler, req, *args, **kwargs)

    @around(HiCacheFile, "__init__")
    def _(open_store: Hook, store: Any, *args: Any, **kwargs: Any) -> None:
        open_store(store, *args, **kwargs)
        make_private(Path(store.file_path))

    @around(HiCacheFile, "_get_suffixed_key")
    def _(stem_of: Hook, store: Any, page: str) -> str:
        return f"{engine_name.text}-{stem_of(store, page)}"


def _attach_to_training(engine_name: EngineName) -> None:
    def on_update(step: Hook, updater: Any, *args: Any, **kwargs: Any) -> Any:
        engine_name.on_update()
        updater.scheduler.tree_cache.generation += 1
        return step(updater, *args, **kwargs)

    # Every route that loads weights calls the first. A trainer that writes them itself calls only the other two.
    for name in ("flush_cache_after_weight_update", "begin_weight_update", "end_weight_update"):
        around(SchedulerWeightUpdaterManager, name)(on_update)

    # SGLang refuses a flush or a release during a copy, and a migration may start one at any moment.
    def finish_transfers(scheduler: Any) -> None:
        if not scheduler.running_reqs:
            scheduler.tree_cache.finish_transfers()

    @around(Scheduler, "flush_cache")
    def _(flush_cache: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        finish_transfers(scheduler)
        if flushed := flush_cache(scheduler, *args, **kwargs):
            engine_name.on_flush()
        return flushed

    @around(SchedulerWeightUpdaterManager, "release_memory_occupation")
    def _(release: Hook, updater: Any, request: Any) -> Any:
        finish_transfers(updater.scheduler)
        return release(updater, request)

    @around(Scheduler, "process_paused_linker_io")
    def _(paused_step: Hook, scheduler: Any) -> None:
        paused_step(scheduler)
        if scheduler.tree_cache.transfers_in_flight():
            scheduler.tree_cache.check_hicache_events()


def _attach_to_server() -> None:
    @around(TokenizerManager, "init_communicators")
    def _(init_communicators: Hook, manager: Any) -> None:
        from sglang.srt.entrypoints.http_server import app

        from aginfer_sglang.server.link import Link
        from aginfer_sglang.server.routes import mount

        init_communicators(manager)
        manager.aginfer_control = mount(app, Link(manager))

    @around(TokenizerManager, "generate_request")
    def _(generate_request: Hook, manager: Any, obj: Any, request: Any = None) -> Any:
        program = request.headers.get(PROGRAM_HEADER) if request is not None else None
        if program and isinstance(obj, io_struct.GenerateReqInput):
            label_request(obj, program)
            if obj.routed_dp_rank is None:
                obj.routed_dp_rank = manager.aginfer_control.placement.rank_of(program)
        return generate_request(manager, obj, request)
