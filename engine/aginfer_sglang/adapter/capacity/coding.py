"""Puts coded host pools where SGLang would build plain ones, and says what came of it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.runtime_context import get_memory, get_parallel, get_server_args

from aginfer_sglang.adapter import announce
from aginfer_sglang.adapter.capacity.coded_pool import CodedHostPool, Source
from aginfer_sglang.adapter.capacity.shared import await_written
from aginfer_sglang.adapter.wrap import Hook, Seams
from aginfer_sglang.codec import trial
from aginfer_sglang.codec.layout import ExactLayout, Uncodable

_OFF = None, False
_STORES = None, "file"
"""Other storage backends cut a page into keys and values."""
_CODABLE_WITH: dict[str, tuple[object, ...]] = {
    "hicache_storage_backend": _STORES,
    "hicache_storage_key_scheme": (None, "rank-suffix"),
    # These lay a page out, or spread it over ranks, in ways of their own.
    "hicache_mem_layout": (None, "layer_first", "page_first", "page_first_direct"),
    "enable_unified_memory": _OFF,
    "enable_kv_cache_sharding": _OFF,
    "dcp_size": (1,),
    "attn_cp_size": (1,),
    "pp_size": (1,),
    # These keep KV in the host pool that must come back, and cannot be a miss.
    "hicache_host_memory_mode": (None, "cache"),
    "enable_hisparse": _OFF,
    "disaggregation_mode": ("null",),
    "disaggregation_decode_retraction_backup": (None, "cpu_tensor"),
}
_OVERFLOWED = "aginfer: a page overflowed the exact codec, so its tokens are computed again (misses so far: %d)"

_log = logging.getLogger(__name__)


def obstacle_in(options: Any) -> str | None:
    """The first of SGLang's options that rules out every codec. An option that this SGLang lacks is no obstacle."""
    view = resolving_view(options)
    for name, allowed in _CODABLE_WITH.items():
        if (value := getattr(view, name, allowed[0])) not in allowed:
            return f"--{name.replace('_', '-')} is {value}"
    return None


class Coding:
    def __init__(self) -> None:
        self.codec = "none"
        """The one in use."""
        self.gain = 1.0
        """How many times the tokens of a plain pool the model's first pool holds."""
        self.why_none: str | None = "SGLang builds these host pools in a way of its own"
        """None once a pool of the model's own is coded."""
        self._asked = "exact" if (asked := announce.demands().codec) == "auto" else asked
        self._outcomes: dict[str, str] = {}
        self._first: CodedHostPool | None = None
        self._holders: list[Any] = []
        self._overflows = 0
        self.seams = Seams()
        self.seams.around(assembler, "build_kv_host_pool")(self._build_main)
        self.seams.around(assembler, "_build_mha_mla_host_pool")(self._build_draft)
        self.seams.around(assembler, "build_hybrid_mamba_stack")(self._note_indexer)
        self.seams.around(assembler, "build_minimax_sparse_hicache_stack")(self._note_indexer)
        self.seams.around(HybridCacheController, "attach_storage_backend")(self._attach_store)
        self.seams.around(HybridCacheController, "load")(self._load)

    @property
    def outcome(self) -> str:
        """Empty if no codec was asked for."""
        said = ", and ".join(f"the {label} pool {outcome}" for label, outcome in self._outcomes.items())
        return said and f"Under the {self._asked} codec, {said}"

    def _note_indexer(self, stock: Hook, **given: Any) -> Any:
        """These models keep their indexer's keys outside the pool that is coded."""
        holder = given["sparse_pool"].index_k_pool if "sparse_pool" in given else given["kv_pool"]
        self._holders = [] if holder is None else [holder]
        return stock(**given)

    def _build_main(self, stock: Hook, **given: Any) -> Any:
        label, memory = given.get("pool_label", "kv"), get_memory()
        pools = given["kv_pool"], *given.get("mtp_draft_device_pools", ())
        # The pools are built a second time if they could not be shared among ranks.
        if is_first := label == next(iter(self._outcomes), label):
            self.codec, self.gain, self._first, self._outcomes = "none", 1.0, None, {}
        if not (source := self._source(label, pools, given["page_size"])):
            return stock(**given)
        size_gb = memory.hicache_size if given.get("host_size") is None else given["host_size"]
        coded = _build(source, label, memory.hicache_ratio * source.gain, size_gb * source.gain / source.layout.gain)
        if is_first:
            self.codec, self.gain, self.why_none, self._first = self._asked, source.gain, None, coded
        return coded

    def _build_draft(self, stock: Hook, **given: Any) -> Any:
        """It shares the main pool's slots, so left plain it would grow with them."""
        label = given["pool_label"]
        if not self._first or not (source := self._source(label, [given["pool"]], given["page_size"])):
            return stock(**given)
        return _build(source, label, given["host_to_device_ratio"], 0, given.get("host_token_capacity"))

    def _source(self, label: str, pools: Sequence[Any], page_size: int) -> Source | None:
        """Ranks must have pools of one size, so if one of them cannot code a pool, none does."""
        # Other pools are coded only if the first one is.
        if self._outcomes and not self._first:
            return None
        try:
            source, own_cause = self._tried(pools, page_size), None
        except Exception as error:
            own_cause = str(error) if isinstance(error, Uncodable) else f"it could not be examined: {error!r}"
        if not (cause := next(filter(None, get_parallel().tp_group.all_gather_object(own_cause)), None)):
            self._outcomes[label] = f"holds {source.gain:.2f} times the tokens"
            return source
        self._outcomes[label] = f"is stored plain, since {cause}"
        if self._first:
            # SGLang's own store names the pages of all pools by the first one's format.
            self._first.storage_format_tag += f"-plain-{label}"
        else:
            self.why_none = cause
        return None

    def _tried(self, pools: Sequence[Any], page_size: int) -> Source:
        if obstacle := obstacle_in(get_server_args()):
            raise Uncodable(obstacle)
        source = Source.of(self._asked, pools, page_size, self._holders)
        if isinstance(layout := source.layout, ExactLayout) and source.uses_kernels:
            if failure := trial.failure(layout, str(source.device)):
                raise Uncodable(f"its kernels failed their trial on {source.device}: {failure}")
            # This loads them here. That takes GPU memory from outside torch's pool, which a busy engine may not have.
            trial.round_trip(layout, source.device)
        return source

    def _attach_store(self, stock: Hook, controller: Any, storage_backend: str, *args: Any, **kwargs: Any) -> Any:
        if self._first and storage_backend not in _STORES:
            raise ValueError(f"{storage_backend} cannot store coded pages: start with it, or with --kv-codec none")
        return stock(controller, storage_backend, *args, **kwargs)

    def _load(self, stock: Hook, controller: Any, host_indices: Any, *args: Any, **kwargs: Any) -> Any:
        """A load with a page that overflowed on any rank is refused on all, and SGLang computes its tokens again."""
        if self.codec == "exact":
            pools = _coded_slots(controller, host_indices, kwargs.get("extra_pools") or ())
            for pool, slots in pools:
                await_written(pool, slots)
            overflowed = torch.tensor(int(any(pool.has_overflowed(slots) for pool, slots in pools)))
            if torch.distributed.get_world_size(controller.attn_tp_group) > 1:
                torch.distributed.all_reduce(overflowed, group=controller.attn_tp_group)
            if overflowed:
                self._overflows += 1
                if self._overflows.bit_count() == 1:
                    _log.warning(_OVERFLOWED, self._overflows)
                return None
        return stock(controller, host_indices, *args, **kwargs)


def _build(source: Source, label: str, ratio: float, size_gb: float, tokens: int | None = None) -> CodedHostPool:
    return CodedHostPool(
        source,
        host_to_device_ratio=ratio,
        host_size=size_gb,
        host_token_capacity=tokens,
        layout=get_memory().hicache_mem_layout,
        io_backend=get_memory().hicache_io_backend,
        pool_label=label,
    )


def _coded_slots(controller: Any, host_indices: Any, transfers: Sequence[Any]) -> list[tuple[CodedHostPool, Any]]:
    slots: dict[Any, list[Any]] = defaultdict(list, {PoolName.KV: [host_indices]})
    for transfer in transfers:
        if transfer.indices_from_pool is not None:
            slots[transfer.name] = slots[transfer.indices_from_pool]
        elif transfer.host_indices is not None:
            slots[transfer.name].append(transfer.host_indices)
    entries = [entry for entry in controller.mem_pool_host.entries if isinstance(entry.host_pool, CodedHostPool)]
    return [(entry.host_pool, each) for entry in entries for each in slots[entry.name]]
