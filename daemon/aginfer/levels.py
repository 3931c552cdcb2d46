"""How much aginfer can safely do for an engine. The plugin, the launcher and `doctor` all go by these tables."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from aginfer.protocol import (
    CODEC_VARIABLE,
    CODECS,
    SGLANG_VERSION,
    SUPPORT_LEVELS,
    WEAR_VARIABLE,
    Support,
    SupportLevel,
)

_LEVEL_VARIABLE = "AGINFER_REQUIRE_LEVEL"
_DISK_VARIABLE = "AGINFER_DISK_TIER"
_ONE_COPY_VARIABLE = "AGINFER_ONE_COPY"

_SWITCH = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
"""As the command line reads a flag's variable."""

_OFF = None, False
_OPTIONS: dict[str, tuple[tuple[object, ...], SupportLevel, str]] = {
    # The values that cost nothing, the level with any other, and what that stands for.
    "disable_radix_cache": (_OFF, "gated", "a disabled prefix cache"),
    "radix_cache_backend": (_OFF, "gated", "another prefix cache"),
    "enable_lmcache": (_OFF, "gated", "LMCache"),
    "enable_flexkv": (_OFF, "gated", "FlexKV"),
    "enable_unified_cache_external_linker": (_OFF, "gated", "an external cache linker"),
    "enable_unified_memory": (_OFF, "gated", "the unified memory pool"),
    "enable_session_radix_cache": (_OFF, "gated", "the session cache"),
    "enable_streaming_session": (_OFF, "gated", "streaming sessions"),
    "enable_hisparse": (_OFF, "gated", "HiSparse"),
    "enable_kv_cache_sharding": (_OFF, "gated", "sharded KV"),
    "dllm_algorithm": (_OFF, "gated", "a diffusion model"),
    "encoder_only": (_OFF, "gated", "an encoder with no cache"),
    "disaggregation_mode": (("null",), "gated", "prefill-decode disaggregation"),
    "pp_size": ((1,), "gated", "pipeline parallelism"),
    "attn_dp_size": ((1,), "gated", "data-parallel attention"),
    "dcp_size": ((1,), "gated", "decode context parallelism"),
    "attn_cp_size": ((1,), "gated", "context parallelism"),
    "hicache_host_memory_mode": ((None, "cache"), "gated", "host memory as a mere buffer"),
    "hicache_storage_key_scheme": (("rank-suffix",), "gated", "disk pages shared between topologies"),
    "enable_hierarchical_cache": ((True,), "gated", "a cache with no host tier"),
    "hicache_write_policy": (("write_back",), "hinted", "a host tier that copies all of HBM"),
    "hicache_storage_backend": ((None, "file"), "hinted", "a storage backend other than `file`"),
    "enable_int8_mamba_checkpoint": (_OFF, "hinted", "quantised recurrent states"),
}
_VARIABLES: dict[str, tuple[tuple[str, ...], SupportLevel, str]] = {
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": (("", "python"), "gated", "a tree core with no hook for hints"),
    "SGLANG_RUST_SERVER": (("", "0", "false"), "gated", "the Rust HTTP server"),
    "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT": (("", "0", "false"), "hinted", "recurrent states kept only in DRAM"),
}
OPTION_NAMES = tuple(_OPTIONS)

_AGAINST_ONE_COPY: dict[str, tuple[tuple[object, ...], str]] = {
    # The values that allow one copy a host, and what any other does.
    "pp_size": ((1,), "the stages of a pipeline would get host tiers of different sizes"),
    "dcp_size": ((1,), "the ranks hold different tokens"),
    "attn_cp_size": ((1,), "the ranks hold different tokens"),
    "enable_kv_cache_sharding": (_OFF, "the ranks hold different tokens"),
    "enable_dsa_cache_layer_split": (_OFF, "the ranks hold different layers"),
    "enable_hisparse": (_OFF, "HiSparse makes copies of its own"),
    "enable_unified_memory": (_OFF, "each rank moves host pages by itself"),
    "hicache_host_memory_mode": ((None, "cache"), "host memory is a mere buffer"),
    "disaggregation_mode": (("null", "prefill"), "a decode server receives KV into host memory"),
}

_TOKEN_POOLS = {"attention", "latent"}
_TAIL_POOLS = {"window", "state"}
_MOVABLE_POOLS = {*_TOKEN_POOLS, *_TAIL_POOLS, "draft", "indexer"}
_UNTRACKED_POOLS = {"compressed", "ring"}
"""Their tokens do not follow the tree's, so not even ownership can be told."""


def of_version(version: str) -> Support:
    if version == SGLANG_VERSION or os.environ.get("AGINFER_ALLOW_UNTESTED_SGLANG") == "1":
        return Support()
    return Support("gated", f"SGLang {version} is installed, and the plugin is tested with {SGLANG_VERSION} only")


def of_variables() -> Support:
    return lowest(
        Support(level, f"{feature} ({name})")
        for name, (free, level, feature) in _VARIABLES.items()
        if os.environ.get(name, "").lower() not in free
    )


def of_options(options: Mapping[str, object]) -> Support:
    return lowest(
        Support(level, f"{feature} (--{name.replace('_', '-')} is {options[name]})")
        for name, (free, level, feature) in _OPTIONS.items()
        if options.get(name, free[0]) not in free
    )


def of_pools(pools: Collection[str]) -> Support:
    """Each is named by its kind, or if that is unknown, by whatever SGLang calls it."""
    if untracked := _UNTRACKED_POOLS.intersection(pools):
        return Support("gated", f"the plugin cannot follow a {min(untracked)} pool")
    if _TOKEN_POOLS.isdisjoint(pools) and _TAIL_POOLS.issuperset(pools):
        return Support("gated", "the model has no full-attention layer")
    if unknown := sorted(set(pools) - _MOVABLE_POOLS):
        return Support("hinted", f"the plugin does not move these pools: {', '.join(unknown)}")
    if sum(pool in _TAIL_POOLS for pool in pools) > 1:
        return Support("hinted", "the plugin moves one pool of windows or states, and the model has more")
    return Support("managed", f"the plugin moves every pool: {', '.join(pools)}")


def why_no_one_copy(options: Mapping[str, object]) -> str | None:
    """Another SGLang may lack some of the options."""
    for name, (free, effect) in _AGAINST_ONE_COPY.items():
        if options.get(name, free[0]) not in free:
            return f"{effect} (--{name.replace('_', '-')} is {options[name]})"
    return None


def one_copy_gain(pools: Collection[tuple[float, int]]) -> float:
    """How many times the tokens a host's memory holds. Each pool is its bytes on one rank, and the ranks that share it.

    All grow alike, the private ones too, since a context needs its part of each.
    """
    return sum(size for size, _ in pools) / sum(size / ranks for size, ranks in pools)


def lowest(findings: Iterable[Support]) -> Support:
    """Of several at one level, the first gives the reason."""
    return min(findings, key=lambda support: SUPPORT_LEVELS.index(support.level), default=Support())


class Demands(NamedTuple):
    """What the operator has asked of an engine. One that cannot give it all does not start."""

    level: SupportLevel | None = None
    codec: str = "auto"
    disk: bool = False
    one_copy: bool = True
    """A wish and no demand, as the codec `auto` is."""

    @classmethod
    def from_variables(cls) -> "Demands":
        level, codec = os.environ.get(_LEVEL_VARIABLE) or None, os.environ.get(CODEC_VARIABLE) or "auto"
        if level is not None and level not in SUPPORT_LEVELS:
            raise ValueError(f"{_LEVEL_VARIABLE} is {level!r}, and must be one of {', '.join(SUPPORT_LEVELS)}")
        if codec not in CODECS:
            raise ValueError(f"{CODEC_VARIABLE} is {codec!r}, and must be one of {', '.join(CODECS)}")
        wear = os.environ.get(WEAR_VARIABLE, "")
        if not re.fullmatch(r"(unlimited|[0-9]+\.?[0-9]*(e[+-]?[0-9]{1,2})?)?", wear):
            raise ValueError(f"{WEAR_VARIABLE} is {wear!r}, and must be a number from 0 up, or `unlimited`")
        if (one_copy := _SWITCH.get((os.environ.get(_ONE_COPY_VARIABLE) or "1").strip().lower())) is None:
            raise ValueError(f"{_ONE_COPY_VARIABLE} is {os.environ[_ONE_COPY_VARIABLE]!r}, and must be 1 or 0")
        return cls(level, codec, bool(os.environ.get(_DISK_VARIABLE)), one_copy)

    def variables(self) -> dict[str, str]:
        return {
            _LEVEL_VARIABLE: self.level or "",
            CODEC_VARIABLE: self.codec,
            _DISK_VARIABLE: "1" if self.disk else "",
            _ONE_COPY_VARIABLE: "1" if self.one_copy else "0",
        }

    def unmet(self, support: Support, *, no_codec: str | None = None, no_disk: str | None = None) -> str | None:
        """The first that an engine cannot give, and why. The last two say what else than its level is in the way."""
        at_most = f"this engine can only be {support}"
        if self.level and SUPPORT_LEVELS.index(support.level) < SUPPORT_LEVELS.index(self.level):
            return f"--require-level is {self.level}, and {at_most}"
        if support.level == "gated":
            no_disk = at_most
        if self.codec not in ("auto", "none") and no_codec:
            return f"--kv-codec is {self.codec}, and there can be no codec, since {no_codec}"
        if self.disk and no_disk:
            return f"--disk-gb is given, and there can be no disk tier, since {no_disk}"
        return None
