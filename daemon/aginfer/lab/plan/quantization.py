"""How many bits a checkpoint gives each weight, and whether it asks for FP8 KV.

Every method lists modules by name, as globs or regular expressions. Their names are brought to one spelling,
`layers.N.self_attn.q_proj` or `layers.N.mlp.experts`, which `weights` asks about.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from aginfer.lab.plan.errors import Unsizable

PLAIN_BITS = 16.0
_BITS = {
    # With their scales.
    **dict.fromkeys(("FP8", "FBGEMM_FP8", "W8A8_FP8", "W8A8_INT8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), 8.0),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), 4.5),
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ", "INT4_AWQ", "W4AFP8"), 4.125),
    "MXFP8": 8.25,
    "MXFP4": 4.25,
}
_SPARED = "modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers", "llm_int8_skip_modules"
_OF_KV = {"quant_algo", "kv_cache_quant_algo", *_SPARED}
"""A checkpoint may quantize its KV and nothing else."""
_KNOWN = {
    *_OF_KV,
    *("config_groups", "quantized_layers", "kv_cache_scheme", "dynamic"),
    *("weight_block_size", "packed_modules_mapping", "producer", "meta"),
}
"""Of the fields that hold a list or a table, those that are read and those that change no size."""
_SPELLINGS = (
    (r"^(language_|backbone|model|thinker)[a-z_.\\]*?layers\b", "layers"),
    (r"\bmixer(?=\\?\.(experts|shared|up_|down_|gate))|\b(block_sparse_moe|feed_forward|ffn|moe)\b", "mlp"),
    (r"\b(mixer|attn|linear_attn|mamba)\b", "self_attn"),
    (r"\bshared_(expert|mlp)\b", "shared_experts"),
    (r"\bin_proj_qkvz?\b", "in_proj"),
    (r"(?<=experts)\\?\.[\d\\.*].*", ""),
)
_EXPERTS = re.compile(r".*\.experts")


@dataclass(frozen=True)
class Scheme:
    rules: tuple[tuple[re.Pattern[str], float], ...] = ()
    """The first that matches a module gives its bits."""
    other_bits: float = PLAIN_BITS

    def bits_of(self, module: str) -> float:
        # A rule may name one matrix of a module, or all of them.
        names = module, f"{module}.0.down_proj", f"{module}.down_proj", f"model.{module}"
        return next((bits for rule, bits in self.rules if any(map(rule.match, names))), self.other_bits)


def scheme_of(quantization: dict[str, Any], expert_dtype: str) -> Scheme:
    try:
        scheme = _scheme(quantization)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise Unsizable(f"its quantization is of an unknown kind ({error})") from None
    if expert_dtype == "fp4" and "quantized_layers" not in quantization:
        return Scheme(((_EXPERTS, _BITS["MXFP4"]), *scheme.rules), scheme.other_bits)
    return scheme


def asks_for_fp8_kv(quantization: dict[str, Any]) -> bool:
    match quantization.get("kv_cache_quant_algo") or quantization.get("kv_cache_scheme"):
        case str(name):
            return name.upper() == "FP8"
        case {"num_bits": 8, "type": "float"}:
            return True
    return False


def unread_lists(quantization: dict[str, Any]) -> list[str]:
    """The fields that may give some modules other bits, and are not understood."""
    return [
        name for name, value in quantization.items() if value and isinstance(value, list | dict) and name not in _KNOWN
    ]


def _scheme(quantization: dict[str, Any]) -> Scheme:
    method = str(quantization.get("quant_method")).upper()
    if listed := quantization.get("quantized_layers"):
        modules = defaultdict(list)
        for name, entry in listed.items():
            modules[_BITS[entry["quant_algo"]]].append(name)
        return Scheme(tuple((_rule(names), bits) for bits, names in modules.items()), _BITS.get(method, PLAIN_BITS))
    spared = _rule(name for field in _SPARED for name in quantization.get(field) or ()), PLAIN_BITS
    if groups := quantization.get("config_groups"):
        rules, other_bits = [spared], PLAIN_BITS
        for group in groups.values():
            bits, targets = _grouped_bits(group["weights"], "num_bits"), group.get("targets") or ["Linear"]
            rules.append((_rule(targets), bits))
            other_bits = bits if "Linear" in targets else other_bits
        return Scheme(tuple(rules), other_bits)
    if method == "MXFP4":
        return Scheme((spared, (_EXPERTS, _BITS[method])))
    return Scheme((spared, *_exceptions(quantization)), _only_bits(quantization, method))


def _exceptions(quantization: dict[str, Any]) -> Iterator[tuple[re.Pattern[str], float]]:
    """GPTQ's `dynamic` spares the modules of an expression that starts with `-:`, and gives others their own bits."""
    listed = quantization.get("dynamic")
    for name, own in listed.items() if isinstance(listed, dict) else ():
        bits = PLAIN_BITS if name.startswith("-:") else _grouped_bits(quantization | own, "bits")
        yield _rule([f"re:{name.removeprefix('-:').removeprefix('+:')}"]), bits


def _only_bits(quantization: dict[str, Any], method: str) -> float:
    match quantization:
        case {"quant_algo": str(algorithm)}:
            return _BITS[algorithm]
        case {"load_in_4bit": True}:
            return 4.5
        case {"load_in_8bit": True}:
            return 8.0
        case {"bits": _}:
            return _grouped_bits(quantization, "bits")
    return _BITS[method] if quantization.get("quant_method") or quantization.keys() - _OF_KV else PLAIN_BITS


def _grouped_bits(scheme: dict[str, Any], field: str) -> float:
    bits, group_size = float(scheme[field]), float(scheme.get("group_size") or 0)
    if not 1 <= bits <= PLAIN_BITS:
        raise ValueError(f"{bits:g} bits")
    # A group has a scale of 16 bits, or of 8 if it is small.
    return bits + (min(0.5, 16 / group_size) if group_size > 0 else 0.0)


def _rule(names: Iterable[str]) -> re.Pattern[str]:
    """A plain name matches whole words anywhere in a module's. That of `gate` does not spare `gate_proj`."""
    expressions, globs = set(), set()
    for name in names:
        text = name.removeprefix("re:")
        for spelling, usual in _SPELLINGS:
            text = re.sub(spelling, usual, text)
        if name.startswith("re:"):
            expressions.add(f"(?:{text})")
        elif "norm" not in text:
            globs.add(".*".join(map(re.escape, text.removesuffix(".*").split("*"))))
    return re.compile("|".join([rf"(.*\.)?({'|'.join(sorted(globs)) or '(?!)'})(\.|$)", *sorted(expressions)]))
