"""The seams in the scheduler's loop."""

from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage

from aginfer.rules import DecodePacer
from aginfer_sglang.adapter.loads import credit_dram
from aginfer_sglang.adapter.wrap import Hook, Seams

seams = Seams()
_pacer = DecodePacer()

# Batching


@seams.around(Scheduler, "_arm_prefill_decode_interval")
def _(arm: Hook, scheduler: Any, batch: Any) -> None:
    arm(scheduler, batch)
    if batch is not None and batch.forward_mode.is_extend():
        left_some_out = scheduler.prefill_admission_no_token and scheduler.chunked_req is None
        _pacer.on_prefill(left_some_out=left_some_out)
        for request in batch.reqs:
            credit_dram(request)


@seams.around(Scheduler, "_should_defer_prefill")
def _(should_defer: Hook, scheduler: Any, running: Any) -> bool:
    cache = scheduler.tree_cache
    decoding = 0 if running.is_prefill_only else running.batch_size()
    is_paced = bool(cache.order.priorities)
    if is_paced and decoding and cache.is_managed and not running.batch_is_full:
        # A batch keeps the number of its prefill's load. That is used again, and decoding would wait for the new load.
        running.hicache_consumer_index = -1
        cache.loads.start(scheduler.waiting_queue, scheduler.get_max_running_requests() - decoding, _chunk(scheduler))
    defers = _pacer.defers(decoding, is_copying=bool(cache.ongoing_write_through), is_loading=cache.loads.in_flight)
    if should_defer(scheduler, running) or (defers and is_paced):
        return True
    cache.loads.land()
    return False


def _chunk(scheduler: Any) -> int:
    """The tokens that the next prefill has left for the queue."""
    tokens: int = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
    if (request := scheduler.chunked_req) is not None:
        tokens -= len(request.full_untruncated_fill_ids) - request.extend_end
    return tokens


@seams.around(Scheduler, "run_batch")
def _(run: Hook, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """A CPU's step is over when its launch returns. Its result is looked at only after the whole of the next."""
    result = run(scheduler, batch, *args, **kwargs)
    if scheduler.device == "cpu":
        scheduler.tree_cache.step_times.on_end(batch)
    return result


@seams.around(Scheduler, "process_batch_result")
def _(process: Hook, scheduler: Any, batch: Any, result: Any) -> None:
    process(scheduler, batch, result)
    if batch.forward_mode.is_decode():
        scheduler.tree_cache.step_times.draft_tokens += result.num_correct_drafts
    if scheduler.device != "cpu":
        scheduler.tree_cache.step_times.on_end(batch)


@seams.around(Scheduler, "_prefetch_kvcache")
def _(prefetch: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    return None if scheduler.tree_cache.leaves_reading_to_daemon(req) else prefetch(scheduler, req, *args, **kwargs)


# Allocation. Only a batch waits for the disk: a load from DRAM may fail, and could not bear the tree changing.


@seams.around(StaticKVStorage, "take_extend")
def _(take: Hook, storage: Any, **extend: Any) -> Any:
    slots = take(storage, **extend)
    while slots is None and extend["tree_cache"].await_disk():
        slots = take(storage, **extend)
    return slots


@seams.around(allocation, "alloc_token_slots")
def _(allocate: Hook, cache: Any, tokens: int) -> Any:
    """The same, where a page is one token."""
    allocation.evict_from_tree_cache(cache, tokens)
    while cache.tiers.free_hbm_tokens < tokens and cache.await_disk():
        allocation.evict_from_tree_cache(cache, tokens)
    return allocate(cache, tokens)


@seams.around(ScheduleBatch, "check_decode_mem")
def _(check: Hook, batch: Any, *args: Any, **kwargs: Any) -> Any:
    fits = check(batch, *args, **kwargs)
    while not fits and (batch.tree_cache.loads.land() or batch.tree_cache.await_disk()):
        fits = check(batch, *args, **kwargs)
    return fits
