"""A model as the plan needs it: from its checkpoint's files, from figures that the user gives, or from both."""

from dataclasses import dataclass, replace
from typing import Any

from aginfer.lab.plan.cards import Card
from aginfer.lab.plan.config import Config, parse_config, unread_fields, why_kv_is_unknown
from aginfer.lab.plan.dialects import text_fields
from aginfer.lab.plan.errors import PlanError, Unsizable
from aginfer.lab.plan.hub import Checkpoint
from aginfer.lab.plan.kv import Kv, kv_of, plain_kv
from aginfer.lab.plan.quantization import Scheme, asks_for_fp8_kv, scheme_of, unread_lists
from aginfer.lab.plan.weights import Weights, weights_of

_KV_FLAG = "--kv-bytes-per-token (over all layers)"
_WEIGHTS_FLAG = "--weights-gb (the size of its files)"
_USUAL_SHAPE = {"num_hidden_layers": 48, "hidden_size": 4096, "max_position_embeddings": 131_072}
_ANY_HEADS = 5040 * 16
"""Any usual number of GPUs divides it."""
_LEAST_BITS = 1.5
"""A stated size under this for each weight is that of a part, or of a pointer to the file."""


@dataclass(frozen=True)
class Figures:
    """They override the checkpoint."""

    kv_bytes_per_token: int | None = None
    weights_gb: float | None = None
    active_params_b: float | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    config: Config
    weights: Weights
    weights_source: str
    """`counted` from the config, `stated` by the checkpoint, or `given`."""
    given_kv_bytes: int | None = None
    """Of a token, with the bits that the checkpoint asks for."""
    is_kv_known: bool = True
    """Whether the config shows what pools SGLang builds."""
    notes: tuple[str, ...] = ()

    def kv_bits(self, card: Card) -> int:
        """What it is served with, unless the operator says otherwise."""
        config = self.config
        is_sparse_on_blackwell = config.kv_lora_rank and config.index_topk and card.is_blackwell
        return (
            8 if asks_for_fp8_kv(config.quantization_config) or config.compress_ratios or is_sparse_on_blackwell else 16
        )

    def kv(self, bits: int, card: Card, backend: str | None = None) -> Kv:
        if self.given_kv_bytes is None:
            return kv_of(self.config, bits, card, backend)
        if not self.is_kv_known:
            return plain_kv(self.given_kv_bytes * bits / self.kv_bits(card), bits)
        kv, usual = (kv_of(self.config, each, card, backend) for each in (bits, self.kv_bits(card)))
        scale = self.given_kv_bytes / usual.bytes_per_token
        return replace(kv, parts=tuple(replace(part, token_bytes=part.token_bytes * scale) for part in kv.parts))


def model_of(checkpoint: Checkpoint, figures: Figures) -> Model:
    fields = text_fields(checkpoint.config)
    if isinstance(own := fields.get("quantization_config", {}), dict):
        fields["quantization_config"] = checkpoint.quantization | own
    try:
        model = _from_config(parse_config(fields), fields, checkpoint.stated_bytes, figures)
    except Unsizable as cause:
        model = _from_figures(fields, checkpoint.stated_bytes, figures, cause)
    if figures.active_params_b:
        active = figures.active_params_b * 1e9
        attention = min(active, model.weights.attention_params)
        model = replace(model, weights=replace(model.weights, active_params=active, attention_params=attention))
    return model


def _from_config(config: Config, fields: dict[str, Any], stated_bytes: int | None, figures: Figures) -> Model:
    wanted, notes = {}, []
    if (why_unknown := why_kv_is_unknown(config, fields)) and not figures.kv_bytes_per_token:
        wanted[_KV_FLAG] = why_unknown
    try:
        weights = weights_of(config, scheme_of(config.quantization_config, config.expert_dtype))
    except Unsizable as cause:
        weights = weights_of(config, Scheme())
        if not (figures.weights_gb or (stated_bytes and _loaded_bytes(config, weights, stated_bytes))):
            wanted[_WEIGHTS_FLAG] = str(cause)
    _ask_for(wanted, config.model_type)

    source = "counted"
    if figures.weights_gb:
        weights, source = weights.sized(figures.weights_gb * 1e9), "given"
    elif stated_bytes and (loaded_bytes := _loaded_bytes(config, weights, stated_bytes)):
        weights, source = weights.sized(loaded_bytes), "stated"
    elif stated_bytes:
        notes.append(
            f"The checkpoint states a size of {stated_bytes / 1e9:,.4g} GB, which cannot be that of these weights, "
            "so they were counted. If the count is wrong, pass --weights-gb."
        )
    unread = unread_lists(config.quantization_config) if source == "counted" else []
    if why_unknown:
        notes.append("The model's KV is known only by its size, and is taken to divide over any number of GPUs.")
    else:
        unread += unread_fields(fields)
    if unread:
        notes.append(
            f"These fields of the config are not understood, and could change its sizes: {', '.join(unread[:12])}. "
            "If they do, pass --kv-bytes-per-token or --weights-gb."
        )
    return Model(
        config=config,
        weights=weights,
        weights_source=source,
        given_kv_bytes=figures.kv_bytes_per_token,
        is_kv_known=not why_unknown,
        notes=tuple(notes),
    )


def _loaded_bytes(config: Config, counted: Weights, stated_bytes: int) -> float | None:
    """What SGLang loads of a stated size, if that can be believed."""
    plain_bytes = 2 * counted.params
    # Some quantized checkpoints kept the index of the one that they were made from.
    is_stale = counted.size_bytes < 0.75 * plain_bytes and stated_bytes > 0.95 * plain_bytes
    if is_stale or stated_bytes < counted.params * _LEAST_BITS / 8:
        return None
    if config.dtype == "float32" and stated_bytes > 1.5 * plain_bytes:
        stated_bytes //= 2
    # The files may hold draft layers, which are loaded only for speculation.
    with_drafts = 1 + config.num_nextn_predict_layers / config.num_hidden_layers
    return min(stated_bytes, max(counted.size_bytes, stated_bytes / with_drafts))


def _from_figures(fields: dict[str, Any], stated_bytes: int | None, figures: Figures, cause: Unsizable) -> Model:
    size_bytes = figures.weights_gb * 1e9 if figures.weights_gb else max(0, stated_bytes or 0)
    given = {_KV_FLAG: figures.kv_bytes_per_token, _WEIGHTS_FLAG: size_bytes}
    _ask_for({flag: str(cause) for flag, figure in given.items() if not figure}, str(fields.get("model_type", "")))
    shape = {
        name: n if isinstance(n := fields.get(name), int) and n > 0 else usual for name, usual in _USUAL_SHAPE.items()
    }
    active = figures.active_params_b * 1e9 if figures.active_params_b else size_bytes / 2
    params = max(active, size_bytes / 2)
    notes = ["The model is known only by its figures. Its KV is taken to be of 16 bits, and to divide over any GPUs."]
    if not figures.active_params_b:
        notes.append("Every weight is taken to be of 16 bits and used by every token. If not, pass --active-params-b.")
    return Model(
        config=Config(**shape, num_attention_heads=_ANY_HEADS, vocab_size=1),  # type: ignore[arg-type]
        weights=Weights(params=params, active_params=active, expert_bytes=size_bytes, expert_share=active / params),
        weights_source="given" if figures.weights_gb else "stated",
        given_kv_bytes=figures.kv_bytes_per_token,
        is_kv_known=False,
        notes=tuple(notes),
    )


def _ask_for(wanted: dict[str, str], family: str) -> None:
    """Each flag that is wanted, and why."""
    if wanted:
        causes = ", and ".join(dict.fromkeys(wanted.values()))
        raise PlanError(
            f"The architecture {family or 'unnamed'!r} cannot be sized: {causes}. Pass {' and '.join(wanted)}."
        )
