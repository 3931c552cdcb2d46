"""Every name of SGLang's that the plugin imports, reads, sets, wraps or overrides.

They are checked at start-up. One that has gone would otherwise fail at the first eviction, or, if it is overridden or
set, never take effect. A key is a module under `sglang`, and after a colon a class in it. `tests/engine/test_names.py`
keeps the lists complete.
"""

import dis
import importlib
import inspect
from collections.abc import Iterator

from aginfer import levels

_CACHE = "srt.mem_cache"
_TREE = "srt.mem_cache.unified_cache"

_OPTIONS = {
    "srt.arg_groups.model_override_base": "model_config_of resolving_view",
    "srt.arg_groups.speculative_hook": "_load_draft_hf_config",
    "srt.configs.model_config": """
        get_minimax_sparse_attention_config get_minimax_sparse_disable_value_layer_ids get_minimax_sparse_layer_ids
        is_deepseek_dsa is_deepseek_v4 is_minimax_sparse
    """,
    "srt.configs.model_config:ModelConfig": """
        attention_arch dtype full_attention_layer_ids hf_config is_hybrid_swa model_path quantization revision
    """,
    "srt.configs.nemotron_shortcut": "sdsa_index_head_dim",
    "srt.environ": "envs",
    "srt.environ:Envs": "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR",
    "srt.plugins": "load_plugins",
    "srt.runtime_context": "get_device get_memory get_parallel get_platform get_serving",
    "srt.server_args": "prepare_server_args",
    "srt.server_args:ServerArgs": f"""
        add_cli_args check_server_args from_cli_args resolve_once resolved_dict {" ".join(levels.OPTION_NAMES)}
        api_key attention_backend chunked_prefill_size decode_attention_backend device disable_hybrid_swa_memory
        disable_overlap_schedule dp_size enable_cache_report hicache_host_memory_fraction hicache_io_backend
        hicache_mem_layout hicache_ratio hicache_size hicache_storage_prefetch_policy hybrid_cache_checkpoints_level
        kv_cache_dtype load_format lora_paths mamba_radix_cache_strategy model_path page_size prefill_attention_backend
        random_seed schedule_policy speculative_algorithm speculative_draft_attention_backend tokenizer_worker_num
        use_ray weight_cache_mode
    """,
    "srt.speculative.dflash_utils": "is_dmtp_draft_config",
    "srt.utils.device": "is_integrated_gpu",
}

_PROCESSES = {
    "srt.constants": "GPU_MEMORY_TYPE_WEIGHTS",
    "srt.managers.data_parallel_controller:DataParallelController": "_scheduler_init_infos get_init_info",
    "srt.managers.detokenizer_manager:DetokenizerManager": "_request_dispatcher init_request_dispatcher",
    "srt.managers.io_struct": "hook_custom_types",
    "srt.managers.io_struct:BaseReq": "http_worker_ipc rid",
    "srt.managers.io_struct:CheckWeightsReqInput": "action",
    "srt.managers.io_struct:GenerateReqInput": "cache_salt kv_hints routed_dp_rank",
    "srt.managers.io_struct:EmbeddingReqInput": "sampling_params",
    "srt.managers.io_struct:TokenizedEmbeddingReqInput": "sampling_params",
    "srt.managers.io_struct:UpdateWeightFromDiskReqInput": "flush_cache",
    "srt.managers.kv_hints": "decode_kv_hints_envelope",
    "srt.managers.kv_hints:KvHintAction": "action_id action_type action_version",
    "srt.managers.kv_hints:KvHintsEnvelope": "actions message_id protocol_version",
    "srt.managers.req:Req": """
        _user_cache_salt cache_salt cached_tokens_device cached_tokens_host cached_tokens_storage extra_key finished
        kv_hints last_node origin_input_ids rid seqlen
    """,
    "srt.managers.schedule_batch:ScheduleBatch": """
        batch_size check_decode_mem extend_lens forward_mode is_prefill_only launch_ts prefix_lens reqs tree_cache
    """,
    "srt.managers.scheduler:Scheduler": """
        _arm_prefill_decode_interval _maybe_namespace_elastic_radix_cache _prefetch_kvcache _request_dispatcher
        _should_defer_prefill chunked_req chunked_reqs device enable_hicache_storage enable_lmcache
        enable_unified_cache_external_linker flush_cache get_init_info get_max_running_requests handle_embedding_request
        init_request_dispatcher ipc_channels kv_shard_widening max_req_input_len max_total_num_tokens
        maybe_send_health_check_signal page_size prefill_admission_no_token prefill_launched_reqs process_batch_result
        process_paused_linker_io return_health_check_ipcs run_batch running_reqs server_args tree_cache waiting_queue
    """,
    "srt.managers.scheduler_components.ipc_channels:SchedulerIpcChannels": "send_to_detokenizer",
    "srt.managers.scheduler_components.output_sender:SenderWrapper": "send_output",
    "srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager": """
        _session begin_weight_update check_weights end_weight_update offload_tags plugin_weight_update
        release_memory_occupation scheduler update_weights_from_disk update_weights_from_distributed
        update_weights_from_ipc update_weights_from_tensor
    """,
    "srt.managers.scheduler_components.weight_updater:_WeightUpdateSession": "loaded_weights",
    "srt.managers.tokenizer_manager": "print_exception_wrapper",
    "srt.managers.tokenizer_manager:TokenizerManager": """
        _dispatch_to_scheduler _handle_batch_output _result_dispatcher asyncio_tasks auto_create_handle_loop event_loop
        generate_request init_communicators is_pause is_ready last_receive_tstamp
    """,
    "srt.model_executor.forward_mode:ForwardMode": "is_decode is_extend",
    "srt.runtime_context:ParallelContext": "dp_rank launch_world_size num_dp_ranks",
    "srt.sampling.sampling_params:SamplingParams": "custom_params",
    "srt.utils.common": "TypeBasedDispatcher",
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
        backup_node_for_write_back cache_controller check_hicache_events checkpoint_into_tree
        drain_storage_control_queues enable_storage evictable_size flush_pending_backups has_ongoing_prefetch
        host_pool_group inc_lock_ref insert is_backuped is_root is_write_back load_back load_back_threshold
        loading_check on_release ongoing_backup ongoing_prefetch ongoing_write_through page_size prefetch_from_storage
        prefetch_threshold ready_to_load_host_cache reset sanity_check sidecar_pool_specs token_to_kv_pool_allocator
        transfers_in_flight tree_core write_backup_storage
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
    f"{_CACHE}.device_pool_info:DevicePoolInfo": "buffer_info",
    f"{_CACHE}.device_pool_info:KVBufferLayout": "NHD",
    f"{_CACHE}.device_pool_info:KVBuffers": "k layout v",
    f"{_CACHE}.device_pool_info:MHABufferInfo": "buffers device head_dim head_num page_envelope scales v_head_dim",
    f"{_CACHE}.device_pool_info:MLABufferInfo": "buffers device kv_cache_dim scales",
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
    f"{_CACHE}.hybrid_cache.hybrid_pool_assembler": "_build_mha_mla_host_pool build_kv_host_pool",
    f"{_CACHE}.memory_pool:KVCache": "dtype end_layer get_device_pool_infos size start_layer",
    f"{_CACHE}.pool_host.base": """
        HICACHE_HOST_MEMORY_RESERVE_BYTES available_host_memory_bytes hugepage_size_requested ranks_per_host
    """,
    f"{_CACHE}.pool_host.base:HostKVCache": """
        allocator available_size backup_from_device_all_layer device get_data_page get_dummy_flat_data_page
        get_size_per_token init_kv_buffer kv_buffer load_to_device_per_layer page_num page_size pin_memory
        prepare_transfer_indices set_from_flat_data_page size size_per_token
    """,
    f"{_CACHE}.pool_host.common": "ALLOC_MEMORY_FUNCS hugepage_size_requested",
    f"{_CACHE}.pool_host.dsa:DSAIndexerPoolHost": "storage_page_span",
    f"{_CACHE}.pool_host.group:HostPoolGroup": "entries get_pool",
    f"{_CACHE}.pool_host.group:PoolEntry": "host_pool name",
    f"{_CACHE}.pool_host.mamba": "MambaPoolHost",
    f"{_CACHE}.pool_host.mha": "AsymmetricMHATokenToKVPoolHost",
    f"{_CACHE}.pool_host.mha:MHATokenToKVPoolHost": "can_use_write_back_jit get_page_buffer_meta",
    f"{_CACHE}.pool_host.mla": "MLATokenToKVPoolHost",
    f"{_CACHE}.static_kv_storage:StaticKVStorage": "take_extend",
    f"{_CACHE}.storage:StorageBackendFactory": "_do_create_backend",
    f"{_CACHE}.storage.file.lru_file_evictor": "_parse_size_to_bytes",
}

EVERYWHERE = _OPTIONS | _PROCESSES | _RADIX_TREE | _POOLS

IN_THE_SERVER = {
    "srt.entrypoints.http_server": "app set_global_state",
    "srt.entrypoints.http_server:_GlobalState": "scheduler_info",
}
"""Other processes have no use for this module."""

ON_A_CPU = {
    "kernels.ops.attention.decode_attention": "decode_attention_fwd",
    "kernels.ops.attention.extend_attention": "extend_attention_fwd",
    "kernels.ops.attention.fla.chunk": "CHUNK_SIZE",
    "kernels.ops.attention.fla.fused_recurrent": "exp",
    "kernels.ops.mamba.causal_conv1d_triton:CausalConv1dOp": "forward_native forward_triton",
    "kernels.ops.mamba.mamba_state_scatter_triton": """
        fused_conv_window_scatter_with_mask fused_mamba_state_scatter_with_mask
    """,
    "kernels.ops.speculative.cache_locs": "_is_xpu",
    "kernels.ops.speculative.spec_tree": "_is_xpu",
    "srt.layers.attention.linear.gdn_backend": "fused_gdn_gating",
    "srt.layers.attention.linear.kernels.gdn_triton": "chunk_gated_delta_rule",
    "srt.layers.attention.torch_native_backend:TorchNativeAttnBackend": """
        _run_sdpa_forward_decode _run_sdpa_forward_extend runner_ids use_sliding_window_kv_pool
    """,
    "srt.layers.rotary_embedding.factory": "get_rope get_rope_cpu",
    "srt.lora.lora_manager": "LoRAManager",
    f"{_CACHE}.hybrid_cache.hybrid_pool_assembler": "_state_host_layout",
    f"{_CACHE}.kv.alloc.id_space:IdSpaceKind": "SLIDING_WINDOW",
    f"{_CACHE}.kv.alloc.runner_ids:RunnerIds": "ids_in",
    f"{_CACHE}.pool_host.common": "alloc_with_pin_memory",
    f"{_CACHE}.pool_host.dsa": "transfer_kv_direct",
    f"{_CACHE}.pool_host.mamba": "transfer_kv_all_layer_direct_lf_pf transfer_kv_per_layer_direct_pf_lf",
    f"{_CACHE}.pool_host.mha": "transfer_kv_direct",
    f"{_CACHE}.pool_host.mla": "transfer_kv_direct",
    "srt.models.deepseek_common.attention_backend_handler:AttentionBackendRegistry": "register",
    "srt.models.deepseek_common.attention_backend_handler:AttnForwardMethod": "MLA",
    "srt.models.qwen3_5": """
        fused_qkvzba_split_reshape_cat_contiguous fused_sigmoid_mul qwen3_5_gdn_prefill_projection_views
    """,
    "srt.platforms.cpu": "CpuDeviceMixin",
    "srt.platforms.device_mixin:PlatformEnum": "OOT",
    "srt.platforms.interface:SRTPlatform": """
        _enum get_default_attention_backend get_default_speculative_draft_attention_backend is_pin_memory_available
        support_mamba_cache_extra_buffer supports_speculative_algorithm supports_speculative_draft_attention_backend
    """,
    "srt.utils": "is_xpu",
}
"""Checked once the platform is attached, since it supplies the kernels that SGLang defines only on a GPU."""


def check(names: dict[str, str]) -> None:
    if lost := list(missing(names)):
        raise AttributeError(f"it lacks {', '.join(lost)}")


def missing(names: dict[str, str]) -> Iterator[str]:
    for place, members in names.items():
        module_name, _, class_name = place.partition(":")
        module = importlib.import_module(f"sglang.{module_name}")
        owner = getattr(module, class_name) if class_name else module
        absent = {name for name in members.split() if not hasattr(owner, name)}
        for base in getattr(owner, "__mro__", ()):
            absent -= _of_instances(base, absent)
        yield from (f"{class_name or module_name}.{name}" for name in sorted(absent))


def _of_instances(owner: type, wanted: set[str]) -> set[str]:
    """Those that the class declares as fields, or that one of its methods sets."""
    found = set(inspect.get_annotations(owner))
    for method in map(inspect.unwrap, filter(inspect.isfunction, vars(owner).values())):
        if inspect.isfunction(method) and (wanted - found).intersection(method.__code__.co_names):
            found.update(step.argval for step in dis.get_instructions(method) if step.opname == "STORE_ATTR")
    return found
