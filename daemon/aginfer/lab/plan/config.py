"""The fields of a Hugging Face config that sizes depend on, and what in a config cannot be sized."""

import re
from collections import Counter
from typing import Annotated, Any

import msgspec

from aginfer.lab.plan.errors import PlanError, UnknownArchitecture

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]

FAMILIAR_TYPES = re.compile(
    r"(llama4?|mistral|mixtral|qwen(2|3|3_5|3_vl)(_moe)?|qwen3_next|gemma[23]|gpt_oss|olmo[23]|phi3|granite"
    r"|glm4(_moe(_lite)?)?|glm_moe_dsa|deepseek_v(2|3|32)|kimi_(k2|linear)|nemotron_h|granitemoehybrid|minimax_m2)(_text)?"
)
_REQUIRED = "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
_OTHER_CACHES = re.compile(
    r"mamba|ssm_|^state_size|hybrid_|compress_ratio|linear_attn|^swa_|sparse_attention|kv_shared|global_head_dim"
    r"|attn_type_list|block_configs|multi_query|cross_attention_layers|is_encoder_decoder"
)
"""Fields that show layers of a kind that is not sized here."""
_LAYER_TYPES = {
    "full_attention": "full",
    "attention": "full",
    "deepseek_sparse_attention": "full",
    "indexed_attention": "full",
    "sliding_attention": "window",
    "chunked_attention": "window",
    "linear_attention": "state",
    "mamba": "state",
    "mlp": "mlp",
    "moe": "moe",
}


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """A size of 0 means that the model has no such part."""

    model_type: str = ""
    hidden_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    num_attention_heads: Size
    vocab_size: Size
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    v_head_dim: Count = 0
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] = {}

    layer_types: list[str] = []
    full_attention_interval: Count = 0
    sliding_window: Count = 0
    use_sliding_window: bool = True

    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    index_topk: Count = 0
    index_head_dim: Count = 0
    index_n_heads: Count = 0

    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0
    linear_conv_kernel_dim: Size = 4

    intermediate_size: Count = 0
    intermediate_size_mlp: Count = 0
    moe_intermediate_size: Count = 0
    moe_latent_size: Count = 0
    shared_expert_intermediate_size: Count = 0
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    n_shared_experts: Count = 0
    first_k_dense_replace: Count = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def key_width(self) -> int:
        if self.kv_lora_rank:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or max(1, self.hidden_size // self.num_attention_heads)

    @property
    def value_width(self) -> int:
        return self.v_head_dim or self.key_width

    @property
    def window_tokens(self) -> int:
        """0 if there is none, or no context can outgrow it."""
        is_in_use = self.use_sliding_window and self.sliding_window < self.max_position_embeddings
        return self.sliding_window if is_in_use else 0

    @property
    def linear_channels(self) -> tuple[int, int]:
        """Of a linear-attention layer's keys, and of its values."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return keys, self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def layers(self) -> Counter[str]:
        """How many have `full` attention, a `window` or a recurrent `state`, or are only an `mlp` or `moe`."""
        total = self.num_hidden_layers
        if self.layer_types:
            kinds = [_LAYER_TYPES[name] for name in self.layer_types[:total]]
        else:
            full = total // self.full_attention_interval if self.full_attention_interval else 0
            kinds = ["full"] * full + ["state" if self.linear_num_value_heads else "window"] * (total - full)
        return Counter("full" if kind == "window" and not self.window_tokens else kind for kind in kinds)


def parse_config(fields: dict[str, Any]) -> Config:
    has_known_state = "linear_num_value_heads" in fields
    if not has_known_state and (sign := next((n for n in fields if _OTHER_CACHES.search(n) and fields[n]), None)):
        raise UnknownArchitecture(f"`{sign}` shows a kind of cache that is not known here")
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise UnknownArchitecture(f"its config has no {', '.join(f'`{name}`' for name in missing)}")
    try:
        config = msgspec.convert(fields, Config, strict=False)
    except msgspec.ValidationError as error:
        if not FAMILIAR_TYPES.fullmatch(str(fields.get("model_type"))):
            raise UnknownArchitecture(f"a field has an unknown form ({error})") from None
        raise PlanError(f"The model's config has a bad value: {error}.") from None
    if other := set(config.layer_types) - _LAYER_TYPES.keys():
        raise UnknownArchitecture(f"it has layers of the type {min(other)!r}")
    if 0 < len(config.layer_types) < config.num_hidden_layers:
        raise PlanError(f"The model's config has {config.num_hidden_layers} layers, and fewer `layer_types`.")
    if config.layers["state"] and not (all(config.linear_channels) and config.layers["full"]):
        raise UnknownArchitecture("its recurrent layers are of an unknown kind")
    if not (config.layers["full"] or config.layers["window"]):
        raise UnknownArchitecture("it has no layer of attention")
    if not (config.intermediate_size or config.moe_intermediate_size):
        raise UnknownArchitecture("its config has no `intermediate_size`")
    if config.kv_lora_rank and not config.key_width:
        raise UnknownArchitecture("it has latents, and no `qk_nope_head_dim`")
    if config.num_experts and not 0 < config.num_experts_per_tok <= config.num_experts:
        raise UnknownArchitecture("it has experts, and `num_experts_per_tok` does not say how many a token uses")
    return config
