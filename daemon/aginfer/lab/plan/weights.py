"""A model's weights, counted from its config. Norms, biases and a vision tower are left out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from aginfer.lab.plan.config import Config
from aginfer.lab.plan.quantization import PLAIN_BITS, Scheme


@dataclass(frozen=True, kw_only=True)
class Weights:
    params: float
    active_params: float
    """Those that each token of a prompt is multiplied by."""
    attention_params: float = 0.0
    attention_bytes: float = 0.0
    dense_bytes: float = 0.0
    """The rest of what every step reads."""
    embedding_bytes: float = 0.0
    expert_bytes: float = 0.0
    expert_share: float = 1.0
    """Of the routed experts, those that one token uses."""

    @property
    def size_bytes(self) -> float:
        return self.attention_bytes + self.dense_bytes + self.embedding_bytes + self.expert_bytes

    def sized(self, size_bytes: float) -> "Weights":
        names = "attention_bytes", "dense_bytes", "embedding_bytes", "expert_bytes"
        return replace(self, **{name: getattr(self, name) * size_bytes / self.size_bytes for name in names})


def weights_of(config: Config, scheme: Scheme) -> Weights:
    params: defaultdict[str, float] = defaultdict(float)
    sizes: defaultdict[str, float] = defaultdict(float)
    for layer, kind in enumerate(config.kinds):
        attention = (("attention", f"self_attn.{name}", count) for name, count in _attention(config, kind))
        for role, module, count in (*attention, *_feed_forward(config, layer, kind)):
            params[role] += count
            sizes[role] += count * scheme.bits_of(f"layers.{layer}.{module}") / 8
    head = config.hidden_size * config.vocab_size
    embeddings = 0 if config.tie_word_embeddings else head
    embeddings += config.num_hidden_layers * config.hidden_size_per_layer_input * config.vocab_size_per_layer_input
    share = config.num_experts_per_tok / config.num_experts if config.num_experts else 1.0
    return Weights(
        params=sum(params.values()) + head + embeddings,
        active_params=params["attention"] + params["dense"] + params["experts"] * share,
        attention_params=params["attention"],
        attention_bytes=sizes["attention"],
        dense_bytes=sizes["dense"] + head * PLAIN_BITS / 8,
        embedding_bytes=embeddings * PLAIN_BITS / 8,
        expert_bytes=sizes["experts"],
        expert_share=share,
    )


def _feed_forward(config: Config, layer: int, kind: str) -> Iterator[tuple[str, str, int]]:
    """Each module's role, name and parameters. Unless they are layers of their own, every layer has one."""
    is_nemotron, hidden = config.model_type.startswith("nemotron_h"), config.hidden_size
    if is_nemotron and kind not in ("mlp", "moe"):
        return
    matrices, has_experts = (2, kind == "moe") if is_nemotron else (3, config.has_experts(layer))
    if not has_experts or config.enable_moe_block:
        yield "dense", "mlp.down_proj", matrices * hidden * (config.intermediate_size_mlp or config.intermediate_size)
    if has_experts:
        shared_width = config.shared_expert_intermediate_size or config.n_shared_experts * config.expert_width
        expert = matrices * config.expert_width * (config.moe_latent_size or hidden)
        yield "dense", "mlp.gate", hidden * config.num_experts
        yield "dense", "mlp.shared_experts", matrices * hidden * shared_width
        yield "dense", "mlp.latent_proj", 2 * hidden * config.moe_latent_size
        yield "experts", "experts" if config.enable_moe_block else "mlp.experts", expert * config.num_experts


def _attention(config: Config, kind: str) -> Iterator[tuple[str, int]]:
    hidden, heads, query_rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
    if kind == "state":
        keys, values = config.linear_channels
        yield from (("in_proj", hidden * 2 * (keys + values)), ("out_proj", hidden * values))
    if kind not in ("full", "window"):
        return
    kv_heads, key, value = config.heads_of(kind)
    if query_rank:
        yield "q_b_proj", (hidden + heads * key) * query_rank
    else:
        # In Qwen's hybrids, full attention has a gate as wide as its queries.
        is_gated = config.linear_num_value_heads and config.model_type.startswith("qwen")
        yield "q_proj", hidden * heads * key * (2 if is_gated else 1)
    if latent := config.kv_lora_rank:
        yield (
            "kv_b_proj",
            hidden * (latent + config.qk_rope_head_dim) + latent * heads * (config.qk_nope_head_dim + value),
        )
    else:
        yield "k_proj", hidden * kv_heads * (key + value)
    yield "indexer", config.index_head_dim * ((query_rank or hidden) * config.index_n_heads + hidden)
    yield "o_proj", config.o_lora_rank * (heads * value + config.o_groups * hidden) or heads * value * hidden
