"""The copies that nobody orders. They differ from stock only for contexts that a live hint gives some worth."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from typing_extensions import override

from aginfer.rules import writes_behind
from aginfer_sglang.adapter.cache import OwnedCache
from aginfer_sglang.adapter.envelopes import context_of
from aginfer_sglang.rank.nodes import Node, lineage


def _unowned_branch(leaf: Node) -> Iterator[Node]:
    return takewhile(lambda node: node is leaf or (not node.tag.claims and len(node.children) == 1), lineage(leaf))


class WriteBackCache(OwnedCache):
    @override
    def reset(self) -> None:
        super().reset()
        self._finished_tips: list[Node] = []
        self._is_landing = False

    # To DRAM. An eviction's copy stalls the GPU, and under load a turn's KV is evicted as soon as the turn ends.

    @override
    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        if checkpointed and self._is_valued(context_of(req)):
            self._finished_tips.append(self.tree_core.node_by_id(req.last_node))
        super().on_release(req, checkpointed=checkpointed)

    @override
    def check_hicache_events(self) -> None:
        super().check_hicache_events()
        while self._finished_tips:
            tip = self._finished_tips.pop()
            if tip.tag.in_tree:
                self._write_behind(tip)

    def _write_behind(self, tip: Node) -> None:
        tiers = self.tiers
        if not writes_behind(tiers.free_hbm_tokens, tiers.hbm_capacity_tokens):
            return
        path = [node for node in takewhile(lambda node: not node.is_pinned, lineage(tip)) if node.in_hbm]
        if any(node.tag.is_moving or node.is_landing for node in path):
            return
        # Clearing room can take this path's own second copies, which then need room too.
        while nodes := tiers.missing_from_dram(path):
            tokens = sum(node.tokens for node in nodes if not node.in_dram)
            if tokens <= tiers.free_dram_tokens:
                tiers.start_copy_to_dram(nodes)
                return
            if not tiers.clear_dram(tokens):
                return

    @override
    def _evict_device_leaf(self, node_id: int, tracker: Any) -> Any:
        node = self.tree_core.node_by_id(node_id)
        if self._would_displace_better(node) and self._drop_subtree_no_host(node_id, tracker):
            return None
        return super()._evict_device_leaf(node_id, tracker)

    def _would_displace_better(self, node: Node) -> bool:
        """Whether writing this victim back means putting unowned KV into a DRAM that is full of hinted KV."""
        core = self.tree_core
        return (
            self.is_managed
            and not node.tag.claims
            and bool(self.order.priorities)
            and node in core.evictable_device_leaves
            and self.would_displace_owned(node)
        )

    def would_displace_owned(self, node: Node) -> bool:
        """The unowned nodes above count too, since they follow this one in a batch that cannot drop them."""
        if node.in_dram:
            return False
        short = sum(each.tokens for each in _unowned_branch(node) if not each.in_dram) - self.tiers.free_dram_tokens
        for leaf in self.tree_core.evictable_host_leaves:
            if short <= 0:
                break
            if not leaf.tag.claims:
                short -= sum(each.tokens for each in _unowned_branch(leaf) if not each.in_hbm)
        return short > 0

    # To disk. Stock writes whatever lands in DRAM, and so fills the disk with what is in memory anyway.

    @override
    def _finish_write_through_ack(self, ack_id: int) -> None:
        self._is_landing = True
        super()._finish_write_through_ack(ack_id)
        self._is_landing = False

    @override
    def write_backup_storage(self, node_id: int) -> None:
        claims, disk = self.tree_core.node_by_id(node_id).tag.claims, self.tiers.disk
        # Where wear is limited, the daemon spends all of the allowance.
        is_rationed = self.is_managed and self.order.priorities and disk and disk.allowance_tokens is not None
        if not (self._is_landing and (is_rationed or any(self._is_valued(claim.context) for claim in claims))):
            super().write_backup_storage(node_id)

    def leaves_reading_to_daemon(self, req: Any) -> bool:
        """The daemon sees what this context has on disk. Were a read the better way, it would have ordered one."""
        context = context_of(req)
        return self._is_valued(context) and self.ledger.ends_on_disk(context or "")

    def _is_valued(self, context: str | None) -> bool:
        return self.is_managed and self.order.is_valued(context)
