"""A model's weights, counted from its config. Norms, biases, a vision tower and draft layers are left out."""

from dataclasses import dataclass
from typing import Any

from aginfer.lab.plan.config import Config

_PLAIN_BITS = 16.0
_SCALE_BITS = 16


@dataclass(frozen=True, kw_only=True)
class Weights:
    params: float
    active_params: float
    """Those that each token of a prompt is multiplied by."""
    size_bytes: float
    common_bytes: float
    """Those that every decode step reads."""
    expert_bytes: float = 0.0
    expert_share: float = 1.0
    """Of the routed experts, those that one token uses."""

    def read_bytes(self, batch: float) -> float:
        """By one decode step, if tokens choose their experts evenly."""
        untouched: float = (1 - self.expert_share) ** batch
        return self.common_bytes + self.expert_bytes * (1 - untouched)


def weights_of(config: Config, bits: float) -> Weights:
    """`bits` is that of a weight that is quantized."""
    hidden, (dense_layers, moe_layers) = config.hidden_size, _feed_forward_layers(config)
    matrices = 2 if config.model_type == "nemotron_h" else 3
    expert_width = config.moe_intermediate_size or config.intermediate_size
    shared_width = config.shared_expert_intermediate_size or config.n_shared_experts * expert_width
    dense_width = config.intermediate_size_mlp or config.intermediate_size
    dense = matrices * hidden * (dense_width * dense_layers + shared_width * moe_layers)
    routers = hidden * config.num_experts * moe_layers
    experts = matrices * expert_width * (config.moe_latent_size or hidden) * config.num_experts * moe_layers
    attention, vocabulary = _attention_params(config), hidden * config.vocab_size
    share = config.num_experts_per_tok / config.num_experts if config.num_experts else 1.0

    attention_bits = _PLAIN_BITS if _spares_attention(config.quantization_config) else bits
    common_bytes = (attention * attention_bits + dense * bits + (routers + vocabulary) * _PLAIN_BITS) / 8
    embeddings = 0 if config.tie_word_embeddings else vocabulary
    return Weights(
        params=attention + dense + routers + experts + vocabulary + embeddings,
        active_params=attention + dense + routers + experts * share,
        size_bytes=common_bytes + (experts * bits + embeddings * _PLAIN_BITS) / 8,
        common_bytes=common_bytes,
        expert_bytes=experts * bits / 8,
        expert_share=share,
    )


def weight_bits(quantization: dict[str, Any]) -> float | None:
    """With their scales. None if the method is unknown."""
    try:
        match quantization:
            case {"config_groups": dict(groups)} if groups:
                return min(_grouped_bits(group["weights"], "num_bits") for group in groups.values())
            case {"quant_method": "fp8" | "fbgemm_fp8" | "w8a8_fp8" | "w8a8_int8"} | {"quant_algo": "FP8"}:
                return 8.0
            case {"quant_method": "mxfp4"}:
                return 4.25
            case {"quant_algo": "NVFP4"} | {"load_in_4bit": True}:
                return 4.5
            case {"load_in_8bit": True}:
                return 8.0
            case {"bits": _}:
                return _grouped_bits(quantization, "bits")
    except (KeyError, TypeError, ValueError):
        return None
    return None if quantization else _PLAIN_BITS


def _grouped_bits(scheme: dict[str, Any], field: str) -> float:
    bits, group_size = float(scheme[field]), float(scheme.get("group_size") or 0)
    if not 1 <= bits <= _PLAIN_BITS:
        raise ValueError(bits)
    # Small groups have 8-bit scales.
    return bits + (min(0.5, _SCALE_BITS / group_size) if group_size > 0 else 0.0)


def _spares_attention(quantization: dict[str, Any]) -> bool:
    """Whether whole attention modules are listed as left alone, and not just a norm or a bias within them."""
    lists = (quantization.get(field) for field in ("modules_to_not_convert", "ignore", "exclude_modules"))
    names = [str(name).rstrip(".*") for names in lists if isinstance(names, list) for name in names]
    return any(name.endswith(("self_attn", "self_attn.o_proj")) and "vis" not in name for name in names)


def _feed_forward_layers(config: Config) -> tuple[int, int]:
    """How many are dense, and how many have experts. Unless they are layers of their own, every layer has one."""
    if config.layers["mlp"] or config.layers["moe"]:
        return config.layers["mlp"], config.layers["moe"]
    sparse = set(range(config.first_k_dense_replace, config.num_hidden_layers)) - set(config.mlp_only_layers)
    moe_layers = sum((layer + 1) % config.decoder_sparse_step == 0 for layer in sparse) if config.num_experts else 0
    return config.num_hidden_layers - moe_layers, moe_layers


def _attention_params(config: Config) -> int:
    hidden, heads, state_layers = config.hidden_size, config.num_attention_heads, config.layers["state"]
    queries, output = heads * config.key_width, heads * config.value_width * hidden
    if latent := config.kv_lora_rank:
        to_queries = (hidden + queries) * config.q_lora_rank or hidden * queries
        from_latent = latent * heads * (config.qk_nope_head_dim + config.value_width)
        indexer = config.index_head_dim * (config.q_lora_rank * config.index_n_heads + hidden)
        layer = to_queries + hidden * (latent + config.qk_rope_head_dim) + from_latent + indexer + output
    else:
        # In Qwen's hybrids, full attention has a gate as wide as its queries.
        gate = queries if state_layers and config.model_type.startswith("qwen") else 0
        layer = hidden * (queries + gate + config.kv_heads * (config.key_width + config.value_width)) + output
    keys, values = config.linear_channels
    return layer * (config.layers["full"] + config.layers["window"]) + hidden * (2 * keys + 3 * values) * state_layers
