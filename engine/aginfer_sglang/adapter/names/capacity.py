"""The names that one copy a host needs. Any SGLang that has them all gets it."""

_CACHE = "srt.mem_cache"
_ASSEMBLER = f"{_CACHE}.hybrid_cache.hybrid_pool_assembler"

BUILDER = {
    "srt.managers.cache_controller:HiCacheController.move_indices": "device_indices host_indices",
    f"{_CACHE}.kv_cache_builder:build_kv_cache": "hicache_draft_plan tp_worker",
}
"""The codecs need these too."""

ONE_COPY = {
    "srt.configs.model_config:ModelConfig": "attention_arch",
    "srt.distributed.parallel_state:GroupCoordinator": "cpu_group",
    "srt.layers.linear:QKVParallelLinear": "num_kv_head_replicas total_num_kv_heads",
    "srt.layers.radix_attention:RadixAttention": "children modules",
    "srt.managers.cache_controller:HiCacheController": "mem_pool_host",
    "srt.managers.tp_worker:TpModelWorker": "model_runner",
    "srt.model_executor.model_runner:ModelRunner": "device model model_config token_to_kv_pool",
    "srt.runtime_context": "get_memory get_parallel",
    "srt.runtime_context:ParallelContext": "attn_tp_size tp_group",
    "srt.runtime_context:_ConfigBag": "override",
    "srt.server_args:ServerArgs": "hicache_ratio hicache_size resolved_dict",
    "srt.speculative.base_spec_worker:HiCacheDraftPlan": "mode",
    f"{_CACHE}.allocator.base:BaseTokenToKVPoolAllocator": "get_kvcache",
    f"{_CACHE}.cache_init_params:CacheInitParams": "mtp_draft_device_pools token_to_kv_pool_allocator",
    f"{_CACHE}.deepseek_v4_memory_pool": "DeepSeekV4TokenToKVPool",
    f"{_CACHE}.hicache_auto_size": "_draft_bytes _estimate_hicache_bytes _pool_bytes",
    f"{_CACHE}.hybrid_cache.hybrid_cache_controller:HybridCacheController": """
        _page_backup _page_transfer attach_storage_backend
    """,
    _ASSEMBLER: "build_mamba_host_pool",
    f"{_ASSEMBLER}:attach_hybrid_pool_to_unified_cache": "cache params server_args storage_backend",
    f"{_ASSEMBLER}:build_pool_entry": "host_pool name",
    f"{_CACHE}.l2_transfer:L2Transfer": "host_indices host_pool",
    f"{_CACHE}.l2_transfer:L2TransferEngine._submission": "stream transfer_key transfers",
    f"{_CACHE}.pool_host.base": """
        HICACHE_HOST_MEMORY_RESERVE_BYTES _host_memory_budget available_host_memory_bytes host_memory_budget_scope
        ranks_per_host
    """,
    f"{_CACHE}.pool_host.base:HostKVCache": """
        _merge_release_slots allocator backup_from_device_all_layer destroy page_size release_slots size
    """,
    f"{_CACHE}.pool_host.common:alloc_with_host_register": "allocator dims dtype registration_granularity_bytes",
    f"{_CACHE}.pool_host.common": """
        ALLOC_MEMORY_FUNCS _CUDA_HOST_REGISTERED_RANGES_ATTR _cuda_host_register _cuda_host_unregister
    """,
    f"{_CACHE}.pool_host.group:HostPoolGroup": "entries",
}
