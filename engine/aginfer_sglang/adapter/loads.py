"""Loads beside decoding: the KV of the next prefill comes up from DRAM while others decode.

SGLang counts a node as resident once its load is queued, and makes only the batch that queued it wait. So while one of
these loads is in flight no prefill may be formed, and no running request may be handed the node's pages. Whoever cannot
wait for that calls `land`.

No lock outlives a call, other than the one that SGLang takes for each load and releases when every rank has finished
it. So an abort or a flush has nothing to undo, and all ranks decide alike.
"""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from aginfer.rules import next_prefill
from aginfer_sglang.rank.nodes import lineage


class LoadsAhead:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._tips: list[int] = []
        """The last node of each path that is on its way."""
        self._planned_for: object = None

    @property
    def in_flight(self) -> bool:
        self._tips = [tip for tip in self._tips if tip in self._cache.ongoing_load_back]
        return bool(self._tips)

    def start(self, queue: Any, places: int, chunk_tokens: int) -> None:
        """`places` is how many more requests may run, and `chunk_tokens` what the next prefill can take of them."""
        cache, tiers = self._cache, self._cache.tiers
        if not queue or places <= 0 or not cache.has_free_load_back_slot():
            return
        # A load evicts, and an eviction stops decoding until every copy to DRAM has ended.
        if cache.ongoing_write_through:
            self._planned_for = None
            return
        # Matching a prompt takes time for each token, so it is done again only when more might fit.
        situation = next(iter(queue)).rid, len(queue), places, chunk_tokens, len(cache.ongoing_prefetch)
        if situation == self._planned_for:
            return
        self._planned_for, room_tokens = situation, tiers.free_hbm_tokens + tiers.evictable_hbm_tokens
        ready = (request for request in queue if not cache.has_ongoing_prefetch(request.cache_request_handle))
        with contextlib.ExitStack() as locks:
            for request in next_prefill(self._needs(islice(ready, places), locks), room_tokens, chunk_tokens):
                # One that is refused is left to its prefill, which loads or recomputes it as stock would.
                if request.needs_host_load_back() and cache.load_back(request.best_match_node):
                    self._tips.append(request.best_match_node)
                    request.aginfer_loaded_tokens = request.host_hit_length
        cache.ready_to_load_host_cache()

    def land(self) -> bool:
        """Wait for them. Returns whether there were any."""
        if in_flight := self.in_flight:
            self._cache.loading_check(finish_count=len(self._cache.cache_controller.ack_load_queue))
        return in_flight

    def land_if_on_path(self, tip: Any) -> None:
        """A request that has computed what is being loaded gives up its own pages for those of the tree."""
        if self.in_flight:
            core = self._cache.tree_core
            tails = {node for pool in core.tails for each in self._tips for node in pool.tail(core.node_by_id(each))}
            path: Iterator[Any] = lineage(tip)
            if any(node.load_back_pending_id in self._tips or node in tails for node in path):
                self.land()

    def _needs(self, requests: Iterator[Any], locks: contextlib.ExitStack) -> Iterator[tuple[Any, int, int]]:
        """What each has in HBM is locked, so that no later load evicts it."""
        cache = self._cache
        for request in requests:
            request.init_next_round_input(cache, cow_mamba=False)
            evictable_tokens = cache.tiers.evictable_hbm_tokens
            locks.callback(cache.unlock, cache.lock(request.last_node))
            locked_tokens = evictable_tokens - cache.tiers.evictable_hbm_tokens
            absent_tokens = len(request.full_untruncated_fill_ids) - request.prefix_len
            yield request, locked_tokens + absent_tokens, absent_tokens - request.host_hit_length


def credit_dram(request: Any) -> None:
    """Once its prefill is formed. What was loaded for it would pass for a hit in HBM."""
    loaded_tokens, request.aginfer_loaded_tokens = getattr(request, "aginfer_loaded_tokens", 0), 0
    credited_tokens = request.cached_tokens_host + request.cached_tokens_storage
    tokens = min(request.cached_tokens_device, max(0, loaded_tokens - credited_tokens))
    request.cached_tokens_device -= tokens
    request.cached_tokens_host += tokens
