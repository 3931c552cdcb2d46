"""First estimates of an engine's costs: a model's arithmetic and bytes, over what a card reaches of its peaks.

The shares that it reaches were timed on an H200. Those of the default kernels give the simulator's default costs.
"""

from typing import NamedTuple

from aginfer.lab.plan.memory import Layout
from aginfer.lab.simulator.hardware import Hardware


class _Kernels(NamedTuple):
    matmul_share: float
    attention_share: float
    bandwidth_share: float
    layer_prefill_s: float
    layer_decode_s: float
    """To launch a layer's kernels."""


_FLASH_ATTENTION_3 = _Kernels(0.75, 0.48, 0.92, 0.29e-3, 45e-6)
_TRITON = _Kernels(0.64, 0.13, 0.63, 0.7e-3, 38e-6)
"""Timed with no CUDA graph for prefill."""
_LINK_SHARE = 0.75
_ALL_REDUCE_S = 10e-6
_IDLE_QUERY_TOKENS = 230
"""A prefill step attends to its longest context at the cost of this many more tokens, since few do not fill a GPU."""
_LARGEST_BATCH = 256


def estimate_costs(layout: Layout, mean_context_tokens: float) -> Hardware:
    """For one replica. The sizes of its tiers are left at their defaults."""
    card, model, tp_size = layout.card, layout.model, layout.tp_size
    kv, flops = model.kv, card.tflops * 1e12 * tp_size
    kernels = _TRITON if layout.attention_backend == "triton" else _FLASH_ATTENTION_3
    matmul_share, attention_share = kernels.matmul_share, kernels.attention_share
    byte_s = 1 / (card.memory_tb_per_s * 1e12 * kernels.bandwidth_share)

    all_reduces = 2 * model.layers if tp_size > 1 else 0
    reduced_bytes = all_reduces * 2 * model.hidden_size * 2 * (tp_size - 1) / tp_size
    token_s = 2 * model.weights.active_params / (flops * matmul_share)
    token_s += reduced_bytes / (card.peer_gb_per_s * 1e9 * _LINK_SHARE)
    # Every GPU runs the whole of an indexer.
    pair_s = (model.pair_flops / attention_share + model.index_pair_flops * tp_size / matmul_share) / flops

    attended_share = min(1.0, (model.attended_tokens or mean_context_tokens) / mean_context_tokens)
    read_bytes = kv.main_bytes_per_token * attended_share + kv.index_bytes_per_token
    window_bytes = kv.window_bytes_per_token * min(kv.window_tokens, mean_context_tokens)
    # The simulator has no cost for each request of a decode step, so that is spread over a context's tokens.
    request_s = token_s + (window_bytes * layout.gpu_share + 2 * kv.state_bytes / tp_size) * byte_s
    batch = min(_LARGEST_BATCH, max(1.0, layout.hbm_tokens / mean_context_tokens))
    weights_s = model.weights.read_bytes(batch) / tp_size * byte_s
    return Hardware(
        chunk_tokens=layout.chunk_tokens,
        prefill_base_s=max(
            model.layers * kernels.layer_prefill_s, model.weights.read_bytes(_LARGEST_BATCH) / tp_size * byte_s
        ),
        prefill_token_s=token_s + model.bounded_flops / (flops * attention_share),
        prefill_square_s=pair_s / 2,
        prefill_context_s=pair_s * _IDLE_QUERY_TOKENS,
        decode_base_s=weights_s + model.layers * kernels.layer_decode_s + all_reduces * _ALL_REDUCE_S,
        decode_context_s=read_bytes * layout.gpu_share * byte_s + request_s / mean_context_tokens,
        copy_token_s=layout.gpu_bytes_per_token / (card.host_gb_per_s * 1e9 * _LINK_SHARE),
    )
