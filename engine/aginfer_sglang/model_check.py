"""Refuses a model from its configuration, in the first process and before any weights load."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.server_args import ServerArgs

from aginfer_sglang.support import refuse
from aginfer_sglang.wrap import Hook, around

_ONE_CACHE = "give SGLang --disable-hybrid-swa-memory"


def attach() -> None:
    # As soon as it is read, since SGLang may have a less helpful complaint about the model and our defaults.
    @around(ModelConfig, "from_server_args")
    def _(read: Hook, *args: Any, **kwargs: Any) -> Any:
        model = read(*args, **kwargs)
        name = model.hf_config.architectures[0]
        if uses_ssm_state(model):
            refuse(f"state-space and linear-attention models are not supported, and {name} is one")
        if model.attention_arch.name == "MLA":
            refuse(f"MLA models are not supported, and {name} is one")
        return model

    # Only now has SGLang decided whether sliding layers get a cache of their own.
    @around(ServerArgs, "resolve_once")
    def _(resolve: Hook, options: Any) -> None:
        resolve(options)
        model = model_config_of(options)
        if model.is_hybrid_swa and not model.full_attention_layer_ids:
            refuse(f"a sliding-window cache with no full-attention layer is not supported: {_ONE_CACHE}")
        if model.is_hybrid_swa and options.hicache_storage_backend:
            refuse(f"a disk tier under a sliding-window cache is not supported: pass --disk-gb 0, or {_ONE_CACHE}")
