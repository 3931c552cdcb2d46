"""First estimates of an engine's costs: a model's arithmetic and bytes, over what a card reaches of its peaks.

The shares that it reaches were timed on an H200. Those of the default kernels give the simulator's default costs.
"""

import math
from typing import NamedTuple

from aginfer.lab.plan.memory import DRAFT_TOKENS, MOST_RUNNING, Layout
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
_NETWORK_GB_PER_S = 50.0
_NETWORK_ALL_REDUCE_S = 40e-6
"""Between machines, each GPU is taken to have a link of 400 Gb/s."""
_IDLE_QUERY_TOKENS = 230
"""A prefill step attends to its longest context at the cost of this many more tokens, since few do not fill a GPU."""


def stalled_groups(layout: Layout) -> float:
    """Attention groups step together, so a prefill in one stalls them all. This is how many each prefill counts for.

    It is fewer than all, because prefills overlap by chance. Near the limit, some group is in one half of the time.
    """
    return float(0.5 / (1 - 0.5 ** (1 / layout.attn_dp_size)))


def estimate_costs(layout: Layout, mean_context_tokens: float) -> Hardware:
    """For one scheduler. The sizes of its tiers are left at their defaults."""
    return _Estimate(layout, mean_context_tokens).hardware()


class _Estimate:
    def __init__(self, layout: Layout, mean_context_tokens: float) -> None:
        self._layout, self._context_tokens = layout, mean_context_tokens
        card, config = layout.card, layout.model.config
        # SGLang serves Gemma 4 with Triton on all but Blackwell.
        needs_triton = config.model_type.startswith("gemma4") and not card.has_trtllm_kernels
        self._kernels = _TRITON if layout.attention_backend == "triton" or needs_triton else _FLASH_ATTENTION_3
        self._byte_s = 1 / (card.memory_tb_per_s * 1e12 * self._kernels.bandwidth_share)
        self._matmul_flop_s = 1 / (card.tflops * 1e12 * self._kernels.matmul_share)
        self._layers = config.num_hidden_layers

    def hardware(self) -> Hardware:
        layout, stalls = self._layout, stalled_groups(self._layout)
        pair_s = bounded_s = 0.0
        for part, flop_s in zip(layout.kv.parts, self._attention_flops_s(), strict=True):
            if part.reach_tokens == math.inf:
                pair_s += part.pair_flops * flop_s
            else:
                bounded_s += part.pair_flops * flop_s * min(part.reach_tokens, self._context_tokens)
        decode_base_s, request_s = self._decoding_s()
        copied_bytes = sum(part.rank_bytes(layout.group_gpus) for part in layout.kv.growing)
        return Hardware(
            chunk_tokens=layout.chunk_tokens,
            prefill_base_s=stalls * max(self._layers * self._kernels.layer_prefill_s, self._weights_s(math.inf)),
            prefill_token_s=stalls * (self._token_s(1) + bounded_s),
            prefill_square_s=stalls * pair_s / 2,
            prefill_context_s=stalls * pair_s * _IDLE_QUERY_TOKENS,
            decode_base_s=decode_base_s,
            # `Costs` has no term for each request of a decode step, so that is spread over a context's tokens.
            decode_context_s=request_s / self._context_tokens,
            copy_token_s=copied_bytes / (layout.card.host_gb_per_s * 1e9 * _LINK_SHARE),
        )

    def _attention_flops_s(self) -> list[float]:
        """The time of one operation, for each part of the KV. Every GPU runs the whole of an indexer."""
        layout = self._layout
        flop_s = 1 / (layout.card.tflops * 1e12 * self._kernels.attention_share * layout.group_gpus)
        return [self._matmul_flop_s if part.kind == "indexer" else flop_s for part in layout.kv.parts]

    def _token_s(self, groups: int) -> float:
        """To take a token through the weights, while this many attention groups each do."""
        layout, weights = self._layout, self._layout.model.weights
        params = weights.attention_params / layout.group_gpus
        params += (weights.active_params - weights.attention_params) * groups / layout.tp_size
        # Each layer has two all-reduces, in which a GPU sends twice what is not its own part.
        reduced_bytes = groups * 2 * self._layers * 2 * 2 * layout.model.config.hidden_size
        link_s = (1 - 1 / min(layout.tp_size, layout.node_gpus)) / layout.card.peer_gb_per_s
        link_s += max(0.0, 1 / layout.node_gpus - 1 / layout.tp_size) / _NETWORK_GB_PER_S
        return 2 * params * self._matmul_flop_s + reduced_bytes * link_s / (1e9 * _LINK_SHARE)

    def _weights_s(self, tokens: float) -> float:
        """To read what a step of this many tokens needs, if they choose their experts evenly."""
        layout, weights = self._layout, self._layout.model.weights
        untouched: float = (1 - weights.expert_share) ** tokens
        shared_bytes = weights.dense_bytes + weights.expert_bytes * layout.expert_padding * (1 - untouched)
        return (weights.attention_bytes / layout.group_gpus + shared_bytes / layout.tp_size) * self._byte_s

    def _decoding_s(self) -> tuple[float, float]:
        """For each token that a request gains: what a batch pays together, and what each of its requests adds."""
        layout, groups = self._layout, self._layout.attn_dp_size
        checked = DRAFT_TOKENS if layout.accept_length else 1
        request_s = checked * self._token_s(groups) + 2 * layout.kv.state_bytes / layout.group_gpus * self._byte_s
        for part, flop_s in zip(layout.kv.parts, self._attention_flops_s(), strict=True):
            compute_s = checked * max(part.pair_flops, part.decode_pair_flops) * flop_s
            pair_s = max(part.rank_bytes(layout.group_gpus) * self._byte_s, compute_s)
            request_s += pair_s * min(part.reach_tokens, self._context_tokens)

        # A larger batch reads more of the experts. The costs are linear, so they touch that curve at a full batch.
        batch = min(MOST_RUNNING, max(1.0, layout.hbm_tokens / self._context_tokens))
        full_s, fuller_s = (self._weights_s(size * groups * checked) for size in (batch, batch + 1))
        all_reduce_s = _NETWORK_ALL_REDUCE_S if layout.tp_size > layout.node_gpus else _ALL_REDUCE_S
        layer_s = self._kernels.layer_decode_s + (2 * all_reduce_s if layout.tp_size > 1 else 0.0)
        base_s = full_s - batch * (fuller_s - full_s) + self._layers * layer_s
        # Each draft token takes a step through one layer.
        scale = (1 + (checked - 1) / self._layers) / (layout.accept_length or 1.0)
        return base_s * scale, (request_s + fuller_s - full_s) * scale
