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

seams = Seams()


def _on_attempt(scheduler: Any, *, keeps_memory: bool) -> None:
    scheduler.tree_cache.engine_name.on_update(keeps_memory=keeps_memory)
    scheduler.tree_cache.generation += 1


def _attempt(step: Hook, updater: Any, request: Any, *, keeps_memory: bool) -> Any:
    _on_attempt(updater.scheduler, keeps_memory=keeps_memory)
    reply = step(updater, request)
    if updater.scheduler.tree_cache.engine_name.hides_memory:
        updater.scheduler.flush_cache(empty_cache=False)
    return reply


@seams.around(SchedulerWeightUpdaterManager, "update_weights_from_disk")
@seams.around(SchedulerWeightUpdaterManager, "update_weights_from_distributed")
@seams.around(SchedulerWeightUpdaterManager, "update_weights_from_tensor")
@seams.around(SchedulerWeightUpdaterManager, "update_weights_from_ipc")
@seams.around(SchedulerWeightUpdaterManager, "plugin_weight_update")
def _(load: Hook, updater: Any, request: Any) -> Any:
    return _attempt(load, updater, request, keeps_memory=not request.flush_cache)


@seams.around(SchedulerWeightUpdaterManager, "begin_weight_update")
def _(begin: Hook, updater: Any, request: Any) -> Any:
    return _attempt(begin, updater, request, keeps_memory=True)


@seams.around(SchedulerWeightUpdaterManager, "end_weight_update")
def _(end: Hook, updater: Any, request: Any) -> Any:
    """Each load has said whether memory is to be kept. A trainer that writes the weights itself has no way to."""
    return _attempt(end, updater, request, keeps_memory=bool(updater._session and updater._session.loaded_weights))


@seams.around(SchedulerWeightUpdaterManager, "check_weights")
def _(check: Hook, updater: Any, request: Any) -> Any:
    if request.action == "reset_tensors":
        return _attempt(check, updater, request, keeps_memory=False)
    return check(updater, request)


@seams.around(Scheduler, "handle_generate_request")
def _(handle: Hook, scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang refuses a flush while requests run. Until one succeeds, new requests get a tree of their own."""
    if (cache := scheduler.tree_cache).engine_name.hides_memory:
        request.extra_key = f"aginfer-{cache.generation}-{request.extra_key or ''}"
    return handle(scheduler, request, *args, **kwargs)


def _finish_transfers(scheduler: Any) -> None:
    """SGLang refuses a flush or a release during a copy, and a migration may start one at any moment."""
    if not scheduler.running_reqs:
        scheduler.tree_cache.finish_transfers()


@seams.around(Scheduler, "flush_cache")
def _(flush_cache: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    _finish_transfers(scheduler)
    if flushed := flush_cache(scheduler, *args, **kwargs):
        scheduler.tree_cache.engine_name.on_flush()
    return flushed


@seams.around(SchedulerWeightUpdaterManager, "release_memory_occupation")
def _(release: Hook, updater: Any, request: Any) -> Any:
    _finish_transfers(updater.scheduler)
    reply = release(updater, request)
    # What comes back in their place is whatever the memory holds by then.
    if GPU_MEMORY_TYPE_WEIGHTS in updater.offload_tags:
        _on_attempt(updater.scheduler, keeps_memory=True)
    return reply


@seams.around(Scheduler, "process_paused_linker_io")
def _(paused_step: Hook, scheduler: Any) -> None:
    paused_step(scheduler)
    if scheduler.tree_cache.transfers_in_flight():
        scheduler.tree_cache.check_hicache_events()
