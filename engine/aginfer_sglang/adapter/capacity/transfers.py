"""Puts SGLang's copies to and from shared pools in order, and leaves the writing to one rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.l2_transfer import L2TransferEngine

from aginfer_sglang.adapter.capacity.shared import shared
from aginfer_sglang.adapter.wrap import Hook, Seams, around

_IS_WRITE = {"host_to_device": False, "device_to_host": True, "fenced_device_to_host": True}

seams = Seams()


def refuse_writes(host_pool: Any) -> None:
    """On a rank that only reads. Another SGLang may have a way to write that the seams here do not see."""

    @around(host_pool, "backup_from_device_all_layer")
    def _(*_: Any, **__: Any) -> None:
        raise RuntimeError("aginfer: a second rank was about to write to the shared host tier: pass --no-one-copy")


def split_writes(host_pool: Any, cut_pages: list[int]) -> None:
    """SGLang writes a run of pages with one copy, which CUDA refuses if it spans two registered pieces.

    A pool may keep all of its keys and then all of its values, so its memory may go through its pages twice.
    """
    cut_slots = torch.tensor(cut_pages) * host_pool.page_size % host_pool.size

    @around(host_pool, "backup_from_device_all_layer")
    def _(write: Hook, device_pool: Any, host_indices: Any, device_indices: Any, io_backend: str) -> None:
        # Slots that are on the GPU are for a kernel, which may write anywhere.
        starts = (torch.isin(host_indices[1:], cut_slots).nonzero()[:, 0] + 1).tolist() if host_indices.is_cpu else []
        for there, here in zip(host_indices.tensor_split(starts), device_indices.tensor_split(starts), strict=True):
            write(device_pool, there, here, io_backend)


def reuse_slots_in_order(host_pool: Any) -> None:
    """Ranks free the same slots, but a tree need not free them in the same order. So they are sorted for reuse."""

    @around(host_pool, "_merge_release_slots")
    def _(merge: Hook) -> None:
        if host_pool.release_slots:
            freed = torch.cat(host_pool.release_slots)
            # They come in sorted runs, which this sort merges.
            freed.numpy().sort(kind="stable")
            host_pool.release_slots = [freed]
        merge()


@seams.around(L2TransferEngine, "_submission")
@contextlib.contextmanager
def _(submission: Hook, engine: Any, transfers: list[Any], stream: Any, transfer_key: str, *args: Any) -> Iterator[Any]:
    """The body queues the copy on `stream`."""
    ours = [(each, pool) for each in transfers if (pool := shared(each.host_pool))]
    if not ours:
        with submission(engine, transfers, stream, transfer_key, *args) as queued:
            yield queued
        return
    order = ours[0][1].order
    is_write = _IS_WRITE[transfer_key]
    order.begin([pool.access(each.host_pool, each.host_indices) for each, pool in ours], is_write=is_write)
    if is_write and not order.is_writer:
        transfers = [each for each in transfers if not shared(each.host_pool)]
    with submission(engine, transfers, stream, transfer_key, *args) as queued:
        yield queued
        order.end()


@seams.around(HybridCacheController, "_page_backup")
@seams.around(HybridCacheController, "_page_transfer")
def _(transfer: Hook, controller: Any, operation: Any) -> Any:
    """On the disk's threads. SGLang asks for a write to disk once its own rank's copy has ended."""
    if pool := next(filter(None, (shared(entry.host_pool) for entry in controller.mem_pool_host.entries)), None):
        pool.order.await_all()
    return transfer(controller, operation)
