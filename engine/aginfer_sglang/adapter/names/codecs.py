"""The names that coded host pools need. Any SGLang that has them all gets the codecs."""

_CACHE = "srt.mem_cache"

NAMES = {
    "srt.arg_groups.model_override_base": "resolving_view",
    "srt.distributed.parallel_state:GroupCoordinator": "all_gather_object",
    "srt.runtime_context": "get_memory get_parallel get_server_args",
    f"{_CACHE}.device_pool_info:DevicePoolInfo": "buffer_info pool_name",
    f"{_CACHE}.device_pool_info:KVBufferLayout": "NHD",
    f"{_CACHE}.device_pool_info:KVBuffers": "k layout v",
    f"{_CACHE}.device_pool_info:MHABufferInfo": "buffers device head_dim head_num scales v_head_dim",
    f"{_CACHE}.device_pool_info:MLABufferInfo": "buffers device kv_cache_dim packed_fp8 scales",
    f"{_CACHE}.hicache_storage:PoolName": "KV",
    f"{_CACHE}.hicache_storage:PoolTransfer": "host_indices indices_from_pool name",
    f"{_CACHE}.hybrid_cache.hybrid_cache_controller:HybridCacheController": """
        attach_storage_backend attn_tp_group load mem_pool_host tp_group
    """,
    f"{_CACHE}.hybrid_cache.hybrid_pool_assembler": """
        _build_mha_mla_host_pool build_hybrid_mamba_stack build_kv_host_pool build_minimax_sparse_hicache_stack
    """,
    f"{_CACHE}.memory_pool:KVCache": "dtype end_layer get_device_pool_infos layer_num size start_layer",
    f"{_CACHE}.memory_pool:MiniMaxSparseKVPool": "index_k_pool",
    f"{_CACHE}.pool_host.base:HostKVCache": """
        allocator backup_from_device_all_layer device get_data_page get_dummy_flat_data_page get_size_per_token
        init_kv_buffer kv_buffer load_to_device_per_layer page_num page_size pin_memory prepare_transfer_indices
        set_from_flat_data_page size_per_token storage_format_tag
    """,
    f"{_CACHE}.pool_host.common": "ALLOC_MEMORY_FUNCS",
    f"{_CACHE}.pool_host.group:HostPoolGroup": "entries",
    f"{_CACHE}.pool_host.group:PoolEntry": "host_pool name",
    f"{_CACHE}.pool_host.mha:MHATokenToKVPoolHost": "can_use_write_back_jit get_page_buffer_meta",
}
