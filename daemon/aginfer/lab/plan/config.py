"""The fields of a Hugging Face config that sizes depend on, and what in a config is not understood."""

import re
from collections import Counter
from typing import Annotated, Any

import msgspec

from aginfer.lab.plan.errors import PlanError, Unsizable

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
MOST_LAYERS = 1000

_REQUIRED = "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
_LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "attention", "deepseek_sparse_attention", "indexed_attention"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "window"),
    **dict.fromkeys(("linear_attention", "mamba"), "state"),
    **{name: name for name in ("no_attention", "mlp", "moe")},
}
_OTHER_CACHES = re.compile(
    r"^mamba_d_|^ssm_|^state_size|linear_attn|^swa_|sparse_attention|attn_type_list|block_configs|^multi_query$"
    r"|cross_attention_layers|is_encoder_decoder|kv_source|per_layer_config"
)
"""Left over from `dialects`, such a field shows layers of a kind that is not sized here."""
_HARMLESS = re.compile(
    r"token_i|_token$|rope|rotary|norm|bias|drop|init|^_|^architectures$|^auto_map$|^use_cache$|label|^return_|^output_"
    r"|^num_(beam|return|logits|hash|mtp)|^(max|min)_length$|^top_k$|^n_group$|^topk_|^seq_aux$|^ep_size$|_tp$|^use_mtp$"
    r"|^mtp_|^hc_|^chunk_size|expand$|^mamba_chunk|^use_mamba_kernels$|^max_window_layers$|^qk_head_dim$|^index_share"
    r"|^query_pre_attn_scalar$|^swa_num_attention_heads$|^num_kv_shared_layers$|^original_max|scal|sink|limit|^time_step"
    r"|^attn_output_gate$|^use_grouped_topk$|^num_expert_group$|^moe_renormalize$|^mla_use_nope$|^tie_|^is_llama_config$"
    r"|temperature|overlap$|^index_local_blocks$|^transformers"
)
"""Fields that are known to change no size, or none by more than a rounding error."""


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """A size of 0 means that the model has no such part, or that the usual one applies."""

    model_type: str = ""
    dtype: str = "bfloat16"
    hidden_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MOST_LAYERS)]
    num_nextn_predict_layers: Count = 0
    num_attention_heads: Size
    vocab_size: Size
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    v_head_dim: Count = 0
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = False
    hidden_size_per_layer_input: Count = 0
    vocab_size_per_layer_input: Count = 0
    quantization_config: dict[str, Any] = {}
    vision_config: dict[str, Any] | None = None

    layer_types: list[str] = []
    full_attention_interval: Count = 0
    sliding_window: Annotated[int, msgspec.Meta(le=1 << 40)] = 0
    use_sliding_window: bool = True
    swa_num_key_value_heads: Count = 0
    swa_head_dim: Count = 0
    swa_v_head_dim: Count = 0

    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    index_topk: Count = 0
    index_head_dim: Count = 0
    index_n_heads: Count = 0
    index_kpool: Size = 1
    indexer_types: list[str] = []
    index_topk_freq: Size = 1
    index_skip_topk_offset: Size = 2
    compress_ratios: list[Count] = []
    o_lora_rank: Count = 0
    o_groups: Count = 0

    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0
    linear_conv_kernel_dim: Size = 4
    mamba_ssm_dtype: str = "float32"

    intermediate_size: Count = 0
    intermediate_size_mlp: Count = 0
    moe_intermediate_size: Count = 0
    moe_latent_size: Count = 0
    shared_expert_intermediate_size: Count = 0
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    n_shared_experts: Count = 0
    expert_dtype: str = ""
    enable_moe_block: bool = False
    """Gemma 4's experts stand beside a layer's dense part, and not in its place."""
    mlp_layer_types: list[str] = []
    first_k_dense_replace: Count = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []

    def heads_of(self, kind: str) -> tuple[int, int, int]:
        """The KV heads of a `full` or `window` layer, and the widths of a key and of a value."""
        heads = self.num_key_value_heads or self.num_attention_heads
        key = self.head_dim or max(1, self.hidden_size // self.num_attention_heads)
        if self.kv_lora_rank:
            key = self.qk_nope_head_dim + self.qk_rope_head_dim
        if kind == "window" and self.swa_head_dim:
            return self.swa_num_key_value_heads or heads, self.swa_head_dim, self.swa_v_head_dim or self.swa_head_dim
        return (kind == "window" and self.swa_num_key_value_heads) or heads, key, self.v_head_dim or key

    @property
    def window_tokens(self) -> int:
        """0 if there is none, or no context can outgrow it."""
        is_in_use = self.use_sliding_window and 0 < self.sliding_window < self.max_position_embeddings
        return self.sliding_window if is_in_use else 0

    @property
    def linear_channels(self) -> tuple[int, int]:
        """Of a linear-attention layer's keys, and of its values."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return keys, self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def kinds(self) -> list[str]:
        """Of each layer: `full`, `window`, a recurrent `state`, `no_attention`, or nothing but an `mlp` or `moe`."""
        total, interval = self.num_hidden_layers, self.full_attention_interval or self.num_hidden_layers + 1
        if self.layer_types:
            kinds = [_LAYER_TYPES.get(name, "full") for name in self.layer_types[:total]]
        else:
            other = "state" if self.linear_num_value_heads else "window"
            kinds = [other if (layer + 1) % interval else "full" for layer in range(total)]
        return ["full" if kind == "window" and not self.window_tokens else kind for kind in kinds]

    @property
    def layers(self) -> Counter[str]:
        return Counter(self.kinds)

    @property
    def indexers(self) -> Counter[str]:
        """How many layers of attention have a `full` indexer, use a `shared` one's picks, or have `none`."""
        layers = [layer for layer, kind in enumerate(self.kinds) if kind == "full"]
        if not self.index_topk:
            return Counter(none=len(layers))
        if self.indexer_types:
            return Counter(self.indexer_types[layer] for layer in layers)
        since_first = (max(0, layer - self.index_skip_topk_offset + 1) for layer in layers)
        return Counter("shared" if count % self.index_topk_freq else "full" for count in since_first)

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] != "dense"
        is_due = layer >= self.first_k_dense_replace and (layer + 1) % self.decoder_sparse_step == 0
        return is_due and self.num_experts > 0 and layer not in self.mlp_only_layers


def parse_config(fields: dict[str, Any]) -> Config:
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise Unsizable(f"its config has no {', '.join(f'`{name}`' for name in missing)}")
    try:
        config = msgspec.convert(fields, Config, strict=False)
    except msgspec.ValidationError as error:
        raise Unsizable(f"its config has a bad value or an unknown form ({error})") from None
    for name in ("layer_types", "mlp_layer_types", "indexer_types", "compress_ratios"):
        if 0 < len(getattr(config, name)) < config.num_hidden_layers:
            raise PlanError(f"The model's config has {config.num_hidden_layers} layers, and fewer `{name}`.")
    if not config.expert_width:
        raise Unsizable("its config has no `intermediate_size`")
    if config.num_experts and not 0 < config.num_experts_per_tok <= config.num_experts:
        raise Unsizable("it has experts, and `num_experts_per_tok` does not say how many a token uses")
    return config


def why_kv_is_unknown(config: Config, fields: dict[str, Any]) -> str | None:
    layers = config.layers
    if sign := next((name for name in unread_fields(fields) if _OTHER_CACHES.search(name)), None):
        return f"`{sign}` shows a kind of cache that is not known here"
    if other := set(config.layer_types) - _LAYER_TYPES.keys():
        return f"it has layers of the type {min(other)!r}"
    if other_ratios := set(config.compress_ratios) - {0, 4, 128}:
        return f"it compresses KV by {min(other_ratios)}"
    if (layers["state"] or config.linear_key_head_dim) and not (all(config.linear_channels) and layers["full"]):
        return "its recurrent layers are of an unknown kind"
    if config.kv_lora_rank and not config.qk_nope_head_dim:
        return "it has latents, and no `qk_nope_head_dim`"
    return None if layers["full"] or layers["window"] else "it has no layer of attention"


def unread_fields(fields: dict[str, Any]) -> list[str]:
    """Those that could change a size. A fraction or a word cannot, unless the word spells out the layers."""
    return [
        name
        for name, value in fields.items()
        if value and name not in Config.__struct_fields__ and not _HARMLESS.search(name)
        if isinstance(value, int | list | dict) or "pattern" in name
    ]
