"""The names that coded host pools need. Any SGLang that has them all gets the codecs."""

_CACHE = "srt.mem_cache"

NAMES = {
    "srt.runtime_context": "get_memory",
    f"{_CACHE}.device_pool_info:DevicePoolInfo": "buffer_info",
    f"{_CACHE}.device_pool_info:KVBufferLayout": "NHD",
    f"{_CACHE}.device_pool_info:KVBuffers": "k layout v",
    f"{_CACHE}.device_pool_info:MHABufferInfo": "buffers device head_dim head_num page_envelope scales v_head_dim",
    f"{_CACHE}.device_pool_info:MLABufferInfo": "buffers device kv_cache_dim scales",
    f"{_CACHE}.hybrid_cache.hybrid_pool_assembler": "_build_mha_mla_host_pool build_kv_host_pool",
    f"{_CACHE}.memory_pool:KVCache": "dtype end_layer get_device_pool_infos size start_layer",
    f"{_CACHE}.pool_host.base:HostKVCache": """
        allocator backup_from_device_all_layer device get_data_page get_dummy_flat_data_page get_size_per_token
        init_kv_buffer kv_buffer load_to_device_per_layer page_num page_size pin_memory prepare_transfer_indices
        set_from_flat_data_page
    """,
    f"{_CACHE}.pool_host.common": "ALLOC_MEMORY_FUNCS hugepage_size_requested",
    f"{_CACHE}.pool_host.mha:MHATokenToKVPoolHost": "can_use_write_back_jit get_page_buffer_meta",
}
