"""What a model keeps for a context, in the pools that SGLang builds for it."""

import math
from dataclasses import dataclass, replace

from aginfer.lab.plan.config import Config
from aginfer.lab.simulator.hardware import PAGE_TOKENS

_STATE_ITEM_BYTES = 4
_SCALE_BLOCK = 128
"""Sparse attention keeps a 4-byte scale for this many channels of FP8."""
_WIDEST_TILE = 128


@dataclass(frozen=True, kw_only=True)
class Kv:
    """Bytes are those of one copy, over all layers."""

    pools: tuple[str, ...]
    """As `aginfer.levels` names them. Empty if they are unknown."""
    main_bytes_per_token: int
    fp8_bytes_per_token: int
    """The same in FP8."""
    index_bytes_per_token: int = 0
    window_bytes_per_token: int = 0
    window_tokens: int = 0
    state_bytes: int = 0
    heads: int | None = None
    """Over more GPUs than this, KV is copied. None if it divides over any number."""
    bits: int = 16
    value_tile: int = _WIDEST_TILE
    """How many values share a pair of bounds under a codec."""

    @property
    def bytes_per_token(self) -> int:
        """What each further token of a context adds."""
        return self.main_bytes_per_token + self.index_bytes_per_token

    @property
    def bytes_per_context(self) -> int:
        """What a context takes besides, however long it is."""
        return self.window_bytes_per_token * self.window_tokens + self.state_bytes

    def copies(self, tp_size: int) -> int:
        return max(1, tp_size // (self.heads or tp_size))

    def in_fp8(self) -> "Kv":
        window_bytes = self.window_bytes_per_token * 8 // self.bits
        return replace(self, bits=8, main_bytes_per_token=self.fp8_bytes_per_token, window_bytes_per_token=window_bytes)


def kv_of(config: Config) -> Kv:
    """SGLang keeps 16 bits even for a checkpoint in float32, unless the checkpoint asks for FP8."""
    kv = _latent(config) if config.kv_lora_rank else _grouped(config)
    if state_layers := config.layers["state"]:
        keys, values = config.linear_channels
        convolution_bytes = 2 * (2 * keys + values) * (config.linear_conv_kernel_dim - 1)
        layer_bytes = _STATE_ITEM_BYTES * values * config.linear_key_head_dim + convolution_bytes
        kv = replace(kv, pools=(*kv.pools, "state"), state_bytes=state_layers * layer_bytes)
    quantization = config.quantization_config
    asks_for_fp8 = quantization.get("kv_cache_quant_algo") == "FP8" or (
        quantization.get("quant_method", "modelopt") == "modelopt" and quantization.get("kv_cache_scheme")
    )
    return kv.in_fp8() if asks_for_fp8 else kv


def _grouped(config: Config) -> Kv:
    full, windows = config.layers["full"], config.layers["window"]
    # Windows get a pool of their own only beside full attention. Otherwise every token is kept, as for Mistral.
    full, windows = (full, windows) if full else (windows, 0)
    channels = config.kv_heads * (config.key_width + config.value_width)
    return Kv(
        pools=("attention", "window") if windows else ("attention",),
        main_bytes_per_token=2 * channels * full,
        fp8_bytes_per_token=channels * full,
        window_bytes_per_token=2 * channels * windows,
        window_tokens=config.window_tokens if windows else 0,
        heads=config.kv_heads,
        value_tile=math.gcd(config.value_width, _WIDEST_TILE),
    )


def _latent(config: Config) -> Kv:
    layers, channels = config.layers["full"] + config.layers["window"], config.kv_lora_rank + config.qk_rope_head_dim
    kv = Kv(
        pools=("latent",),
        main_bytes_per_token=2 * channels * layers,
        fp8_bytes_per_token=channels * layers,
        heads=1,
        # Latents are all coded as keys are, by the page.
        value_tile=PAGE_TOKENS,
    )
    if not config.index_topk:
        return kv
    return replace(
        kv,
        pools=("latent", "indexer"),
        fp8_bytes_per_token=(_scaled_bytes(config.kv_lora_rank) + 2 * config.qk_rope_head_dim) * layers,
        index_bytes_per_token=_scaled_bytes(config.index_head_dim) * layers,
    )


def _scaled_bytes(channels: int) -> int:
    return channels + channels // _SCALE_BLOCK * 4
