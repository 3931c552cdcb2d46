"""The seams for flushes, weight updates and pauses.

SGLang flushes only after an update that succeeded. One that failed may have loaded some tensors, or rolled back to
files that have changed since. So here it is the attempt that counts. Adapters need no seam: each attempt to load one
gives it a new id, which is part of the key of all its KV.
"""

from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from aginfer_sglang.adapter.wrap import Hook, Seams

_everywhere, with_own_cache = Seams(), Seams()
attach = _everywhere.attach


def _has_own_cache(scheduler: Any) -> bool:
    return bool(scheduler.aginfer_support.level != "gated")


def _on_attempt(scheduler: Any, *, keeps_memory: bool) -> None:
    has_store = any(
        (scheduler.enable_hicache_storage, scheduler.enable_lmcache, scheduler.enable_unified_cache_external_linker)
    )
    has_own_disk = _has_own_cache(scheduler) and scheduler.tree_cache.tiers.disk
    scheduler.aginfer_name.on_update(keeps_memory=keeps_memory, has_other_store=has_store and not has_own_disk)
    if _has_own_cache(scheduler):
        scheduler.tree_cache.generation += 1


def _attempt(step: Hook, updater: Any, request: Any, *, keeps_memory: bool) -> Any:
    _on_attempt(scheduler := updater.scheduler, keeps_memory=keeps_memory)
    reply = step(updater, request)
    # At `gated` the ranks may have to agree on a flush first, so the old KV is left to be evicted.
    if scheduler.aginfer_name.hides_memory and _has_own_cache(scheduler):
        scheduler.flush_cache(empty_cache=False)
    return reply


@_everywhere.around(SchedulerWeightUpdaterManager, "update_weights_from_disk")
@_everywhere.around(SchedulerWeightUpdaterManager, "update_weights_from_distributed")
@_everywhere.around(SchedulerWeightUpdaterManager, "update_weights_from_tensor")
@_everywhere.around(SchedulerWeightUpdaterManager, "update_weights_from_ipc")
@_everywhere.around(SchedulerWeightUpdaterManager, "plugin_weight_update")
def _(load: Hook, updater: Any, request: Any) -> Any:
    return _attempt(load, updater, request, keeps_memory=not request.flush_cache)


@_everywhere.around(SchedulerWeightUpdaterManager, "begin_weight_update")
def _(begin: Hook, updater: Any, request: Any) -> Any:
    return _attempt(begin, updater, request, keeps_memory=True)


@_everywhere.around(SchedulerWeightUpdaterManager, "end_weight_update")
def _(end: Hook, updater: Any, request: Any) -> Any:
    """Each load has said whether memory is to be kept. A trainer that writes the weights itself has no way to."""
    return _attempt(end, updater, request, keeps_memory=bool(updater._session and updater._session.loaded_weights))


@_everywhere.around(SchedulerWeightUpdaterManager, "check_weights")
def _(check: Hook, updater: Any, request: Any) -> Any:
    if request.action == "reset_tensors":
        return _attempt(check, updater, request, keeps_memory=False)
    return check(updater, request)


@_everywhere.around(SchedulerWeightUpdaterManager, "release_memory_occupation")
def _(release: Hook, updater: Any, request: Any) -> Any:
    if _has_own_cache(updater.scheduler):
        _finish_transfers(updater.scheduler)
    reply = release(updater, request)
    # What comes back in their place is whatever the memory holds by then.
    if GPU_MEMORY_TYPE_WEIGHTS in updater.offload_tags:
        _on_attempt(updater.scheduler, keeps_memory=True)
    return reply


@_everywhere.around(Scheduler, "_maybe_namespace_elastic_radix_cache")
def _(namespace: Hook, scheduler: Any, req: Any) -> None:
    """Every request passes here, embeddings too. Its key names its tree in memory, and its pages in any store."""
    namespace(scheduler, req)
    if name := scheduler.aginfer_name.namespace:
        req.extra_key = f"{req.extra_key or ''}|aginfer-{name}"


def _finish_transfers(scheduler: Any) -> None:
    """SGLang refuses a flush or a release during a copy, and a migration may start one at any moment."""
    if not scheduler.running_reqs:
        scheduler.tree_cache.finish_transfers()


@with_own_cache.around(Scheduler, "flush_cache")
def _(flush_cache: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    _finish_transfers(scheduler)
    if flushed := flush_cache(scheduler, *args, **kwargs):
        scheduler.aginfer_name.on_flush()
    return flushed


@with_own_cache.around(Scheduler, "process_paused_linker_io")
def _(paused_step: Hook, scheduler: Any) -> None:
    paused_step(scheduler)
    if scheduler.tree_cache.transfers_in_flight():
        scheduler.tree_cache.check_hicache_events()
