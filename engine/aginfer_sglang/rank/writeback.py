"""The copies that nobody orders. They differ from stock only for programs that a live hint gives some worth."""

from itertools import takewhile
from typing import Any

from aginfer.rules import is_disk_tight, writes_behind
from aginfer_sglang.messages import program_of
from aginfer_sglang.rank.cache import OwnedCache
from aginfer_sglang.rank.ledger import Node, lineage
from aginfer_sglang.rank.mover import is_moving
from aginfer_sglang.rank.pages import Pages
from aginfer_sglang.rank.tiers import is_pinned


class WriteBackCache(OwnedCache):
    def __init__(self, params: Any) -> None:
        self.pages = Pages()
        super().__init__(params)

    def reset(self) -> None:
        super().reset()
        self._finished_tips: list[Node] = []
        self._is_landing = False

    # To DRAM. An eviction's copy stalls the GPU, and under load a turn's KV is evicted as soon as the turn ends.

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        if checkpointed and self._is_valued(program_of(req)):
            self._finished_tips.append(self.tree_core.node_by_id(req.last_node))
        super().on_release(req, checkpointed=checkpointed)

    def check_hicache_events(self) -> None:
        super().check_hicache_events()
        while self._finished_tips:
            tip = self._finished_tips.pop()
            if tip.tag.in_tree:
                self._offer_up_disk_copy(tip)
                self._write_behind(tip)

    def _write_behind(self, tip: Node) -> None:
        tiers = self.tiers
        if not writes_behind(tiers.free_hbm_tokens, tiers.hbm_capacity_tokens):
            return
        path = [node for node in takewhile(lambda node: not is_pinned(node), lineage(tip)) if not node.evicted]
        if any(is_moving(node) or node.write_through_pending_id is not None for node in path):
            return
        # Clearing room can take this path's own second copies, which then need room too.
        while nodes := tiers.missing_from_dram(path):
            tokens = sum(len(node.key) for node in nodes if not node.backuped)
            if tokens <= tiers.free_dram_tokens:
                tiers.start_copy_to_dram(nodes)
                return
            if not tiers.clear_dram(tokens):
                return

    # To disk. Stock writes whatever lands in DRAM, and so fills the disk with what is in memory anyway.

    def _finish_write_through_ack(self, ack_id: int) -> None:
        self._is_landing = True
        super()._finish_write_through_ack(ack_id)
        self._is_landing = False

    def write_backup_storage(self, node_id: int) -> None:
        claims = self.tree_core.node_by_id(node_id).tag.claims
        if not (self._is_landing and any(self._is_valued(claim.program) for claim in claims)):
            super().write_backup_storage(node_id)

    def _offer_up_disk_copy(self, tip: Node) -> None:
        """A program that has come back no longer depends on its pages, and those that are still away do."""
        own = [node for node in lineage(tip) if node.tag.on_disk and len(node.tag.claims) == 1]
        if own and self.enable_storage and self._is_disk_tight():
            names = [name for node in reversed(own) for name in node.hash_value]
            self.pages.offer_up(self.cache_controller.storage_backend, names)

    def _is_disk_tight(self) -> bool:
        tiers = self.tiers
        return is_disk_tight(tiers.disk_capacity_tokens, tiers.hbm_capacity_tokens + tiers.dram_capacity_tokens)

    def leaves_reading_to_daemon(self, req: Any) -> bool:
        """The daemon sees what this program has on disk. Were a read the better way, it would have ordered one."""
        program = program_of(req)
        return self._is_valued(program) and self.tree_core.ledger.ends_on_disk(program or "")

    def _is_valued(self, program: str | None) -> bool:
        standing = self.tree_core.eviction_strategy.standings.get(program or "")
        return standing is not None and standing.value > 0
