"""A model as the plan needs it: from its config, from figures that the user gives, or from both."""

from dataclasses import dataclass, replace
from typing import Any

from aginfer import levels
from aginfer.lab.plan.config import FAMILIAR_TYPES, Config, parse_config
from aginfer.lab.plan.dialects import text_fields
from aginfer.lab.plan.errors import PlanError, UnknownArchitecture
from aginfer.lab.plan.kv import Kv, kv_of
from aginfer.lab.plan.weights import Weights, weight_bits, weights_of
from aginfer.protocol import Support

_FLAGS = "--kv-bytes-per-token", "--weights-gb", "--active-params-b"
_USUAL_QUERIES_PER_KV_HEAD = 8
_USUAL_SHAPE = {"num_hidden_layers": 48, "hidden_size": 4096, "max_position_embeddings": 131_072}


@dataclass(frozen=True)
class Figures:
    """They override the config. One that cannot be sized needs all three."""

    kv_bytes_per_token: int | None = None
    weights_gb: float | None = None
    active_params_b: float | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    family: str
    kv: Kv
    weights: Weights
    layers: int
    hidden_size: int
    context_tokens: int
    query_heads: int | None = None
    pair_flops: float
    """For a token to attend to one more, in the layers that see all of them."""
    bounded_flops: float = 0.0
    """For a token to attend to its window, or to what an indexer picks."""
    index_pair_flops: float = 0.0
    attended_tokens: int | None = None
    """The most of its main pool that a decode step reads for one context."""
    notes: tuple[str, ...] = ()

    @property
    def support(self) -> Support:
        if self.kv.pools:
            return levels.of_pools(self.kv.pools)
        return Support("gated", "the least is assumed for an unknown architecture, and `aginfer doctor` can tell")


def model_of(raw: dict[str, Any], figures: Figures) -> Model:
    fields = text_fields(raw)
    try:
        config = parse_config(fields)
    except UnknownArchitecture as cause:
        return _from_figures(fields, figures, cause)
    bits = weight_bits(config.quantization_config)
    if bits is None and figures.weights_gb is None:
        raise PlanError("The model's `quantization_config` is of an unknown kind. Pass --weights-gb.")
    return _overridden(_from_config(config, bits or 16), figures)


def _from_config(config: Config, bits: float) -> Model:
    layers, kv = config.layers, kv_of(config)
    layer_flops = 2 * config.num_attention_heads * (config.key_width + config.value_width)
    model = Model(
        family=config.model_type,
        kv=kv,
        weights=weights_of(config, bits),
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        context_tokens=config.max_position_embeddings,
        query_heads=config.num_attention_heads,
        pair_flops=layer_flops * layers["full"],
        bounded_flops=layer_flops * layers["window"] * config.window_tokens,
        attended_tokens=None if layers["full"] else config.window_tokens,
    )
    if kv.index_bytes_per_token:
        model = replace(
            model,
            pair_flops=0,
            bounded_flops=model.pair_flops * config.index_topk,
            index_pair_flops=2 * config.index_n_heads * config.index_head_dim * layers["full"],
            attended_tokens=config.index_topk,
        )
    if FAMILIAR_TYPES.fullmatch(config.model_type):
        return model
    note = f"The architecture {config.model_type!r} is unknown, and was sized by the usual fields of its config."
    return replace(model, notes=(f"{note} If that is wrong, pass {', '.join(_FLAGS)}.",))


def _overridden(model: Model, figures: Figures) -> Model:
    kv, weights = model.kv, model.weights
    if size := figures.kv_bytes_per_token:
        fp8_size = max(1, size * 8 // kv.bits)
        kv = replace(kv, main_bytes_per_token=size, fp8_bytes_per_token=fp8_size, index_bytes_per_token=0)
    if figures.weights_gb:
        scale = figures.weights_gb * 1e9 / weights.size_bytes
        sizes = {name: getattr(weights, name) * scale for name in ("size_bytes", "common_bytes", "expert_bytes")}
        weights = replace(weights, **sizes)
    if figures.active_params_b:
        weights = replace(weights, active_params=figures.active_params_b * 1e9)
    return replace(model, kv=kv, weights=weights)


def _from_figures(fields: dict[str, Any], figures: Figures, cause: UnknownArchitecture) -> Model:
    family = str(fields.get("model_type", "unnamed"))
    if not (figures.kv_bytes_per_token and figures.weights_gb and figures.active_params_b):
        raise PlanError(
            f"The architecture {family!r} cannot be sized: {cause}. Pass its figures: {_FLAGS[0]} (over all layers), "
            f"{_FLAGS[1]} (the size of its files) and {_FLAGS[2]} (the billions that a token uses)."
        )
    shape = _USUAL_SHAPE | {name: n for name in _USUAL_SHAPE if isinstance(n := fields.get(name), int) and n > 0}
    size, size_bytes, active = figures.kv_bytes_per_token, figures.weights_gb * 1e9, figures.active_params_b * 1e9
    params = max(active, size_bytes / 2)
    pools = ("compressed",) if family == "deepseek_v4" else ()
    return Model(
        family=family,
        kv=Kv(pools=pools, main_bytes_per_token=size, fp8_bytes_per_token=max(1, size // 2)),
        weights=Weights(
            params=params,
            active_params=active,
            size_bytes=size_bytes,
            common_bytes=0.0,
            expert_bytes=size_bytes,
            expert_share=active / params,
        ),
        layers=shape["num_hidden_layers"],
        hidden_size=shape["hidden_size"],
        context_tokens=shape["max_position_embeddings"],
        pair_flops=size * _USUAL_QUERIES_PER_KV_HEAD,
        notes=("The model is known by three figures. Its KV is taken to be of 16 bits, and to divide over any GPUs.",),
    )
