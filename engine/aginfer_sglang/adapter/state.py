"""One rank's state, from its scheduler and its cache."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from aginfer.protocol import RankState
from aginfer_sglang.adapter.audit import check_ranks_agree
from aginfer_sglang.adapter.cache import OwnedCache
from aginfer_sglang.adapter.disk import Disk
from aginfer_sglang.rank.pools import max_contexts
from aginfer_sglang.rank.report import describe


def rank_state(scheduler: Any, *, with_units: bool) -> RankState:
    cache: OwnedCache = scheduler.tree_cache
    usage, units = describe(cache.ledger, cache.tiers, with_units=with_units)
    if envs.SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK.get():
        check_ranks_agree(cache, usage["hbm"], [(unit.hash, unit.tokens, unit.tiers, unit.contexts) for unit in units])
    running = sum(not request.finished() for request in scheduler.running_reqs)
    queued = len(scheduler.waiting_queue) + len(scheduler.chunked_reqs)
    queued += sum(not request.finished() for request in scheduler.prefill_launched_reqs)
    hits = {tier: cache.hit_tokens[tier] for tier in usage}
    state = RankState(get_parallel().dp_rank or 0, running, queued, usage, units, cache.prompt_tokens, hits)
    state.max_running = scheduler.get_max_running_requests()
    state.prefill, state.decode = cache.step_times.prefill, cache.step_times.decode
    state.draft_tokens = cache.step_times.draft_tokens
    if with_units and (tails := cache.tree_core.tails) and (cached := max_contexts(tails, cache.ledger)) is not None:
        state.max_contexts = cached + running
    if with_units and cache.tiers.disk:
        _add_disk(state, cache, cache.tiers.disk)
    return state


def _add_disk(state: RankState, cache: OwnedCache, disk: Disk) -> None:
    """Each tensor-parallel rank has a store of its own, and only the first is heard."""
    fault = disk.store.fault
    totals = torch.tensor([disk.store.written_bytes, fault is not None])
    cache._all_reduce(totals, torch.distributed.ReduceOp.SUM)
    state.disk_written_bytes, faults = totals.tolist()
    state.disk_fault = fault or ("another rank's store has a fault: see the engine's log" if faults else None)
    state.disk_read_token_s, state.disk_write_token_s = disk.paces_s
    state.disk_allowance_tokens = disk.allowance_tokens
    ranks = get_parallel().tp_size
    state.disk_bytes_per_token = round(ranks * disk.token_bytes)
    if (limit_bytes := disk.store.limit_bytes_per_day) is not None:
        state.disk_limit_bytes_per_day = ranks * limit_bytes
