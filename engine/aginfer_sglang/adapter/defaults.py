"""The defaults that the plugin gives SGLang's options.

None may cost anything that stock has. So the flags are first resolved as stock would resolve them, and then with the
plugin's defaults, of which a group is left out if SGLang would refuse it or would give something up for it.
"""

import argparse
import contextlib
import copy
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.speculative_hook import _load_draft_hf_config
from sglang.srt.configs import model_config
from sglang.srt.configs.nemotron_shortcut import sdsa_index_head_dim
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.mem_cache.pool_host import base as host_pools
from sglang.srt.runtime_context import get_platform
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.dflash_utils import is_dmtp_draft_config

from aginfer_sglang.adapter import announce, pool_kinds, support
from aginfer_sglang.adapter.wrap import Hook, around

_ALWAYS = {"schedule_policy": "fcfs", "enable_cache_report": True}
_HOST_TIER = {"enable_hierarchical_cache": True, "hicache_write_policy": "write_back"}
_DISK_TIER = {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "wait_complete"}
_PAGE_TOKENS = 64
# A client that rewrites a reply resumes at the end of the prompt before it, so that needs a recurrent state too.
_STATES = {"hybrid_cache_checkpoints_level": 3}
_NAMES = {*_ALWAYS, *_HOST_TIER, *_DISK_TIER, *_STATES, "page_size", "mamba_radix_cache_strategy"}

_KEPT = (
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    *("speculative_draft_attention_backend", "kv_cache_dtype"),
    *("disable_overlap_schedule", "disable_radix_cache", "disable_hybrid_swa_memory"),
)
"""What SGLang may trade for a host tier or for pages, and the plugin may not."""
_LAST_RESORT = "triton"
"""SGLang picks this attention backend where no other will do, so any other that it picks is a gain."""
_OTHER_CACHES = "radix_cache_backend", "enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker"


class _Untyped(NamedTuple):
    """Stands for an option's stock default, until it is known whether SGLang takes the plugin's."""

    stock: object


class _Trial(NamedTuple):
    options: Any
    """None if they could not be resolved."""
    refusal: str | None


def attach() -> None:
    @around(ServerArgs, "add_cli_args")
    def _(add_cli_args: Hook, parser: argparse.ArgumentParser) -> None:
        add_cli_args(parser)
        # A default already set, as by the CPU platform, stands.
        parser.set_defaults(**{name: _Untyped(parser.get_default(name)) for name in _NAMES - parser._defaults.keys()})

    @around(ServerArgs, "from_cli_args")
    def _(from_cli_args: Hook, typed: argparse.Namespace) -> Any:
        defaults, forgone = _choose(from_cli_args, typed)
        options = from_cli_args(_filled(typed, defaults))
        options.resolve_once()
        # SGLang carries private attributes to the schedulers' processes.
        options._aginfer_forgone = forgone
        announce.check_demands(*support.foresee(options))
        return options


def unresolved(typed: argparse.Namespace) -> Any:
    """The options with every default, for flags that SGLang refuses on this host."""
    defaults = _ALWAYS | _HOST_TIER | _STATES | {"page_size": _PAGE_TOKENS}
    values = vars(_filled(typed, defaults | (_DISK_TIER if announce.demands().disk else {})))
    return ServerArgs(**{name: values[name] for name in ServerArgs.__struct_fields__ if name in values})


def _filled(typed: argparse.Namespace, defaults: dict[str, Any]) -> argparse.Namespace:
    untyped = {name: value.stock for name, value in vars(typed).items() if isinstance(value, _Untyped)}
    values = vars(typed) | {name: defaults.get(name, stock) for name, stock in untyped.items()}
    return argparse.Namespace(**copy.deepcopy(values))


def _choose(from_cli_args: Hook, typed: argparse.Namespace) -> tuple[dict[str, Any], dict[str, str]]:
    """The defaults to use, and why each group that is left out is."""
    stock = _try(from_cli_args, _filled(typed, {}))
    groups = _groups(stock.options, typed)
    objections: dict[frozenset[str], str] = {}
    for picks in itertools.product((True, False), repeat=len(groups)):
        chosen = frozenset(itertools.compress(groups, picks))
        defaults = _ALWAYS | {name: value for feature in chosen for name, value in groups[feature].items()}
        if not (objection := _objection(_try(from_cli_args, _filled(typed, defaults)), stock, typed, chosen)):
            # Every larger set has been tried by now.
            return defaults, {feature: objections[chosen | {feature}] for feature in groups if feature not in chosen}
        objections[chosen] = objection
    return {}, {}


def _groups(stock: Any, typed: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Most valuable first."""
    groups: dict[str, dict[str, Any]] = {support.HOST_TIER: _HOST_TIER}
    if announce.demands().disk:
        groups[support.DISK_TIER] = _DISK_TIER
    view = stock and resolving_view(stock)
    if isinstance(typed.page_size, _Untyped) and (not view or view.page_size == 1):
        # A chunk of prefill must be whole pages.
        pages: dict[str, Any] = {"page_size": math.gcd(_PAGE_TOKENS, max(0, view.chunked_prefill_size) if view else 0)}
        # SGLang may pick its backend and page size before it has picked this, unless it is told.
        groups[support.PAGES] = pages | (
            {"mamba_radix_cache_strategy": view.mamba_radix_cache_strategy} if view else {}
        )
    if not view or uses_ssm_state(model_config_of(stock)):
        groups[support.STATES] = _STATES
    return groups


def _try(from_cli_args: Hook, values: argparse.Namespace) -> _Trial:
    """On a record of its own, since SGLang's checks change one."""
    resolved = None
    try:
        with _quiet():
            options = from_cli_args(values)
            options.resolve_once()
            resolved = options
            options.check_server_args()
    except Exception as error:
        return _Trial(resolved, f"SGLang says: {error}".rstrip("."))
    return _Trial(resolved, None)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _objection(trial: _Trial, stock: _Trial, typed: argparse.Namespace, chosen: frozenset[str]) -> str | None:
    if not trial.options or trial.refusal not in (None, stock.refusal):
        return trial.refusal
    ours = resolving_view(trial.options)
    adds_host_tier = support.HOST_TIER in chosen and isinstance(typed.enable_hierarchical_cache, _Untyped)
    if (adds_host_tier or support.PAGES in chosen) and (cause := _why_neither(trial.options)):
        return cause
    if adds_host_tier and (cause := _why_no_host_tier(trial.options)):
        return cause
    if support.DISK_TIER in chosen and not ours.enable_hierarchical_cache:
        return "there is no host tier"
    if support.PAGES in chosen and ours.page_size == 1:
        return "SGLang takes only pages of one token with these flags"
    if support.PAGES in chosen and (ours.speculative_eagle_topk or 1) > 1:
        return "several of SGLang's backends verify a tree of draft tokens only with pages of one token"
    for name in _KEPT if stock.options else ():
        before, after = getattr(resolving_view(stock.options), name), getattr(ours, name)
        if before not in (after, _LAST_RESORT):
            return f"SGLang would change --{name.replace('_', '-')} from {before} to {after}"
    return None


def _why_neither(options: Any) -> str | None:
    """These models can have no host tier and no larger pages, which SGLang finds out only after its resolver."""
    model = model_config_of(options)
    if getattr(model.hf_config, "beam_trie_output_head", False):
        return "the model is made for beam search, which SGLang would refuse"
    if pool_kinds.foreseen(options.resolved_dict(), model)[:1] == ["window"]:
        return "the model has no full-attention layer"
    return None


def _why_no_host_tier(options: Any) -> str | None:
    """SGLang's resolver accepts a host tier in these cases. Later it is ignored, takes HBM, or stops the start."""
    view, model = resolving_view(options), model_config_of(options)
    causes = {
        "another cache takes its place": any(getattr(view, name) for name in _OTHER_CACHES),
        "SGLang has none for windows on a decode server that caches": model.is_hybrid_swa
        and view.disaggregation_mode == "decode"
        and view.disaggregation_decode_enable_radix_cache,
        "the GPU shares the host's memory": view.device == "cuda" and get_platform().is_integrated_gpu,
        "SGLang has none for this model's indexer": _has_unsaved_indexer(view, model.hf_config),
        "layers that share KV would each keep their own in HBM": model_config.is_deepseek_dsa(model.hf_config)
        and model_config.dsa_shared_kv_providers(model.hf_config),
        "SGLang has none beside a DMTP draft": view.speculative_algorithm == "DFLASH"
        and is_dmtp_draft_config(_load_draft_hf_config(view)),
        "no host memory is free beyond SGLang's reserve": view.hicache_host_memory_fraction is not None
        and host_pools.available_host_memory_bytes(allow_cgroup_fallback=True)
        <= host_pools.HICACHE_HOST_MEMORY_RESERVE_BYTES
        and not host_pools.hugepage_size_requested(),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def _has_unsaved_indexer(view: Any, config: Any) -> bool:
    if not model_config.is_minimax_sparse(config):
        return sdsa_index_head_dim(config) is not None
    sparse = model_config.get_minimax_sparse_attention_config(config)
    _, indexed_layers = model_config.get_minimax_sparse_layer_ids(sparse)
    keys_only = model_config.get_minimax_sparse_disable_value_layer_ids(sparse)
    return view.pp_size > 1 or not set(indexed_layers) <= set(keys_only)
