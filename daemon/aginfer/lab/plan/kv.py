"""What a model keeps for a context, in the pools that SGLang 1.0.1 builds for it, and what reading that takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from aginfer.lab.plan.cards import Card
from aginfer.lab.plan.config import Config
from aginfer.protocol import codec_gain

_SCALE_BLOCK = 128
"""Sparse attention keeps a 4-byte scale for this many channels of FP8."""
_WIDEST_TILE = 128
_LATENT_TILE = 64
"""Latents are all coded as keys are, by the page."""
_USUAL_QUERIES_PER_KV_HEAD = 8
_PLAIN_KINDS = "indexer", "compressed"
"""No codec applies to these."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """The layers that keep and read their KV alike. Bytes and arithmetic are summed over them."""

    kind: str
    """Its pool's, as `aginfer.levels` names it."""
    token_bytes: float
    """Of one copy."""
    heads: int | None
    """Over more GPUs than this, it is copied. None if it divides over any number."""
    pair_flops: float
    """For a token of a prompt to attend to one more."""
    decode_pair_flops: float = 0.0
    """The same in decoding, where that is more."""
    reach_tokens: float = math.inf
    """The most that a token attends to."""
    value_tile: int = _WIDEST_TILE
    """How many values share a pair of bounds under a codec."""

    def copies(self, ranks: int) -> int:
        return max(1, ranks // (self.heads or ranks))

    def rank_bytes(self, ranks: int) -> float:
        return self.token_bytes * self.copies(ranks) / ranks


@dataclass(frozen=True, kw_only=True)
class Kv:
    parts: tuple[Part, ...]
    """The first is in the main pool."""
    bits: int
    state_bytes: int = 0
    """Of a context's recurrent state."""
    is_float16: bool = False

    @property
    def pools(self) -> tuple[str, ...]:
        kinds = tuple(dict.fromkeys(part.kind for part in self.parts))
        return ("compressed",) if self.is_compressed else (*kinds, *["state"] * bool(self.state_bytes))

    @property
    def is_compressed(self) -> bool:
        return self.parts[0].kind == "compressed"

    @property
    def growing(self) -> list[Part]:
        """Those that keep every token."""
        return [part for part in self.parts if part.kind != "window"]

    @property
    def bytes_per_token(self) -> int:
        """What each further token of a context adds to one copy."""
        return max(1, round(sum(part.token_bytes for part in self.growing)))

    @property
    def bytes_per_context(self) -> int:
        """What a context takes besides, however long it is."""
        windows = (part.token_bytes * part.reach_tokens for part in self.parts if part.kind == "window")
        return round(sum(windows)) + self.state_bytes

    def gain(self, part: Part, codec: str) -> float:
        """How many times smaller a codec makes a part."""
        is_plain = self.is_compressed or part.kind in _PLAIN_KINDS or (codec == "exact" and self.is_float16)
        return 1.0 if is_plain else codec_gain(codec, self.bits, part.value_tile)

    def coded_bytes_per_token(self, codec: str) -> float:
        return sum(part.token_bytes / self.gain(part, codec) for part in self.growing)

    def with_draft(self, layers: int) -> "Kv":
        """A draft keeps the KV of one more layer, beside this many."""
        more = (replace(each, token_bytes=each.token_bytes * (1 + 1 / layers)) for each in self.growing)
        return replace(self, parts=(*more, *(part for part in self.parts if part.kind == "window")))


def coded_gain(kv: Kv | None, codec: str) -> float:
    """How many times smaller a codec makes a token, if its size is known."""
    return sum(part.token_bytes for part in kv.growing) / kv.coded_bytes_per_token(codec) if kv else 1.0


def plain_kv(token_bytes: float, bits: int, heads: int | None = None) -> Kv:
    """For a model of which little more is known than this."""
    flops = token_bytes * 16 / bits * _USUAL_QUERIES_PER_KV_HEAD
    return Kv(parts=(Part(kind="attention", token_bytes=token_bytes, heads=heads, pair_flops=flops),), bits=bits)


def kv_of(config: Config, bits: int, card: Card, backend: str | None) -> Kv:
    """SGLang keeps 16 bits even for a checkpoint in float32, and then they are float16."""
    if config.compress_ratios:
        return Kv(parts=tuple(_compressed(config)), bits=8)
    parts = _latent(config, bits, card) if config.kv_lora_rank else _grouped(config, bits, card, backend)
    keys, values = config.linear_channels
    convolution_bytes = 2 * (2 * keys + values) * (config.linear_conv_kernel_dim - 1)
    state_bytes = (4 if config.mamba_ssm_dtype == "float32" else 2) * values * config.linear_key_head_dim
    return Kv(
        parts=tuple(part for part in parts if part.token_bytes),
        bits=bits,
        state_bytes=config.layers["state"] * (state_bytes + convolution_bytes),
        is_float16=config.dtype in ("float16", "float32") and not config.model_type.startswith("gemma"),
    )


def _grouped(config: Config, bits: int, card: Card, backend: str | None) -> Iterator[Part]:
    def part(shape: str, layers: int, reach_tokens: float = math.inf, kind: str = "attention") -> Part:
        heads, key, value = config.heads_of(shape)
        return Part(
            kind=kind,
            token_bytes=layers * heads * (key + value) * bits / 8,
            heads=heads,
            pair_flops=layers * 2 * config.num_attention_heads * (key + value),
            reach_tokens=reach_tokens,
            value_tile=math.gcd(value, _WIDEST_TILE),
        )

    layers, indexers = config.layers, config.indexers
    yield part("full", indexers["none"])
    yield part("full", indexers["full"] + indexers["shared"], config.index_topk)
    # SGLang keeps room for a layer whose attention was pruned.
    yield part("full", layers["no_attention"], 0)
    has_pool = layers["full"] and not _keeps_every_token(config, card, backend)
    yield part("window", layers["window"], config.window_tokens, "window" if has_pool else "attention")
    index_bits = bits if card.has_trtllm_kernels else 16
    yield _indexer(config, config.index_head_dim * index_bits / 8, indexers["full"])


def _keeps_every_token(config: Config, card: Card, backend: str | None) -> bool:
    """SGLang gives these no pool of windows: some never, some beside a host tier, and Gemma 3 on FlashAttention-3."""
    if config.model_type.startswith(("gemma3n", "exaone_moe", "step3p")):
        return True
    return config.model_type.startswith("gemma3") and card.is_hopper and backend is None


def _latent(config: Config, bits: int, card: Card) -> Iterator[Part]:
    layers, channels = config.layers["full"] + config.layers["window"], config.kv_lora_rank + config.qk_rope_head_dim
    queries, (_, key, value) = layers * 2 * config.num_attention_heads, config.heads_of("full")
    # Decoding attends to the latents as they are. Dense prefill expands them to heads first, and so does less.
    latent_flops = queries * (channels + config.kv_lora_rank)
    layer_bytes = channels * bits // 8
    if config.index_topk and bits == 8 and not card.has_trtllm_kernels:
        layer_bytes = _scaled_bytes(config.kv_lora_rank) + 2 * config.qk_rope_head_dim
    yield Part(
        kind="latent",
        token_bytes=layers * layer_bytes,
        heads=1,
        pair_flops=latent_flops if config.index_topk else queries * (key + value),
        decode_pair_flops=latent_flops,
        reach_tokens=config.index_topk or math.inf,
        value_tile=_LATENT_TILE,
    )
    yield _indexer(config, _scaled_bytes(config.index_head_dim), config.indexers["full"] / config.index_kpool)


def _compressed(config: Config) -> Iterator[Part]:
    """DeepSeek-V4 has a short window in every layer. Most layers also keep a row for each 4 or 128 tokens."""
    ratios, width = config.compress_ratios[: config.num_hidden_layers], config.heads_of("full")[1]
    row_bytes, row_flops = width + config.qk_rope_head_dim + 8, 4 * config.num_attention_heads * width

    def part(kind: str, rows: float, page_rows: int, reach_tokens: float) -> Part:
        # A page is padded to a multiple of a row without its scales.
        page_bytes = math.ceil(page_rows * row_bytes / (row_bytes - 8)) * (row_bytes - 8)
        size = rows * page_bytes / page_rows
        return Part(kind=kind, token_bytes=size, heads=1, pair_flops=rows * row_flops, reach_tokens=reach_tokens)

    yield part("compressed", ratios.count(4) / 4, 64, 4 * config.index_topk)
    yield part("compressed", ratios.count(128) / 128, 2, math.inf)
    yield _indexer(config, _scaled_bytes(config.index_head_dim), ratios.count(4) / 4)
    yield part("window", len(ratios), 256, config.sliding_window)


def _indexer(config: Config, row_bytes: float, rows: float) -> Part:
    flops = 2 * config.index_n_heads * config.index_head_dim * rows
    return Part(kind="indexer", token_bytes=row_bytes * rows, heads=1, pair_flops=flops)


def _scaled_bytes(channels: int) -> int:
    return channels + channels // _SCALE_BLOCK * 4
