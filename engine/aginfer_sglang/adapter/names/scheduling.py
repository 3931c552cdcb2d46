"""The names in the scheduler's loop, the radix tree and the tiers below it."""

_CACHE = "srt.mem_cache"
_TREE = "srt.mem_cache.unified_cache"

_LOOP = {
    "srt.managers.schedule_batch:ScheduleBatch": """
        batch_is_full batch_size check_decode_mem extend_lens forward_mode hicache_consumer_index is_prefill_only
        launch_ts prefix_lens reqs tree_cache
    """,
    "srt.managers.utils:GenerationBatchResult": "num_correct_drafts",
    "srt.managers.req:Req": """
        best_match_node cache_request_handle extend_end full_untruncated_fill_ids host_hit_length init_next_round_input
        needs_host_load_back prefix_len
    """,
    "srt.managers.scheduler:Scheduler": """
        _arm_prefill_decode_interval _maybe_namespace_elastic_radix_cache _prefetch_kvcache _request_dispatcher
        _should_defer_prefill chunked_prefill_size chunked_req chunked_reqs device enable_hicache_storage enable_lmcache
        enable_unified_cache_external_linker flush_cache get_init_info get_max_running_requests handle_embedding_request
        init_request_dispatcher ipc_channels kv_shard_widening max_prefill_tokens max_req_input_len max_total_num_tokens
        maybe_send_health_check_signal page_size prefill_admission_no_token prefill_launched_reqs process_batch_result
        process_paused_linker_io return_health_check_ipcs run_batch running_reqs server_args tree_cache waiting_queue
    """,
}

_RADIX_TREE = {
    f"{_CACHE}.base_prefix_cache": "CacheRequestHandle",
    f"{_CACHE}.base_prefix_cache:IncLockRefResult": "to_dec_params",
    f"{_CACHE}.base_prefix_cache:InsertResult": "inserted_host_node last_device_node",
    f"{_CACHE}.cache_init_params:CacheInitParams": """
        component_registry_override swa_gates_prefix_match token_to_kv_pool_allocator tree_core_backend
    """,
    f"{_CACHE}.evict_policy:EvictionStrategy": "get_priority",
    f"{_CACHE}.kv.plan": "TREE_STATE TREE_WINDOW",
    f"{_CACHE}.kv_cache_builder": "uses_ssm_state",
    f"{_CACHE}.radix_cache:RadixKey": """
        cache_salt child_key extra_key is_bigram match media_identity raw_token_ids request_cache_salt
    """,
    f"{_CACHE}.radix_cache:MediaPrefixIdentity": "boundaries",
    f"{_CACHE}.registry": "create_unified_radix_cache default_radix_cache_factory",
    f"{_CACHE}.registry:TreeCacheBuildContext": """
        disable_radix_cache full_tokens_per_layer is_hybrid_swa model_config params server_args
    """,
    f"{_CACHE}.unified_radix_cache": "_NodeBackupSpec",
    f"{_CACHE}.unified_radix_cache:_OngoingPrefetch": "anchor_node_id",
    f"{_CACHE}.unified_radix_cache:_OngoingWriteThrough": "lock_params node_id",
    f"{_CACHE}.unified_radix_cache:UnifiedRadixCache": """
        _abandon_attempt _all_reduce _apply_eviction_result _backup_specs _demote _drop_subtree_no_host
        _evict_device_leaf _finish_backup_ack _finish_write_through_ack _pool_available _release_queued_backup
        attach_storage_backend backup_node_for_write_back cache_controller check_hicache_events checkpoint_into_tree
        drain_storage_control_queues enable_storage evictable_size flush_pending_backups has_free_load_back_slot
        has_ongoing_prefetch host_pool_group inc_lock_ref insert is_backuped is_root is_write_back load_back
        load_back_threshold loading_check lock on_release ongoing_backup ongoing_load_back ongoing_prefetch
        ongoing_write_through page_size prefetch_from_storage prefetch_threshold ready_to_load_host_cache reset
        sanity_check sidecar_pool_specs token_to_kv_pool_allocator transfers_in_flight tree_core unlock
        write_backup_storage
    """,
    f"{_TREE}.component_type": "BASE_COMPONENT_TYPE",
    f"{_TREE}.components.base": "PreparePrefetchResult",
    f"{_TREE}.components.base:CacheTransferPhase": "BACKUP_HOST LOAD_BACK",
    f"{_TREE}.components.base:ComponentData": "host_lock_ref host_value lock_ref value",
    f"{_TREE}.components.base:EvictLayer": "DEVICE HOST",
    f"{_TREE}.components.base:TreeComponent": """
        _evict_device_start build_hicache_transfers cache component_type drive_host_eviction is_evict_device_ongoing
        prepare_prefetch tree_core
    """,
    f"{_TREE}.components.mamba:MambaComponent": "_evict_internal_state",
    f"{_TREE}.components.swa:SWAComponent": """
        _collect_unbacked_swa_nodes _evict_device_cursor _evict_device_next_node sliding_window_size
    """,
    f"{_TREE}.tree_core_registry": "register_tree_core_backend",
    f"{_TREE}.unified_tree_core:UnifiedLRUList": """
        _add_node_after _pt _remove_node cache get_lru_no_lock get_prev_no_lock in_list reset_node_mru tail
    """,
    f"{_TREE}.unified_tree_core:UnifiedTreeCore": """
        _collect_all_nodes _evict_component_and_detach_lru _evict_host_leaf _reclaim_full_host_duplicates
        _register_node _release_full_host_duplicate _remove_leaf_from_parent _split_node _unevict_node_on_insert
        commit_load_back component_evictable_size_ component_protected_size_ components drive_host_eviction
        evict_device_start evictable_device_leaves evictable_host_leaves eviction_strategy finish_write_through
        host_lru_lists insert_host lru_lists node_by_id page_size reset root_node
    """,
    f"{_TREE}.unified_tree_core:UnifiedTreeNode": """
        backuped children component_data evicted get_last_hash_value hash_value id key last_access_time
        load_back_pending_id lru_prev parent write_through_pending_id
    """,
    f"{_TREE}.unified_tree_core_interface:DriveHostEvictionResult": "cache_actions device_frees host_frees tracker",
}

_POOLS = {
    "srt.managers.cache_controller:HiCacheController": """
        _generic_page_get _generic_page_set _page_get_zero_copy _page_set_zero_copy ack_load_queue
        host_mem_release_queue mem_pool_host storage_backend
    """,
    "srt.managers.cache_controller:StorageOperation": "id",
    f"{_CACHE}.allocation": "alloc_token_slots evict_from_tree_cache",
    f"{_CACHE}.allocator.base:BaseTokenToKVPoolAllocator": "get_kvcache size_full",
    f"{_CACHE}.deepseek_v4_memory_pool": "DeepSeekV4TokenToKVPool",
    f"{_CACHE}.hicache_auto_size": "host_memory_budget_plain_hugetlb",
    f"{_CACHE}.hicache_storage": "PoolTransferResult",
    f"{_CACHE}.hicache_storage:HiCacheStorage": """
        batch_exists batch_exists_v2 batch_get batch_get_v1 batch_get_v2 batch_set batch_set_v1 batch_set_v2 clear close
        exists get register_mem_host_pool_v2 register_mem_pool_host requires_rank_local_backup set
    """,
    f"{_CACHE}.hicache_storage:HiCacheStorageConfig": "extra_config is_rank_replicated tp_rank tp_size",
    f"{_CACHE}.hicache_storage:PoolHitPolicy": "TRAILING_PAGES",
    f"{_CACHE}.hicache_storage:PoolName": "DRAFT KV MAMBA SWA",
    f"{_CACHE}.hicache_storage:PoolTransfer": "device_indices hit_policy host_indices keys name nodes_to_load",
    f"{_CACHE}.hicache_storage:SidecarPoolSpec": "indices_from_pool pool_name",
    f"{_CACHE}.hybrid_cache.hybrid_cache_controller:HybridCacheController": "extra_host_mem_release_queues",
    f"{_CACHE}.memory_pool:KVCache": "dtype size",
    f"{_CACHE}.pool_host.base": """
        HICACHE_HOST_MEMORY_RESERVE_BYTES available_host_memory_bytes hugepage_size_requested ranks_per_host
    """,
    f"{_CACHE}.pool_host.base:HostKVCache": "available_size page_size size size_per_token",
    f"{_CACHE}.pool_host.dsa:DSAIndexerPoolHost": "storage_page_span",
    f"{_CACHE}.pool_host.group:HostPoolGroup": "entries get_pool",
    f"{_CACHE}.pool_host.group:PoolEntry": "host_pool name",
    f"{_CACHE}.pool_host.mamba": "MambaPoolHost",
    f"{_CACHE}.pool_host.mha": "AsymmetricMHATokenToKVPoolHost",
    f"{_CACHE}.pool_host.mha:MHATokenToKVPoolHost": "get_page_buffer_meta",
    f"{_CACHE}.pool_host.mla": "MLATokenToKVPoolHost",
    f"{_CACHE}.static_kv_storage:StaticKVStorage": "take_extend",
    f"{_CACHE}.storage:StorageBackendFactory": "_do_create_backend",
    f"{_CACHE}.storage.file.lru_file_evictor": "_parse_size_to_bytes",
}

NAMES = _LOOP | _RADIX_TREE | _POOLS
