"""`size_each.py CASES FILE`: write the pools that SGLang's own resolver and configurator give each model on a GPU.

No weights are loaded: each case says how much of a GPU is free before and after they would be.
"""

import gc
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view, use_mla_backend
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.model_executor import cuda_graph_config
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import SpecAuxHiddenStateConfig
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.model_loader.weight_utils import get_quant_config
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from aginfer_sglang.adapter import pool_kinds
from t43_stock_parity.resolve_each import on

GIB = 2**30


def configurator(options, draft_layers):
    view, model = resolving_view(options), model_config_of(options)
    dtype_name, dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=view.kv_cache_dtype,
        quant_config=model.quantization and get_quant_config(model, LoadConfig(), {}),
        model_dtype=model.dtype,
        is_draft_worker=False,
        is_dflash=False,
        speculative_draft_attention_backend=None,
    )
    unused = "pp_group", "model", "forward_stream", "req_to_token_pool", "sampling_params_pool", "memory_pool_config"
    return kv_cache_configurator.KVCacheConfigurator(
        **dict.fromkeys((*unused, "token_to_kv_pool_allocator")),
        device="cuda",
        gpu_id=0,
        attn_dp_size=view.attn_dp_size,
        pp_size=1,
        model_config=model,
        server_args=options,
        kv_cache_dtype=dtype,
        kv_cache_dtype_str=dtype_name,
        model_dtype=model.dtype,
        page_size=view.page_size,
        sliding_window_size=model.sliding_window_size,
        spec_algorithm=SpeculativeAlgorithm.from_string(view.speculative_algorithm),
        is_draft_worker=False,
        post_capture_kv_active=False,
        spec_aux_config=SpecAuxHiddenStateConfig(eagle_draft_num_layers=draft_layers),
        is_hybrid_swa=model.is_hybrid_swa,
        is_hybrid_swa_compress=model.is_hybrid_swa_compress,
        use_mla_backend=use_mla_backend(options),
        layer_info=resolve_layer_indices(model=None, model_config=model, is_draft_worker=False),
    )


def size(gpu, flags, free_bytes, weights_bytes, draft_layers):
    graphs = mock.patch.object(
        cuda_graph_config, "default_prefill_backend", lambda: cuda_graph_config.Backend.BREAKABLE
    )
    with on(gpu), graphs, mock.patch.dict(os.environ):
        runtime_context.reset_context()
        options = prepare_server_args(["--device", "cuda", "--enable-hierarchical-cache", *flags])
        options.resolve_once()
        runtime_context.publish(options, role="scheduler")
        runtime_context.get_parallel().override_permanently(world_group=SimpleNamespace(cpu_group=None))
        sizer, view = configurator(options, draft_layers), resolving_view(options)
        left_gib = (free_bytes - weights_bytes) / GIB
        with mock.patch.object(kv_cache_configurator, "get_available_gpu_memory", lambda *_, **__: left_gib):
            pools = sizer.config_from_budget(sizer._profile_available_bytes(free_bytes / GIB))
        cells = create_memory_pool_configurator(sizer)
        if hasattr(cells, "bytes_per_full_token"):
            cells.swa_ratio = 0
            token_bytes = cells._get_bytes_per_full_token()
        else:
            token_bytes = cells._full_cell_bytes() if sizer.is_hybrid_swa else cells._cell_size
        states = sizer.mambaish_config
        return {
            "tokens": pools.max_total_num_tokens,
            "token_bytes": token_bytes,
            "state_bytes": states.mamba2_cache_params.mamba_cache_per_req if states else 0,
            "kv_bits": 8 * sizer.kv_cache_dtype.itemsize,
            "pools": pool_kinds.foreseen(options.resolved_dict(), sizer.model_config),
            "mem_fraction": view.mem_fraction_static,
        }


def attempt(case):
    try:
        return size(**case)
    except Exception:
        return {"refusal": traceback.format_exc(-2)}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    # SGLang collects garbage before each measurement, which takes longer than all the rest.
    gc.collect = lambda: 0
    # No kernels are set up to ask, so a draft token is taken to need a whole recurrent state, as it does with most.
    kv_cache_configurator.KVCacheConfigurator._linear_lossless_verify_enabled = lambda _: False
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([attempt(case) for case in cases]))
