"""The tiers of a sliding-window model. Sizes are those of the full layers, and a unit's windows travel with it."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE, ComponentType
from sglang.srt.mem_cache.unified_cache.components.base import EvictLayer
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import DriveHostEvictionResult
from sglang.srt.mem_cache.unified_radix_cache import _NodeBackupSpec

from aginfer_sglang.rank.ledger import Node
from aginfer_sglang.rank.tiers import Tiers, is_copying
from aginfer_sglang.rank.windows import OwnedWindows, window_in_dram, window_in_hbm


class WindowTiers(Tiers):
    def __init__(self, cache: Any, windows: OwnedWindows) -> None:
        super().__init__(cache)
        self._windows = windows
        self._allocator = cache.token_to_kv_pool_allocator

    @property
    def hbm_capacity_tokens(self) -> int:
        return int(self._allocator.size_full)

    @property
    def free_hbm_tokens(self) -> int:
        return int(self._allocator.full_available_size())

    def missing_from_dram(self, nodes: list[Node]) -> list[Node]:
        windows = self._unsaved_windows(nodes)
        return [node for node in nodes if not node.backuped or node in windows]

    def start_copy_to_dram(self, nodes: list[Node]) -> bool:
        cache, windows = self._cache, self._unsaved_windows(nodes)
        tokens = sum(len(node.key) for node in windows)
        if not self._clear(EvictLayer.HOST, lambda: self._windows._swa_kv_pool_host.available_size() >= tokens):
            return False
        specs = []
        for node in reversed(nodes):
            # A lock holds all the full layers above it, but only one window.
            lock = cache.inc_lock_ref(node.id).to_dec_params() if node is nodes[0] or node in windows else None
            full = node.component_data[BASE_COMPONENT_TYPE].value
            transfers = {ComponentType.SWA: [self._transfer_of(node)]} if node in windows else {}
            specs.append(
                _NodeBackupSpec(node.id, lock, full[:0] if node.backuped else full, transfers, [node.id], None)
            )
            node.tag.touch()
        return self._submit(specs)

    def is_in_hbm(self, last: Node) -> bool:
        return super().is_in_hbm(last) and not self._window_tokens_to_load(last)

    def copy_to_hbm(self, last: Node) -> bool:
        tokens = self._window_tokens_to_load(last)
        fits = self._clear(EvictLayer.DEVICE, lambda: self._allocator.swa_available_size() >= tokens)
        return fits and super().copy_to_hbm(last)

    def drop_dram_copy(self, node: Node) -> None:
        """A window that is only in DRAM stays there, and one that a load is reading stays until it is evicted."""
        super().drop_dram_copy(node)
        if window_in_hbm(node) and not node.component_data[ComponentType.SWA].host_lock_ref:
            self._drop_window(node, EvictLayer.HOST)

    def _unsaved_windows(self, nodes: list[Node]) -> set[Node]:
        needed = self._needed()
        return {node for node in nodes if node in needed and window_in_hbm(node) and not window_in_dram(node)}

    def _window_tokens_to_load(self, last: Node) -> int:
        nodes = self._windows.window_of(last) if self._windows.is_whole(last) else []
        return sum(len(node.key) for node in nodes if not window_in_hbm(node))

    def _needed(self) -> set[Node]:
        return {node for node, _ in self._windows.needed()}

    def _transfer_of(self, node: Node) -> Any:
        rows = node.component_data[ComponentType.SWA].value.to(torch.int64)
        return PoolTransfer(name=self._windows.pool_name, device_indices=rows, nodes_to_load=[node.id])

    def _clear(self, layer: Any, done: Callable[[], bool]) -> bool:
        """Drop spare windows from one pool, oldest first."""
        if done():
            return True
        needed = self._needed()
        lru = (self._core.lru_lists if layer is EvictLayer.DEVICE else self._core.host_lru_lists)[ComponentType.SWA]
        following = lru.get_lru_no_lock()
        while (node := following) and not done():
            following = lru.get_prev_no_lock(node)
            if node not in needed and not is_copying(node):
                self._drop_window(node, layer)
        return done()

    def _drop_window(self, node: Node, layer: Any) -> None:
        result = DriveHostEvictionResult()
        self._core._evict_component_and_detach_lru(
            node, self._windows, result.device_frees, result.host_frees, result.cache_actions, target=layer
        )
        self._cache._apply_eviction_result(result)
