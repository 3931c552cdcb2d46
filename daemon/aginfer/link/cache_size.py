"""How large a cache an engine says that it has, on routes of its own."""

import contextlib

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from aginfer.scheduler.shadow import CacheSize


class _Memory(msgspec.Struct):
    kvcache: float = 0.0
    """In GiB."""


class _Scheduler(msgspec.Struct):
    memory_usage: _Memory = msgspec.field(default_factory=_Memory)


class _ServerInfo(msgspec.Struct):
    max_total_num_tokens: int
    internal_states: list[_Scheduler] = []
    """One for each data-parallel rank."""
    enable_hierarchical_cache: bool = False
    hicache_host_memory_mode: str | None = None
    hicache_ratio: float | None = None
    hicache_size: float = 0.0
    """In GB."""
    hicache_write_policy: str = ""


def of_sglang(body: bytes) -> CacheSize:
    info = msgspec.json.decode(body, type=_ServerInfo)
    hbm_tokens, ratio = info.max_total_num_tokens * max(1, len(info.internal_states)), 0.0
    if info.enable_hierarchical_cache and info.hicache_host_memory_mode != "buffer_only":
        hbm_gib = next((each.memory_usage.kvcache for each in info.internal_states), 0.0)
        ratio = (
            info.hicache_size * 1e9 / (hbm_gib * 2**30) if info.hicache_size and hbm_gib else info.hicache_ratio or 2
        )
        # Under the other policies the host keeps a copy of what is in HBM.
        ratio -= info.hicache_write_policy != "write_back"
    return CacheSize(hbm_tokens, round(hbm_tokens * max(0.0, ratio)))


def of_vllm(body: bytes) -> CacheSize:
    tokens = 0
    for family in text_string_to_metric_families(body.decode()):
        for labels in (sample.labels for sample in family.samples if sample.name == "vllm:cache_config_info"):
            stated = labels.get("kv_cache_size_tokens", "")
            tokens += int(stated) if stated.isdigit() else int(labels["num_gpu_blocks"]) * int(labels["block_size"])
    return CacheSize(tokens, 0)


async def ask(client: httpx.AsyncClient, timeout_s: float) -> CacheSize | None:
    for route, read in (("/server_info", of_sglang), ("/get_server_info", of_sglang), ("/metrics", of_vllm)):
        reply = await client.get(route, timeout=timeout_s)
        if reply.is_server_error:
            reply.raise_for_status()
        with contextlib.suppress(ValueError, KeyError):
            if reply.is_success and (size := read(reply.content)).hbm_tokens > 0:
                return size
    return None
