"""What SGLang's components for windows and for recurrent states have in common, as `rank.pools.TailPool`s.

They evict by LRU alone, so hints move nodes along their lists.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.mem_cache.unified_cache.components.base import EvictLayer, PreparePrefetchResult, TreeComponent
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import DriveHostEvictionResult
from typing_extensions import override

from aginfer.rules import UNHINTED, Worth
from aginfer_sglang.rank import pools
from aginfer_sglang.rank.nodes import Node


class Tails(TreeComponent):
    pool_name: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_read_from_disk = True
        self._worths: dict[Node, Worth] = {}
        """Of the needed nodes as the current walk began, lowest first."""

    def tail(self, end: Node, *, with_slack: bool = False) -> list[Node]:
        raise NotImplementedError

    def slots(self, node: Node) -> int:
        raise NotImplementedError

    def in_hbm(self, node: Any) -> bool:
        return node.component_data[self.component_type].value is not None

    def in_dram(self, node: Any) -> bool:
        return node.component_data[self.component_type].host_value is not None

    @property
    def host_pool(self) -> Any:
        return self.cache.host_pool_group.get_pool(self.pool_name)

    @property
    def cache_slots(self) -> int:
        core, kind = self.tree_core, self.component_type
        cached = core.component_evictable_size_[kind] + core.component_protected_size_[kind]
        return int(self.cache._pool_available(kind) + cached + self.host_pool.size)

    # Eviction

    def begin_walk(self) -> None:
        self._worths = pools.ranked(self, self.tree_core.ledger, self.tree_core.order.worth)

    @override
    def _evict_device_start(self, request_cnt: int) -> None:
        self._reorder(self._lru(EvictLayer.DEVICE))
        super()._evict_device_start(request_cnt)

    @override
    def drive_host_eviction(self, *args: Any, **kwargs: Any) -> None:
        self._reorder(self._lru(EvictLayer.HOST))
        super().drive_host_eviction(*args, **kwargs)

    def _lru(self, layer: Any) -> Any:
        core = self.tree_core
        return (core.lru_lists if layer is EvictLayer.DEVICE else core.host_lru_lists)[self.component_type]

    def _reorder(self, lru: Any) -> None:
        listed = [node for node, worth in self._worths.items() if worth != UNHINTED and lru.in_list(node)]
        for node in listed:
            lru.reset_node_mru(node)
        for node in reversed(listed):
            if self._worths[node] < UNHINTED:
                lru._remove_node(node)
                lru._add_node_after(lru.tail.lru_prev[lru._pt], node)

    def is_written_back(self, node: Node, slots: int) -> bool:
        """An eviction saves no spare tail, and no unowned one at a hinted one's expense."""
        if not self.cache.is_managed:
            return True
        if node.tag.claims:
            return node in self._worths
        if not self.tree_core.order.priorities:
            return True
        return self._fits_beside_hinted(slots) and not self.cache.would_displace_owned(node)

    def _fits_beside_hinted(self, slots: int) -> bool:
        room: int = self.host_pool.available_size()
        for node in self._lru(EvictLayer.HOST).cache.values():
            if room >= slots:
                break
            room += 0 if self._worths.get(node, UNHINTED) > UNHINTED else self.slots(node)
        return room >= slots

    # Migrations

    def unsaved(self, nodes: list[Node]) -> set[Node]:
        needed = self._needed()
        return {node for node in nodes if node in needed and self.in_hbm(node) and not self.in_dram(node)}

    def slots_to_load(self, last: Node) -> int:
        nodes = self.tail(last) if pools.is_whole(self, last) else []
        return sum(self.slots(node) for node in nodes if not self.in_hbm(node))

    def transfer_of(self, node: Any) -> Any:
        slots = node.component_data[self.component_type].value.long()
        return PoolTransfer(name=self.pool_name, device_indices=slots, nodes_to_load=[node.id])

    def clear_hbm(self, slots: int) -> bool:
        return self._clear(EvictLayer.DEVICE, lambda: self.cache._pool_available(self.component_type) >= slots)

    def clear_dram(self, slots: int) -> bool:
        return self._clear(EvictLayer.HOST, lambda: self.host_pool.available_size() >= slots)

    def drop_dram_copy(self, node: Any) -> None:
        """A tail that is only in DRAM stays there, and one that a load is reading stays until it is evicted."""
        if self.in_hbm(node) and not node.component_data[self.component_type].host_lock_ref:
            self._drop(node, EvictLayer.HOST)

    @override
    def prepare_prefetch(self, *args: Any, **kwargs: Any) -> Any:
        return super().prepare_prefetch(*args, **kwargs) if self.is_read_from_disk else PreparePrefetchResult()

    def _needed(self) -> set[Node]:
        return {node for node, _ in pools.needed(self, self.tree_core.ledger)}

    def _clear(self, layer: Any, done: Callable[[], bool]) -> bool:
        """Drop spare tails from one tier, oldest first."""
        if done():
            return True
        needed, lru = self._needed(), self._lru(layer)
        following = lru.get_lru_no_lock()
        while (node := following) and not done():
            following = lru.get_prev_no_lock(node)
            if node not in needed and not node.is_copying:
                self._drop(node, layer)
        return done()

    def _drop(self, node: Node, layer: Any) -> None:
        result = DriveHostEvictionResult()
        self.tree_core._evict_component_and_detach_lru(
            node, self, result.device_frees, result.host_frees, result.cache_actions, target=layer
        )
        self.cache._apply_eviction_result(result)
