"""The cache's three tiers: their sizes, and single copies and removals. The mover decides when they are safe."""

import contextlib
import functools
import heapq
import os
import shutil
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import DriveHostEvictionResult

from aginfer_sglang.rank.ledger import Node, lineage


def is_pinned(node: Node) -> bool:
    """Whether a request or a copy holds the node, or one below it, in HBM."""
    return bool(node.component_data[BASE_COMPONENT_TYPE].lock_ref)


def is_copying(node: Node) -> bool:
    return bool(
        node.component_data[BASE_COMPONENT_TYPE].host_lock_ref
        or node.write_through_pending_id is not None
        or node.load_back_pending_id is not None
    )


def erase_page(store: Any, stem: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(os.path.join(store.file_path, f"{stem}.bin"))
    store._evictor.abort(stem)
    if store.metadata_cache is not None:
        store.metadata_cache.remove(stem)


class Tiers:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._core = cache.tree_core
        self._reads = 0

    # Sizes

    @property
    def hbm_capacity_tokens(self) -> int:
        return int(self._cache.token_to_kv_pool_allocator.size)

    @property
    def free_hbm_tokens(self) -> int:
        return int(self._cache.token_to_kv_pool_allocator.available_size())

    @property
    def evictable_hbm_tokens(self) -> int:
        return int(self._cache.evictable_size())

    @property
    def dram_capacity_tokens(self) -> int:
        return int(self._cache.cache_controller.mem_pool_host.size)

    @property
    def free_dram_tokens(self) -> int:
        return int(self._cache.cache_controller.mem_pool_host.available_size())

    @property
    def bytes_per_token(self) -> int:
        return int(self._cache.cache_controller.mem_pool_host.size_per_token)

    @property
    def has_disk(self) -> bool:
        return bool(self._cache.enable_storage)

    @functools.cached_property
    def disk_capacity_tokens(self) -> int:
        size_bytes = self._store._evictor.max_size_bytes or shutil.disk_usage(self._store.file_path).total
        return int(size_bytes) // self.bytes_per_token

    @property
    def used_disk_tokens(self) -> int:
        return int(self._store._evictor._total_bytes) // self.bytes_per_token

    @property
    def shortest_disk_read_tokens(self) -> int:
        return int(self._cache.prefetch_threshold)

    @property
    def _store(self) -> Any:
        return self._cache.cache_controller.storage_backend

    # Locks

    def nodes_in_disk_io(self) -> list[Node]:
        ids = [node_id for node_id, _ in self._cache.ongoing_backup.values()]
        ids += [read.anchor_node_id for read in self._cache.ongoing_prefetch.values()]
        return [self._core.node_by_id(node_id) for node_id in ids]

    def is_pinned_by_request(self, node: Node) -> bool:
        """Like `is_pinned`, but leaving out the copies that this plugin started below the node."""
        locks = node.component_data[BASE_COMPONENT_TYPE].lock_ref
        return bool(locks) and locks > sum(
            write.lock_params is not None and node in lineage(self._core.node_by_id(write.node_id))
            for write in self._cache.ongoing_write_through.values()
        )

    # Room. Stock eviction would take owned KV as well; a migration may take only what nobody needs.

    def clear_hbm(self, tokens: int) -> bool:
        self._evict_unowned(self._core.evictable_device_leaves, self.leave_hbm, lambda: self.free_hbm_tokens >= tokens)
        return self.free_hbm_tokens >= tokens

    def clear_dram(self, tokens: int) -> bool:
        self._evict_unowned(self._core.evictable_host_leaves, self.leave_tree, lambda: self.free_dram_tokens >= tokens)
        if (short := tokens - self.free_dram_tokens) > 0:
            self._run_core_step(self._core._reclaim_full_host_duplicates, short)
        return self.free_dram_tokens >= tokens

    def _evict_unowned(self, leaves: set[Node], evict: Callable[[Node], None], done: Callable[[], bool]) -> None:
        if done():
            return
        heap = [(leaf.last_access_time, leaf.id, leaf) for leaf in leaves]
        heapq.heapify(heap)
        while heap and not done():
            leaf = heapq.heappop(heap)[-1]
            if leaf in leaves and not leaf.tag.claims and not is_copying(leaf):
                evict(leaf)
                heapq.heappush(heap, (leaf.parent.last_access_time, leaf.parent.id, leaf.parent))

    # Copies

    def missing_from_dram(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if not node.backuped]

    def start_copy_to_dram(self, nodes: list[Node]) -> bool:
        """Takes nodes leaf first, with room already cleared. One lock on the leaf holds all until the copy lands."""
        cache = self._cache
        lock = cache.inc_lock_ref(nodes[0].id).to_dec_params()
        specs = [cache._build_node_backup_spec(node.id, lock if node is nodes[0] else None) for node in reversed(nodes)]
        return self._submit(specs)

    def _submit(self, specs: list[Any]) -> bool:
        started = self._cache._backup_specs(specs, write_back=True) is not None
        for spec in () if started else specs:
            self._cache._release_queued_backup(spec.node_id, spec.lock_params)
        self._cache.flush_pending_backups()
        return started

    def is_in_hbm(self, last: Node) -> bool:
        return not last.evicted

    def copy_to_hbm(self, last: Node) -> bool:
        """Load `last` and all above it, and wait. False means that there was no room.

        SGLang counts a node as resident once its load is queued, and a batch waits for its own loads alone. If this
        returned early, the next request could read pages that are still being written.
        """
        cache, controller = self._cache, self._cache.cache_controller
        cache.loading_check(finish_count=len(controller.ack_load_queue))
        threshold, cache.load_back_threshold = cache.load_back_threshold, 0
        if loaded := bool(cache.load_back(last.id)):
            cache.ready_to_load_host_cache()
            cache.loading_check(finish_count=len(controller.ack_load_queue))
        cache.load_back_threshold = threshold
        return loaded

    def start_copy_to_disk(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._cache.write_backup_storage(node.id)

    def start_read_from_disk(self, ghosts: list[Node]) -> Any:
        """Takes ghosts leaf first, up to the tree. Returns a handle for `is_reading` and `end_read`."""
        self._reads += 1
        handle = CacheRequestHandle(f"aginfer-read-{self._reads}", 0)
        top = ghosts[-1]
        tokens = array(top.key.token_ids.typecode)
        for ghost in reversed(ghosts):
            tokens += ghost.key.raw_token_ids()
        self._cache.prefetch_from_storage(
            handle,
            top.parent.id,
            tokens,
            top.parent.get_last_hash_value(),
            extra_key=top.key.extra_key,
            cache_salt=top.key.cache_salt,
            request_cache_salt=top.key.request_cache_salt,
        )
        return handle

    def is_reading(self, handle: Any) -> bool:
        return bool(self._cache.has_ongoing_prefetch(handle))

    def end_read(self, handle: Any) -> None:
        self._cache._abandon_attempt(handle)

    # Removals, of a node with nothing below it in that tier

    def leave_hbm(self, node: Node) -> None:
        """With no copy in DRAM the node leaves the tree, and so does all below it."""
        if node.backuped:
            self._cache._demote(node.id, defaultdict(int))
        else:
            self._cache._drop_subtree_no_host(node.id, defaultdict(int))

    def leave_tree(self, node: Node) -> None:
        if not node.evicted:
            self.leave_hbm(node)
        if node.tag.in_tree:
            self._run_core_step(self._core._evict_host_leaf, node)

    def drop_dram_copy(self, node: Node) -> None:
        self._run_core_step(self._core._release_full_host_duplicate, node)

    def erase_from_disk(self, node: Node) -> None:
        for page in node.hash_value:
            erase_page(self._store, self._store._get_suffixed_key(page))
        node.tag.on_disk = False
        node.tag.touch()

    def _run_core_step(self, step: Callable[..., None], subject: Any) -> None:
        result = DriveHostEvictionResult()
        step(subject, result.tracker, result.device_frees, result.host_frees, cache_actions=result.cache_actions)
        self._cache._apply_eviction_result(result)
