"""Extends SGLang's own audit, which SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK=1 turns on."""

import zlib
from typing import Any

import torch

from aginfer_sglang.rank.runs import owned_runs


def audit(cache: Any) -> None:
    """The ledger and the host pools of an idle engine."""
    core, controller, nodes = cache.tree_core, cache.cache_controller, cache.tree_core._collect_all_nodes()
    kept = owned_runs(core.ledger)
    owned = {node for run in kept for node in run.nodes}
    assert all(bool(node.tag.claims) == (node in owned) for node in nodes), "a claim is off its path"
    assert not any(node.tag.ghosts.keys() & node.children.keys() for node in nodes), "a ghost has a live twin"
    for run in kept:
        run.valid = False
    fresh = owned_runs(core.ledger)
    assert [(run.nodes, run.tiers, run.contexts) for run in kept] == [
        (run.nodes, run.tiers, run.contexts) for run in fresh
    ], "a change to a node went unrecorded"

    if cache.enable_storage:
        releases = [controller.host_mem_release_queue, *controller.extra_host_mem_release_queues.values()]
        if not all(queue.empty() for queue in releases):
            return
    in_use = controller.mem_pool_host.size - controller.mem_pool_host.available_size()
    assert in_use == sum(node.tokens for node in nodes if node.in_dram), "host pages leaked"
    for pool in core.tails:
        in_use = pool.host_pool.size - pool.host_pool.available_size()
        assert in_use == sum(pool.slots(node) for node in nodes if pool.in_dram(node)), f"{pool.pool_name} pages leaked"


def check_ranks_agree(cache: Any, *facts: object) -> None:
    """Only the first tensor-parallel rank's answers are heard, so an audited engine compares the others'."""
    digest = zlib.crc32(repr(facts).encode())
    bounds = torch.tensor([digest, -digest])
    cache._all_reduce(bounds, torch.distributed.ReduceOp.MIN)
    assert bounds.tolist() == [digest, -digest], f"the ranks disagree, and this one has {facts}"
