"""What the plugin can run on. Anything else stops start-up by name, rather than serving wrongly."""

import os
import sys
from importlib.metadata import version
from typing import Any, NoReturn

from aginfer.protocol import EXIT_CONFIG, SGLANG_VERSION

_REFUSED_OPTIONS = {
    "disable_radix_cache": "a disabled prefix cache",
    "radix_cache_backend": "another radix cache backend",
    "enable_lmcache": "LMCache",
    "enable_flexkv": "FlexKV",
    "enable_unified_cache_external_linker": "an external cache linker",
    "enable_unified_memory": "the unified memory pool",
    "enable_session_radix_cache": "the session radix cache",
    "enable_streaming_session": "streaming sessions",
    "enable_hisparse": "HiSparse",
    "speculative_algorithm": "speculative decoding",
    "grpc_mode": "the gRPC server",
}
_REQUIRED_VALUES: dict[str, tuple[str, tuple[object, ...]]] = {
    "enable_hierarchical_cache": ("a cache with no host tier", (True,)),
    "hicache_write_policy": ("a host tier that copies all of HBM", ("write_back",)),
    "hicache_host_memory_mode": ("host memory as a mere buffer", (None, "cache")),
    "hicache_storage_backend": ("a disk tier other than `file`", (None, "file")),
    "hicache_storage_key_scheme": ("sharing disk pages between topologies", ("rank-suffix",)),
    "kv_cache_dtype": ("FP8 or other quantised KV", ("auto", "bf16", "bfloat16")),
    "disaggregation_mode": ("prefill-decode disaggregation", ("null",)),
    "pp_size": ("pipeline parallelism", (1,)),
    "attn_dp_size": ("data-parallel attention", (1,)),
    "dcp_size": ("decode context parallelism", (1,)),
    "attn_cp_size": ("context parallelism", (1,)),
    "tokenizer_worker_num": ("several tokenizer workers", (1,)),
}


def refuse(cause: str) -> NoReturn:
    print(f"aginfer: {cause}", file=sys.stderr, flush=True)
    raise SystemExit(EXIT_CONFIG)


def check_version() -> None:
    found = version("sglang")
    if found != SGLANG_VERSION and os.environ.get("AGINFER_ALLOW_UNTESTED_SGLANG") != "1":
        refuse(
            f"SGLang {found} is installed, and this plugin is tested with {SGLANG_VERSION} only. "
            "Install that, or set AGINFER_ALLOW_UNTESTED_SGLANG=1 to try this one."
        )


def check_options(options: Any) -> None:
    for name, feature in _REFUSED_OPTIONS.items():
        if getattr(options, name):
            refuse(f"{feature} is not supported: remove {_flag(name)}")
    for name, (feature, allowed) in _REQUIRED_VALUES.items():
        if (value := getattr(options, name)) not in allowed:
            refuse(f"{feature} is not supported: {_flag(name)} is {value}, and must be {allowed[-1]}")
    if os.environ.get("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "python") != "python":
        refuse("hints need the Python tree core: unset SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND")
    if os.environ.get("SGLANG_RUST_SERVER", "0").lower() not in ("", "0", "false"):
        refuse("the Rust HTTP server is not supported: unset SGLANG_RUST_SERVER")


def unsupported_model(context: Any) -> str | None:
    """The kind of model that a cache is being built for, if the plugin cannot move its KV.

    These show only once the pools exist. `model_check` has refused the rest by then.
    """
    allocator = context.params.token_to_kv_pool_allocator
    if context.is_hybrid_swa and (len(allocator.window_pool_names()) > 1 or not context.params.swa_gates_prefix_match):
        return "models with several sliding-window caches, or with one for each request,"
    return None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
