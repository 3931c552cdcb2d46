"""Which ranks hold the same KV, and how much larger that lets the host tier be."""

import math
from typing import Any, NamedTuple

from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache import hicache_auto_size
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

from aginfer import levels

# By the exact class's name, since a subclass may hold something else, and another SGLang may lack some.
_WHOLE_ON_EACH_RANK = {
    *("MLATokenToKVPoolHost", "DSAIndexerPoolHost", "QSAIndexerPoolHost"),
    *("DeepSeekV4PagedHostPool", "DeepSeekV4StateHostPool", "latent"),
}
_BY_HEAD = {
    *("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost", "MHATokenToKVPoolMXFP8Host"),
    *("MHATokenToKOnlyPoolHost", "MiniMaxM3Nvfp4MainKVPoolHost", "MiniMaxM3Nvfp4IndexKPoolHost", "attention"),
}


class Replication(NamedTuple):
    alike: int
    """Each run of this many ranks holds the same KV, from the first rank on."""
    has_heads: bool

    def covers(self, host_pool: Any) -> bool:
        """A coded pool names the kind that it stands for."""
        kind = getattr(host_pool, "kind", type(host_pool).__name__)
        return kind in _WHOLE_ON_EACH_RANK or (self.has_heads and kind in _BY_HEAD)


def of_model(runner: Any, ranks: int) -> Replication:
    """Heads are counted in the layers that were loaded, since a configuration has many ways to give their number."""
    if ranks == 1:
        return Replication(1, has_heads=False)
    is_latent = runner.model_config.attention_arch.name == "MLA"
    if is_latent or isinstance(runner.token_to_kv_pool, DeepSeekV4TokenToKVPool):
        return Replication(ranks, has_heads=False)
    layers = [list(module.children()) for module in runner.model.modules()]
    counts = [_alike_in(parts, ranks) for parts in layers if any(isinstance(part, RadixAttention) for part in parts)]
    return Replication(math.gcd(*counts) or 1, has_heads=True)


def _alike_in(parts: list[Any], ranks: int) -> int:
    def alike(projection: Any) -> int:
        heads, replicas = projection.total_num_kv_heads, projection.num_kv_head_replicas
        # Otherwise the projection is split over other ranks than the cache is.
        return ranks // heads if heads == 1 or heads * replicas == ranks else 1

    return math.gcd(*(alike(part) for part in parts if isinstance(part, QKVParallelLinear))) or 1


def gain(params: Any, draft_plan: Any, sharing_ranks: int) -> float:
    """Recurrent states stay private, and so does a draft that has pools of its own."""
    target = params.token_to_kv_pool_allocator.get_kvcache()
    if isinstance(target, DeepSeekV4TokenToKVPool) and not (draft_plan and draft_plan.mode == "sidecar"):
        return sharing_ranks
    all_bytes = hicache_auto_size._estimate_hicache_bytes(params, draft_plan)
    shared_bytes = hicache_auto_size._pool_bytes(target)
    shared_bytes += sum(hicache_auto_size._draft_bytes(target, draft) for draft in params.mtp_draft_device_pools)
    return float(levels.one_copy_gain([(shared_bytes, sharing_ranks), (all_bytes - shared_bytes, 1)]))
