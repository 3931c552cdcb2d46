"""The kinds of a cache's pools, as `aginfer.levels` names them: foreseen from a model, and as they were built."""

from typing import Any

from sglang.srt.configs import model_config
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import (
    AsymmetricMHATokenToKVPoolHost,
    MHATokenToKOnlyPoolHost,
    MHATokenToKVPoolHost,
)
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from aginfer_sglang.adapter.capacity.coded_pool import CodedHostPool

_BY_CLASS = {
    MHATokenToKVPoolHost: "attention",
    AsymmetricMHATokenToKVPoolHost: "attention",
    MLATokenToKVPoolHost: "latent",
    MambaPoolHost: "state",
    DSAIndexerPoolHost: "indexer",
    MHATokenToKOnlyPoolHost: "indexer",
}
_BY_NAME = {PoolName.SWA: "window", PoolName.DRAFT: "draft", PoolName.DRAFT_INDEXER: "draft"}
_PLAIN_DTYPES = "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"


def foreseen(options: dict[str, Any], model: Any) -> list[str]:
    config, dtype = model.hf_config, options["kv_cache_dtype"]
    if model_config.is_deepseek_v4(config):
        return ["compressed"]
    main = "latent" if model.attention_arch.name == "MLA" else "attention"
    present = {
        main if dtype in _PLAIN_DTYPES else f"{dtype} {main}": not model.is_hybrid_swa
        or model.full_attention_layer_ids,
        "window": model.is_hybrid_swa,
        "state": uses_ssm_state(model),
        "indexer": model_config.is_deepseek_dsa(config) or model_config.is_minimax_sparse(config),
        "draft": options["speculative_algorithm"] not in (None, "NGRAM"),
    }
    return [kind for kind, is_present in present.items() if is_present]


def on_device(context: Any) -> list[str]:
    """What shows before there is a cache, which is enough to tell whether it can be the plugin's."""
    if isinstance(context.params.token_to_kv_pool_allocator.get_kvcache(), DeepSeekV4TokenToKVPool):
        return ["compressed"]
    if context.is_hybrid_swa and not context.params.swa_gates_prefix_match:
        return ["ring"]
    return ["window"] if context.is_hybrid_swa and context.full_tokens_per_layer == 0 else ["attention"]


def built(cache: Any) -> list[str]:
    return [_kind(entry) for entry in cache.host_pool_group.entries]


def of_host_pool(pool: Any) -> str | None:
    return pool.kind if isinstance(pool, CodedHostPool) else _BY_CLASS.get(type(pool))


def _kind(entry: Any) -> str:
    if (kind := of_host_pool(entry.host_pool)) and entry.name in (
        PoolName.KV,
        PoolName.MAMBA,
        PoolName.INDEXER,
        *_BY_NAME,
    ):
        return _BY_NAME.get(entry.name, kind)
    return type(entry.host_pool).__name__ if entry.name in (PoolName.KV, PoolName.INDEXER) else str(entry.name)


def holds_every_token(name: Any, cache: Any) -> bool:
    beside = {spec.pool_name for spec in cache.sidecar_pool_specs if spec.indices_from_pool == PoolName.KV}
    return name == PoolName.KV or name in beside
