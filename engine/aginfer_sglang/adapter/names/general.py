"""The names in SGLang's options, its processes and its HTTP server, and those that the CPU platform needs."""

from aginfer import levels

_CACHE = "srt.mem_cache"

_OPTIONS = {
    "srt.arg_groups.model_override_base": "model_config_of resolving_view",
    "srt.arg_groups.speculative_hook": "_load_draft_hf_config",
    "srt.configs.model_config": """
        get_minimax_sparse_attention_config get_minimax_sparse_disable_value_layer_ids get_minimax_sparse_layer_ids
        dsa_shared_kv_providers is_deepseek_dsa is_deepseek_v4 is_minimax_sparse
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
        disaggregation_decode_enable_radix_cache speculative_eagle_topk use_ray weight_cache_mode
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
        generate_request gracefully_exit init_communicators is_pause is_ready last_receive_tstamp sigterm_watchdog
    """,
    "srt.model_executor.forward_mode:ForwardMode": "is_decode is_extend",
    "srt.runtime_context:ParallelContext": "dp_rank launch_world_size num_dp_ranks",
    "srt.sampling.sampling_params:SamplingParams": "custom_params",
    "srt.utils.common": "TypeBasedDispatcher",
}

_POOL_KINDS = {
    f"{_CACHE}.device_pool_info:MHABufferInfo": "page_envelope",
    f"{_CACHE}.hicache_storage:PoolName": "DRAFT_INDEXER INDEXER",
    f"{_CACHE}.pool_host.mha": "MHATokenToKOnlyPoolHost",
}

NAMES = _OPTIONS | _PROCESSES | _POOL_KINDS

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
    f"{_CACHE}.memory_pool_host": "transfer_kv_direct",
    f"{_CACHE}.pool_host.common": "alloc_with_pin_memory",
    f"{_CACHE}.pool_host.dsa": "transfer_kv_direct",
    f"{_CACHE}.pool_host.mamba": "transfer_kv_all_layer_direct_lf_pf transfer_kv_per_layer_direct_pf_lf",
    f"{_CACHE}.pool_host.mha": "transfer_kv_direct",
    f"{_CACHE}.pool_host.mla": "transfer_kv_direct",
    "srt.model_executor.model_runner": "adjust_config_with_unaligned_cpu_tp",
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
