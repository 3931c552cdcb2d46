"""SGLang's radix cache, extended to keep the ledger and to run the mover."""

import time
from collections import Counter
from typing import Any

from sglang.srt.mem_cache.kv.plan import TREE_STATE, TREE_WINDOW
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from typing_extensions import override

from aginfer.protocol import Tier
from aginfer_sglang.adapter.audit import audit
from aginfer_sglang.adapter.envelopes import context_of
from aginfer_sglang.adapter.loads import LoadsAhead
from aginfer_sglang.adapter.states import States
from aginfer_sglang.adapter.tiers import CacheTiers
from aginfer_sglang.adapter.timing import StepTimes
from aginfer_sglang.adapter.tree import OwnedTreeCore
from aginfer_sglang.adapter.windows import Windows
from aginfer_sglang.rank import pools
from aginfer_sglang.rank.mover import Mover
from aginfer_sglang.rank.nodes import span

_POLL_INTERVAL_S = 0.001
_MAX_POLLS = 30_000


class OwnedCache(UnifiedRadixCache):
    tree_core: OwnedTreeCore
    page_size: int

    def __init__(self, params: Any) -> None:
        self.generation = 0
        self.is_managed = False
        """Set once all the pools exist, if the plugin may move them."""
        self.bytes_per_token = 0
        self.step_times = StepTimes()
        self.prompt_tokens = 0
        self.hit_tokens: Counter[Tier] = Counter()
        ours = {TREE_WINDOW: Windows, TREE_STATE: States}
        params.component_registry_override = ours | (params.component_registry_override or {})
        super().__init__(params)

    @override
    def reset(self) -> None:
        super().reset()
        self.generation += 1
        self.ledger, self.order, self.tiers = self.tree_core.ledger, self.tree_core.order, CacheTiers(self)
        self.mover = Mover(self.tiers, self.ledger, lambda: self.order.queued_contexts())
        self.loads = LoadsAhead(self)

    def release_unusable(self) -> None:
        pools.release_unusable(self.tree_core.tails, self.ledger)

    def finish_transfers(self) -> None:
        """The limit is a count and not a time, so that all ranks stop at the same poll."""
        for _ in range(_MAX_POLLS):
            if not self.transfers_in_flight():
                return
            self.check_hicache_events()
            time.sleep(_POLL_INTERVAL_S)

    def await_disk(self) -> bool:
        """After a batch found too little HBM, wait for a read or write to end. Returns whether to try again.

        A node cannot be copied to a DRAM that the disk has locked, nor dropped while the disk has a node below it.
        The scheduler has counted it as room all the same, and would die for want of it.
        """
        tiers = self.tiers
        under_way = len(tiers.nodes_in_disk_io())
        if not under_way or not tiers.evictable_hbm_tokens:
            return False
        for _ in range(_MAX_POLLS):
            self.drain_storage_control_queues()
            if len(tiers.nodes_in_disk_io()) < under_way:
                return True
            time.sleep(_POLL_INTERVAL_S)
        return False

    @override
    def insert(self, params: Any) -> Any:
        result = super().insert(params)
        if result.last_device_node is not None and not self.is_root(result.last_device_node):
            self.ledger.on_grow(self.tree_core.node_by_id(result.last_device_node).parent)
        return result

    @override
    def checkpoint_into_tree(self, req: Any, **kwargs: Any) -> None:
        super().checkpoint_into_tree(req, **kwargs)
        tip = self.tree_core.node_by_id(req.last_node)
        self.loads.land_if_on_path(tip)
        if context := context_of(req):
            self.ledger.follow(req.rid, context, tip)

    @override
    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        super().on_release(req, checkpointed=checkpointed)
        # What a migration read from disk for this turn is in DRAM by the time that the turn looks.
        read_tokens = self.ledger.read_tokens(context_of(req)) - req.cached_tokens_storage
        read_tokens = max(0, min(read_tokens, req.cached_tokens_host))
        self.ledger.settle(req.rid)
        if req.finished():
            self.prompt_tokens += len(req.origin_input_ids)
            self.hit_tokens.update(
                hbm=req.cached_tokens_device,
                dram=req.cached_tokens_host - read_tokens,
                disk=req.cached_tokens_storage + read_tokens,
            )

    @override
    def attach_storage_backend(self, *, hicache_write_policy: str | None = None, **options: Any) -> Any:
        """The level was given at start-up, and only under write-back does SGLang mark the pages that it is loading."""
        if self.is_managed and hicache_write_policy not in (None, "write_back"):
            return False, f"aginfer manages this cache with write_back. Restart it to use {hicache_write_policy}."
        return super().attach_storage_backend(hicache_write_policy=hicache_write_policy, **options)

    @override
    def is_backuped(self, node_id: int) -> bool:
        """The scheduler asks this only to decide whether the disk is worth a look past a matched prefix.

        Under write-back it always is: a shared prefix can stay in HBM alone while its continuation is on disk.
        """
        return bool(self.is_write_back or super().is_backuped(node_id))

    @override
    def _finish_backup_ack(
        self, operation: Any, *, requested_tokens: int | None, agreed_tokens: int, **kw: Any
    ) -> None:
        if (
            (entry := self.ongoing_backup.get(operation.id))
            and agreed_tokens == requested_tokens
            and self.tiers.has_disk
        ):
            last, tails = self.tree_core.node_by_id(entry[0]), self.tree_core.tails
            last.tag.resumes_on_disk |= bool(tails) and all(all(map(pool.in_dram, pool.tail(last))) for pool in tails)
            for node in span(last, agreed_tokens):
                node.tag.on_disk = True
                node.tag.touch()
        super()._finish_backup_ack(operation, requested_tokens=requested_tokens, agreed_tokens=agreed_tokens, **kw)

    @override
    def check_hicache_events(self) -> None:
        super().check_hicache_events()
        self.mover.advance()
        if self.tiers.has_disk:
            self.ledger.trim_ghosts(self.tiers.disk_capacity_tokens)

    @override
    def transfers_in_flight(self) -> bool:
        return bool(super().transfers_in_flight()) or self.mover.busy

    @override
    def sanity_check(self) -> None:
        super().sanity_check()
        audit(self)
