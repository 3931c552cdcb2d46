"""Gathers everything that may shape an engine's KV."""

import contextlib
import os
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from aginfer_sglang.adapter import announce
from aginfer_sglang.adapter.harmless import HARMLESS_OPTIONS, may_shape_kv
from aginfer_sglang.codec import layout
from aginfer_sglang.store.stamps import Files, Unknowable

_FORMATS_OF_FILES = {
    *("auto", "pt", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "npcache", "layered"),
    *("sharded_state", "presharded", "gguf", "bitsandbytes", "mistral"),
}


def inputs_of(context: Any, files: Files) -> dict[str, object]:
    """`context` is what SGLang builds its cache from."""
    model = context.model_config
    resolved = context.server_args.resolved_dict()
    options = {name: value for name, value in resolved.items() if name not in HARMLESS_OPTIONS}
    variables = {name: value for name, value in os.environ.items() if may_shape_kv(name)}
    # These two may be names on the hub, and have rules of their own.
    others = options | {"model_path": None, "lora_paths": None}
    pool = context.params.token_to_kv_pool_allocator.get_kvcache()
    return {
        "options": options,
        "variables": variables,
        "files": files.named_in([others, variables]),
        "model": [model.hf_config.to_dict(), model.dtype, model.quantization, pool.dtype],
        "weights": _weights(context, options, files),
        # An adapter that is loaded later gets a random id, which SGLang puts in its pages' names.
        "adapters": [files.of_model(adapter["lora_path"], whole=True) for adapter in options["lora_paths"] or ()],
        "codec": [announce.demands().codec, layout.FORMAT],
        "versions": _versions(),
    }


def _weights(context: Any, options: dict[str, Any], files: Files) -> object:
    model, load_format = context.model_config, options["load_format"]
    # Dummy floats come from a fixed seed, but quantised weights are whatever their memory held.
    is_repeatable = load_format in _FORMATS_OF_FILES or (load_format == "dummy" and not model.quantization)
    if not is_repeatable or options["weight_cache_mode"] != "off":
        raise Unknowable("the weights were not read from files")
    # The seed as it was typed, since SGLang draws one if none is.
    seed = context.server_args.random_seed if load_format == "dummy" else None
    return [
        seed,
        files.of_model(model.model_path, model.revision),
        files.of_model(options["model_path"], model.revision),
    ]


def _versions() -> dict[str, str]:
    versions = {}
    for name in (
        "aginfer",
        "sglang",
        "triton",
        *(Requirement(need).name for need in metadata.requires("sglang") or ()),
    ):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
