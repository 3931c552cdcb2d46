"""Sliding-window layers, whose KV has a pool of its own in HBM and another in DRAM.

A request can resume only where the window of tokens just before it is whole. So a path needs a window at the few
places where a turn may resume, and every other window on it is spare.
"""

from collections.abc import Iterator
from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.components.base import CacheTransferPhase
from sglang.srt.mem_cache.unified_cache.components.swa import SWAComponent

from aginfer.rules import UNHINTED, Worth
from aginfer_sglang.rank.ledger import Node, lineage, span
from aginfer_sglang.rank.runs import owned_runs


def window_in_hbm(node: Node) -> bool:
    return node.component_data[ComponentType.SWA].value is not None


def window_in_dram(node: Node) -> bool:
    return node.component_data[ComponentType.SWA].host_value is not None


class OwnedWindows(SWAComponent):
    """SGLang's sliding-window component. It evicts by LRU alone, so hints move windows along its lists."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._worths: dict[Node, Worth] = {}
        """Of the needed windows' nodes as the current walk began, lowest first."""

    def window_of(self, last: Node) -> list[Node]:
        return span(last, self.sliding_window_size)

    def is_whole(self, last: Node) -> bool:
        return all(window_in_hbm(node) or window_in_dram(node) for node in self.window_of(last))

    def needed(self) -> Iterator[tuple[Node, Node]]:
        """Each node of each window that a program needs, paired with the node that ends that window.

        A turn resumes at the end of a unit or, if its client rewrites the reply, at the end of the prompt before it.
        That may be a few tokens off, which the extra page allows for.
        """
        ledger = self.tree_core.ledger
        ends = [run.nodes[0] for run in owned_runs(ledger)]
        ends += [claim.stem for claim in ledger.claims() if claim.stem and claim in claim.stem.tag.claims]
        for end in ends:
            for node in span(end, self.sliding_window_size + self.tree_core.page_size):
                yield node, end

    def release_unusable(self) -> None:
        """Cut each claim back to where a request could resume. The KV past that is unowned, and so goes first."""
        ledger = self.tree_core.ledger
        for claim in ledger.claims():
            if not self.is_whole(claim.tip):
                ledger.move(claim, next(filter(self.is_whole, lineage(claim.tip)), self.tree_core.root_node))

    def begin_walk(self) -> None:
        worths: dict[Node, Worth] = {}
        for node, end in self.needed():
            worth = self.tree_core.eviction_strategy.worth(end)
            worths[node] = max(worth, worths.get(node, worth))
        self._worths = dict(sorted(worths.items(), key=lambda item: (item[1], item[0].last_access_time)))

    def _reorder(self, lru: Any) -> None:
        listed = [node for node, worth in self._worths.items() if worth != UNHINTED and lru.in_list(node)]
        for node in listed:
            lru.reset_node_mru(node)
        for node in reversed(listed):
            if self._worths[node] < UNHINTED:
                lru._remove_node(node)
                lru._add_node_after(lru.tail.lru_prev[lru._pt], node)

    def _evict_device_start(self, request_cnt: int) -> None:
        self._reorder(self.tree_core.lru_lists[self.component_type])
        super()._evict_device_start(request_cnt)

    def drive_host_eviction(self, *args: Any, **kwargs: Any) -> None:
        self._reorder(self.tree_core.host_lru_lists[self.component_type])
        super().drive_host_eviction(*args, **kwargs)

    def _evict_device_next_node(self, tracker: Any, *args: Any, **kwargs: Any) -> Any:
        # SGLang does not write back the window of an inner node whose other layers are in DRAM already.
        victim = self._evict_device_cursor
        if victim in self._worths and victim.backuped and window_in_hbm(victim) and not window_in_dram(victim):
            self.cache.backup_node_for_write_back(victim.id)
        return super()._evict_device_next_node(tracker, *args, **kwargs)

    def _collect_unbacked_swa_nodes(self, node: Node) -> list[Node]:
        """What an eviction of `node` writes back: no spare window, and no unowned one at a hinted one's expense."""
        nodes: list[Node] = super()._collect_unbacked_swa_nodes(node)
        if node.tag.claims:
            return nodes if node in self._worths else []
        if not nodes or not self.tree_core.eviction_strategy.standings:
            return nodes
        fits = self._fits_beside_hinted(sum(len(each.key) for each in nodes))
        return nodes if fits and not self.cache.would_displace_owned(node) else []

    def _fits_beside_hinted(self, tokens: int) -> bool:
        room: int = self._swa_kv_pool_host.available_size()
        for node in self.tree_core.host_lru_lists[self.component_type].cache.values():
            if room >= tokens:
                break
            room += 0 if self._worths.get(node, UNHINTED) > UNHINTED else len(node.key)
        return room >= tokens

    def build_hicache_transfers(self, node: Node, phase: Any, **options: Any) -> Any:
        # A request loads only up to a whole window. A migration may stop anywhere, which SGLang would die of.
        if phase == CacheTransferPhase.LOAD_BACK and not self.is_whole(node):
            return None
        return super().build_hicache_transfers(node, phase, **options)
