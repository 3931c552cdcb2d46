"""Brings the configs of different model families to one set of field names."""

from typing import Any

_SYNONYMS = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "num_shared_experts": "n_shared_experts",
    "interleave_moe_layer_step": "decoder_sparse_step",
    "attention_chunk_size": "sliding_window",
    "sliding_window_pattern": "full_attention_interval",
    "_sliding_window_pattern": "full_attention_interval",
    "num_experts_per_token": "num_experts_per_tok",
    "layers_block_type": "layer_types",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "shared_intermediate_size": "shared_expert_intermediate_size",
    # A Mamba-2 layer has the shapes of linear attention, with its groups as the keys' heads.
    **dict.fromkeys(("mamba_num_heads", "mamba_n_heads"), "linear_num_value_heads"),
    **dict.fromkeys(("mamba_head_dim", "mamba_d_head"), "linear_value_head_dim"),
    **dict.fromkeys(("n_groups", "mamba_n_groups"), "linear_num_key_heads"),
    **dict.fromkeys(("ssm_state_size", "mamba_d_state"), "linear_key_head_dim"),
    **dict.fromkeys(("conv_kernel", "mamba_d_conv"), "linear_conv_kernel_dim"),
}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
_DEFAULTS: dict[str, dict[str, object]] = {
    # What published configs leave to Transformers.
    "gemma2": _GEMMA | {"vocab_size": 256_000, "sliding_window": 4096, "full_attention_interval": 2},
    "gemma3": _GEMMA | {"vocab_size": 262_208, "sliding_window": 4096, "full_attention_interval": 6},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "full_attention_interval": 2},
    "llama4": {"sliding_window": 8192, "full_attention_interval": 4, "n_shared_experts": 1},
    "qwen3": {"head_dim": 128},
    **{name: {"full_attention_interval": 4} for name in ("olmo3", "qwen3_next", "qwen3_5", "qwen3_5_moe")},
}
_PATTERN = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}


def text_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """Those of the language model, which a multimodal config nests."""
    nested = raw.get("text_config")
    if isinstance(nested, dict):
        raw = {name: raw.get(name) for name in ("model_type", "tie_word_embeddings", "quantization_config")} | {
            name: value for name, value in nested.items() if value is not None
        }
    given = {_SYNONYMS.get(name, name): value for name, value in raw.items() if value is not None}
    return _DEFAULTS.get(str(given.get("model_type")).removesuffix("_text"), {}) | _layer_fields(given) | given


def _layer_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Nemotron-H and Kimi Linear describe their layers in ways of their own, and each in two."""
    match fields:
        case {"hybrid_override_pattern": str(pattern)}:
            return {"layer_types": [_PATTERN.get(mark, mark) for mark in pattern]}
        case {
            "linear_attn_config": {
                "num_heads": heads,
                "head_dim": width,
                "kda_layers": [*linear],
                "full_attn_layers": [*full],
            }
        }:
            numbers = range(1, len(linear) + len(full) + 1)
            kinds = ["linear_attention" if number in linear else "full_attention" for number in numbers]
            return _linear_fields(heads, width) | {"layer_types": kinds}
        case {"linear_num_heads": heads, "linear_head_dim": width}:
            return _linear_fields(heads, width)
        case {"layer_types": [*kinds]}:
            return {"num_hidden_layers": len(kinds)}
    return {}


def _linear_fields(heads: object, width: object) -> dict[str, object]:
    return {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": width,
        "linear_value_head_dim": width,
    }
