"""Puts coded host pools where SGLang would build plain ones, and says what came of it."""

from typing import Any

from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.runtime_context import get_memory

from aginfer.protocol import CODEC_BITS
from aginfer_sglang.adapter import announce
from aginfer_sglang.adapter.coded_pool import CodedHostPool
from aginfer_sglang.adapter.wrap import Hook, Seams
from aginfer_sglang.codec.layout import Uncodable


class Coding:
    def __init__(self) -> None:
        self.codec = announce.demands().codec
        self.why_none: str | None = "SGLang builds these host pools in a way of its own"
        """None once a pool of the model's own is coded."""
        self._outcomes: dict[str, str] = {}
        self.seams = Seams()
        self.seams.around(assembler, "build_kv_host_pool")(self._build_main)
        self.seams.around(assembler, "_build_mha_mla_host_pool")(self._build_draft)

    @property
    def outcome(self) -> str:
        """Empty if no codec was asked for."""
        said = ", and ".join(f"the {label} pool {outcome}" for label, outcome in self._outcomes.items())
        return said and f"Under {self.codec}, {said}"

    def _build_main(self, stock: Hook, **given: Any) -> Any:
        memory, size_gb = get_memory(), given.get("host_size")
        coded = self._coded(
            given["kv_pool"],
            given.get("mtp_draft_device_pools", ()),
            ratio=memory.hicache_ratio,
            host_size=memory.hicache_size if size_gb is None else size_gb,
            page_size=given["page_size"],
            pool_label=given.get("pool_label", "kv"),
        )
        if coded:
            self.why_none = None
        return coded or stock(**given)

    def _build_draft(self, stock: Hook, **given: Any) -> Any:
        """It shares the main pool's slots, so left plain it would grow with them."""
        options = {name: given.get(name) for name in ("page_size", "pool_label", "host_token_capacity")}
        coded = options["host_token_capacity"] and self._coded(given["pool"], (), ratio=0, host_size=0, **options)
        return coded or stock(**given)

    def _coded(self, pool: Any, drafts: Any, **options: Any) -> CodedHostPool | None:
        memory, label = get_memory(), options["pool_label"]
        options |= {"layout": memory.hicache_mem_layout, "io_backend": memory.hicache_io_backend}
        try:
            coded = CodedHostPool(pool, drafts, CODEC_BITS[self.codec], **options)
        except Uncodable as cause:
            self._outcomes[label] = f"is stored plain, since {cause}"
            self.why_none = self.why_none and str(cause)
            return None
        self._outcomes[label] = f"holds {coded.coding.gain:.2f} times the tokens"
        return coded
