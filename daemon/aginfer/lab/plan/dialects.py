"""Brings the configs of different model families to one set of field names, those of `config.Config`."""

import math
from typing import Any

from aginfer.lab.plan.config import MOST_LAYERS

_NESTS = "text_config", "llm_config", "language_config", "thinker_config"
_INHERITED = "model_type", "tie_word_embeddings", "quantization_config", "vision_config", "dtype"
_SYNONYMS = {
    "torch_dtype": "dtype",
    "compression_config": "quantization_config",
    **dict.fromkeys(("num_layers", "n_layer"), "num_hidden_layers"),
    **dict.fromkeys(("num_kv_heads", "num_attention_groups", "multi_query_group_num"), "num_key_value_heads"),
    **dict.fromkeys(("attention_head_dim", "kv_channels"), "head_dim"),
    **dict.fromkeys(("max_seq_len", "seq_length", "model_max_length"), "max_position_embeddings"),
    **dict.fromkeys(("num_local_experts", "n_routed_experts", "moe_num_experts"), "num_experts"),
    **dict.fromkeys(
        ("num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k", "moe_k"), "num_experts_per_tok"
    ),
    **dict.fromkeys(("num_shared_experts", "moe_num_shared_experts"), "n_shared_experts"),
    **dict.fromkeys(
        ("moe_shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"),
        "shared_expert_intermediate_size",
    ),
    "ffn_hidden_size": "intermediate_size",
    "dense_intermediate_size": "intermediate_size_mlp",
    "expert_intermediate_size": "moe_intermediate_size",
    "interleave_moe_layer_step": "decoder_sparse_step",
    **dict.fromkeys(("attention_chunk_size", "sliding_window_size"), "sliding_window"),
    **dict.fromkeys(("sliding_window_pattern", "_sliding_window_pattern"), "full_attention_interval"),
    "layers_block_type": "layer_types",
    "mtp_num_hidden_layers": "num_nextn_predict_layers",
    # A Mamba-2 layer has the shapes of linear attention, with its groups as the keys' heads.
    **dict.fromkeys(("mamba_num_heads", "mamba_n_heads"), "linear_num_value_heads"),
    **dict.fromkeys(("mamba_head_dim", "mamba_d_head"), "linear_value_head_dim"),
    **dict.fromkeys(("n_groups", "mamba_n_groups"), "linear_num_key_heads"),
    **dict.fromkeys(("ssm_state_size", "mamba_d_state"), "linear_key_head_dim"),
    **dict.fromkeys(("conv_kernel", "mamba_d_conv"), "linear_conv_kernel_dim"),
}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
_DEFAULTS: dict[str, dict[str, object]] = {
    # What published configs leave to the model's code.
    "gemma2": _GEMMA | {"vocab_size": 256_000, "sliding_window": 4096, "full_attention_interval": 2},
    "gemma3": _GEMMA | {"vocab_size": 262_208, "sliding_window": 4096, "full_attention_interval": 6},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "full_attention_interval": 2},
    "llama4": {"sliding_window": 8192, "full_attention_interval": 4, "n_shared_experts": 1},
    "qwen3": {"head_dim": 128},
    "step3p7": {"vision_config": {}},
    **{name: {"full_attention_interval": 4} for name in ("olmo3", "qwen3_next", "qwen3_5", "qwen3_5_moe")},
}
_PATTERN = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_HEAD_FIELDS = "head_dim", "num_key_value_heads"


def text_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """Those of the language model, which a multimodal config nests. A field that was translated is gone."""
    fields = _renamed(raw)
    while nested := next((fields[name] for name in _NESTS if isinstance(fields.get(name), dict)), None):
        fields = {name: fields[name] for name in _INHERITED if name in fields} | _renamed(nested)
    for translate in (_layer_kinds, _window_shapes, _expert_layers, _blocks, _indexers):
        fields = translate(fields)
    return _DEFAULTS.get(str(fields.get("model_type")).removesuffix("_text"), {}) | fields


def _renamed(raw: dict[str, Any]) -> dict[str, Any]:
    """Where a config has a field under two names, the usual name counts."""
    given = {name: value for name, value in raw.items() if value is not None}
    synonyms = {_SYNONYMS[name]: value for name, value in given.items() if name in _SYNONYMS}
    return synonyms | {name: value for name, value in given.items() if name not in _SYNONYMS}


def _layer_kinds(fields: dict[str, Any]) -> dict[str, Any]:
    match fields:
        case {"hybrid_override_pattern": str(pattern), **rest}:
            return {"layer_types": [_PATTERN.get(mark, mark) for mark in pattern]} | rest
        case {"hybrid_layer_pattern": [*marks], **rest}:
            return {"layer_types": ["sliding_attention" if mark else "attention" for mark in marks]} | rest
        case {"full_attention_interval": str(), "layer_types": [_, *_], **rest}:
            return rest | {"layer_types": fields["layer_types"]}
        case {"attn_type_list": [*marks], **rest} if all(marks):
            return rest
        case {"linear_attn_config": {"num_heads": heads, "head_dim": width, "kda_layers": [*linear], **more}, **rest}:
            full = more.get("full_attn_layers")
            numbers = range(1, len(linear) + len(full) + 1) if isinstance(full, list) else ()
            kinds = ["linear_attention" if number in linear else "attention" for number in numbers]
            return _linear_fields(heads, width) | {"layer_types": kinds} | rest
        case {"linear_num_heads": heads, "linear_head_dim": width, **rest}:
            return _linear_fields(heads, width) | rest
        case {"compress_rates": dict(rates), "layer_types": [*kinds], **rest} if all(
            str(kind) in (*rates, "sliding_attention") for kind in kinds
        ):
            return {"compress_ratios": [rates.get(kind, 0) for kind in kinds]} | rest
        case {"layer_types": [*kinds]}:
            return {"num_hidden_layers": len(kinds)} | fields
    return fields


def _linear_fields(heads: object, width: object) -> dict[str, object]:
    return {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": width,
        "linear_value_head_dim": width,
    }


def _window_shapes(fields: dict[str, Any]) -> dict[str, Any]:
    """Gemma 4's usual fields are those of its window layers, and Step names its window layers' heads apart."""
    match fields:
        case {"global_head_dim": width, **rest}:
            heads = rest.pop("num_global_key_value_heads", 0)
            own_heads = {"num_key_value_heads": heads} if heads and rest.get("attention_k_eq_v") else {}
            return _with_full_shape(rest, {"head_dim": width} | own_heads)
        case {"per_layer_config": dict(shapes), "layer_types": [*kinds], **rest} if shape := _full_shape(shapes, kinds):
            return _with_full_shape(rest | {"layer_types": kinds}, shape)
        case {"attention_other_setting": {"num_attention_groups": heads}, **rest}:
            return rest | {"swa_num_key_value_heads": heads}
    return fields


def _full_shape(shapes: dict[str, Any], kinds: list[object]) -> dict[str, Any] | None:
    """Transformers saves the heads of each full layer under its number. None if that is not all that `shapes` says."""
    first = next(iter(shapes.values()), None)
    found = {number.lstrip("0") or "0": shape for number, shape in shapes.items()}
    expected = {str(layer): first for layer, kind in enumerate(kinds) if kind == "full_attention"}
    return first if found == expected and isinstance(first, dict) and first.keys() <= {*_HEAD_FIELDS} else None


def _with_full_shape(fields: dict[str, Any], shape: dict[str, Any]) -> dict[str, Any]:
    window = {f"swa_{name}": fields.get(name, 0) for name in _HEAD_FIELDS}
    return {name: value for name, value in fields.items() if name != "attention_k_eq_v"} | window | shape


def _expert_layers(fields: dict[str, Any]) -> dict[str, Any]:
    match fields:
        case {"moe_layer_freq": [*marks], **rest}:
            return {"mlp_layer_types": ["sparse" if mark else "dense" for mark in marks]} | rest
        case {"moe_layer_freq": 1, **rest}:
            return rest
        case {"moe_layer_freq": step, **rest}:
            return {"decoder_sparse_step": step} | rest
        case {"moe_layers": [*numbers], "num_hidden_layers": int(layers), **rest} if layers <= MOST_LAYERS:
            kinds = ["sparse" if layer in numbers else "dense" for layer in range(layers)]
            return {"num_hidden_layers": layers, "mlp_layer_types": kinds} | rest
        case {"moe_layers_enum": str(numbers), "num_hidden_layers": int(layers), **rest}:
            return {"num_hidden_layers": layers, "first_k_dense_replace": layers - len(numbers.split(","))} | rest
    return fields


def _blocks(fields: dict[str, Any]) -> dict[str, Any]:
    """A model found by architecture search, as some Nemotrons were, describes each of its layers."""
    try:
        blocks, hidden = fields["block_configs"], fields["hidden_size"]
        groups = [None if block["attention"]["no_op"] else block["attention"]["n_heads_in_group"] for block in blocks]
        widths = [0 if block["ffn"]["no_op"] else 2 * block["ffn"]["ffn_mult"] * hidden / 3 for block in blocks]
        [group] = set(groups) - {None}
        return {name: value for name, value in fields.items() if name != "block_configs"} | {
            "layer_types": ["attention" if each else "no_attention" for each in groups],
            "num_key_value_heads": fields["num_attention_heads"] // group,
            "intermediate_size": math.ceil(sum(widths) / len(widths)),
        }
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return fields


def _indexers(fields: dict[str, Any]) -> dict[str, Any]:
    """MiniMax-M3's indexer picks blocks. Layers of the other families may reuse an earlier layer's picks."""
    match fields:
        case {
            "sparse_attention_config": {
                "sparse_attention_freq": [*marks],
                "sparse_index_dim": width,
                "sparse_num_index_heads": heads,
                "sparse_topk_blocks": int(blocks),
                "sparse_block_size": int(block_tokens),
                "sparse_disable_index_value": [*keys_only],
            },
            **rest,
        } if marks == keys_only:
            index = {"index_head_dim": width, "index_n_heads": heads}
            return _with_block_indexer(rest | index, marks, blocks * block_tokens)
        case {"index_topk_blocks": int(blocks), "index_block_size": int(block_tokens), "layer_types": [*kinds], **rest}:
            marks = [kind == "minimax_m3_sparse" for kind in kinds]
            rest["layer_types"] = ["attention" if mark else kind for mark, kind in zip(marks, kinds, strict=True)]
            return _with_block_indexer(rest, marks, blocks * block_tokens)
        case {"index_topk_pattern": str(pattern), **rest}:
            return {"indexer_types": ["shared" if mark == "S" else "full" for mark in pattern]} | rest
    return fields


def _with_block_indexer(fields: dict[str, Any], marks: list[Any], picked_tokens: int) -> dict[str, Any]:
    index = {"index_topk": picked_tokens, "indexer_types": ["full" if mark else "none" for mark in marks]}
    # SGLang does not read the size of this family's vision tower.
    tower: dict[str, object] = {"vision_config": {}} if "vision_config" in fields else {}
    return fields | index | tower
