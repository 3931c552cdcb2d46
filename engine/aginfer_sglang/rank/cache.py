"""SGLang's radix cache and tree core, extended to tell the ledger of every change."""

import time
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch
from sglang.srt.mem_cache.kv.plan import TREE_WINDOW
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from aginfer.protocol import Tier
from aginfer_sglang.messages import program_of
from aginfer_sglang.rank.ledger import Ledger, Node, Tag, lineage, span
from aginfer_sglang.rank.mover import Mover
from aginfer_sglang.rank.order import HintedOrder
from aginfer_sglang.rank.runs import owned_runs
from aginfer_sglang.rank.tiers import Tiers
from aginfer_sglang.rank.timing import StepTimes
from aginfer_sglang.rank.window_tiers import WindowTiers
from aginfer_sglang.rank.windows import OwnedWindows, window_in_dram

_POLL_INTERVAL_S = 0.001
_MAX_POLLS = 30_000


def _unowned_branch(leaf: Node) -> Iterator[Node]:
    return takewhile(lambda node: node is leaf or (not node.tag.claims and len(node.children) == 1), lineage(leaf))


class OwnedTreeCore(UnifiedTreeCore):
    eviction_strategy: HintedOrder

    def __init__(self, params: Any, components: Any) -> None:
        super().__init__(params, components)
        self.eviction_strategy = HintedOrder(self.eviction_strategy)
        self.windows: OwnedWindows | None = self.component_of(TREE_WINDOW)

    def reset(self) -> None:
        super().reset()
        self.ledger = Ledger(self.root_node, self.page_size, lambda node, at: self._split_node(node.key, node, at)[0])

    def _register_node(self, node: Node) -> None:
        super()._register_node(node)
        node.tag = Tag()

    def _split_node(self, key: Any, child: Node, split_len: int) -> tuple[Node, Any]:
        upper, action = super()._split_node(key, child, split_len)
        self.ledger.on_split(upper, child)
        return upper, action

    def _remove_leaf_from_parent(self, node: Node) -> None:
        super()._remove_leaf_from_parent(node)
        self.ledger.on_remove(node)

    def insert_host(self, *args: Any, **kwargs: Any) -> Any:
        result = super().insert_host(*args, **kwargs)
        if result.inserted_host_node is not None:
            node = self.node_by_id(result.inserted_host_node)
            node.tag.on_disk = True
            node.tag.touch()
            self.ledger.on_grow(node.parent)
        return result

    # The four ways in which a node enters or leaves HBM or DRAM.

    def _evict_component_and_detach_lru(self, node: Node, *args: Any, **kwargs: Any) -> Any:
        node.tag.touch()
        return super()._evict_component_and_detach_lru(node, *args, **kwargs)

    def _unevict_node_on_insert(self, node: Node, *args: Any, **kwargs: Any) -> None:
        node.tag.touch()
        super()._unevict_node_on_insert(node, *args, **kwargs)

    def finish_write_through(self, node_ids: list[int], ack_id: int) -> None:
        self._touch(node_ids)
        super().finish_write_through(node_ids, ack_id)

    def commit_load_back(self, node_id: int, device_indices: Any, kv_xfer: Any, comp_xfers: Any) -> Any:
        self._touch(kv_xfer.nodes_to_load)
        return super().commit_load_back(node_id, device_indices, kv_xfer, comp_xfers)

    def _touch(self, node_ids: list[int]) -> None:
        for node_id in node_ids:
            self.node_by_id(node_id).tag.touch()

    def evict_device_start(self, *args: Any) -> None:
        self._begin_walk()
        super().evict_device_start(*args)

    def drive_host_eviction(self, *args: Any) -> Any:
        self._begin_walk()
        return super().drive_host_eviction(*args)

    def _begin_walk(self) -> None:
        self.eviction_strategy.begin_walk()
        # A walk of HBM starts one of DRAM for each victim, and one ranking serves them all.
        if self.windows and not any(component.is_evict_device_ongoing for component in self.components):
            self.windows.begin_walk()


class OwnedCache(UnifiedRadixCache):
    tree_core: OwnedTreeCore

    def __init__(self, params: Any) -> None:
        self.generation = 0
        """Counts the times that everything known about the KV became void."""
        self.step_times = StepTimes()
        self.prompt_tokens = 0
        self.hit_tokens: Counter[Tier] = Counter()
        params.component_registry_override = (params.component_registry_override or {}) | {TREE_WINDOW: OwnedWindows}
        super().__init__(params)

    def reset(self) -> None:
        super().reset()
        self.generation += 1
        windows = self.tree_core.windows
        self.tiers = WindowTiers(self, windows) if windows else Tiers(self)
        self.mover = Mover(
            self.tiers, self.tree_core.ledger, lambda: self.tree_core.eviction_strategy.queued_programs()
        )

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

    def insert(self, params: Any) -> Any:
        result = super().insert(params)
        if result.last_device_node is not None and not self.is_root(result.last_device_node):
            self.tree_core.ledger.on_grow(self.tree_core.node_by_id(result.last_device_node).parent)
        return result

    def checkpoint_into_tree(self, req: Any, **kwargs: Any) -> None:
        super().checkpoint_into_tree(req, **kwargs)
        if program := program_of(req):
            self.tree_core.ledger.follow(req.rid, program, self.tree_core.node_by_id(req.last_node))

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        super().on_release(req, checkpointed=checkpointed)
        self.tree_core.ledger.settle(req.rid)
        if req.finished():
            self.prompt_tokens += len(req.origin_input_ids)
            self.hit_tokens.update(
                hbm=req.cached_tokens_device, dram=req.cached_tokens_host, disk=req.cached_tokens_storage
            )

    def is_backuped(self, node_id: int) -> bool:
        """The scheduler asks this only to decide whether the disk is worth a look past a matched prefix.

        Under write-back it always is: a shared prefix can stay in HBM alone while its continuation is on disk.
        """
        return True

    def _evict_device_leaf(self, node_id: int, tracker: Any) -> Any:
        node = self.tree_core.node_by_id(node_id)
        if self._would_displace_better(node) and self._drop_subtree_no_host(node_id, tracker):
            return None
        return super()._evict_device_leaf(node_id, tracker)

    def _would_displace_better(self, node: Node) -> bool:
        """Whether writing this victim back means putting unowned KV into a DRAM that is full of hinted KV."""
        core = self.tree_core
        return (
            not node.tag.claims
            and bool(core.eviction_strategy.standings)
            and node in core.evictable_device_leaves
            and self.would_displace_owned(node)
        )

    def would_displace_owned(self, node: Node) -> bool:
        """The unowned nodes above count too, since they follow this one in a batch that cannot drop them."""
        if node.backuped:
            return False
        short = sum(len(each.key) for each in _unowned_branch(node) if not each.backuped) - self.tiers.free_dram_tokens
        for leaf in self.tree_core.evictable_host_leaves:
            if short <= 0:
                break
            if not leaf.tag.claims:
                short -= sum(len(each.key) for each in _unowned_branch(leaf) if each.evicted)
        return short > 0

    def _finish_backup_ack(
        self, operation: Any, *, requested_tokens: int | None, agreed_tokens: int, **kw: Any
    ) -> None:
        if (entry := self.ongoing_backup.get(operation.id)) and agreed_tokens == requested_tokens:
            for node in span(self.tree_core.node_by_id(entry[0]), agreed_tokens):
                node.tag.on_disk = True
                node.tag.touch()
        super()._finish_backup_ack(operation, requested_tokens=requested_tokens, agreed_tokens=agreed_tokens, **kw)

    def check_hicache_events(self) -> None:
        super().check_hicache_events()
        self.mover.advance()
        if self.enable_storage:
            self.tree_core.ledger.trim_ghosts(self.tiers.disk_capacity_tokens)

    def transfers_in_flight(self) -> bool:
        return bool(super().transfers_in_flight()) or self.mover.busy

    def check_ranks_agree(self, *facts: object) -> None:
        """Only the first tensor-parallel rank's answers are heard, so an audited engine compares the others'."""
        digest = zlib.crc32(repr(facts).encode())
        bounds = torch.tensor([digest, -digest])
        self._all_reduce(bounds, torch.distributed.ReduceOp.MIN)
        assert bounds.tolist() == [digest, -digest], f"the ranks disagree, and this one has {facts}"

    def sanity_check(self) -> None:
        """SGLang's idle audit (SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK=1), extended to the ledger and the host pool."""
        super().sanity_check()
        core, nodes = self.tree_core, self.tree_core._collect_all_nodes()
        kept = owned_runs(core.ledger)
        owned = {node for run in kept for node in run.nodes}
        assert all(bool(node.tag.claims) == (node in owned) for node in nodes), "a claim is off its path"
        assert not any(node.tag.ghosts.keys() & node.children.keys() for node in nodes), "a ghost has a live twin"
        for run in kept:
            run.valid = False
        fresh = owned_runs(core.ledger)
        assert [(run.nodes, run.tiers, run.programs) for run in kept] == [
            (run.nodes, run.tiers, run.programs) for run in fresh
        ], "a change to a node went unrecorded"
        if not self.enable_storage or self.cache_controller.host_mem_release_queue.empty():
            in_use = self.cache_controller.mem_pool_host.size - self.tiers.free_dram_tokens
            assert in_use == sum(len(node.key) for node in nodes if node.backuped), "host pages leaked"
        if core.windows:
            pool = core.windows._swa_kv_pool_host
            held = sum(len(node.key) for node in nodes if window_in_dram(node))
            assert pool.size - pool.available_size() == held, "host pages of windows leaked"
