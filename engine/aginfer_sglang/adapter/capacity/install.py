"""Attaches whichever of the capacity seams this SGLang has the names for, and says what came of them."""

import contextlib
from typing import TYPE_CHECKING, Any

import msgspec

from aginfer.protocol import Support
from aginfer_sglang.adapter import announce, names
from aginfer_sglang.adapter.capacity import slots
from aginfer_sglang.adapter.names import capacity, codecs
from aginfer_sglang.adapter.wrap import Hook, around, around_while

if TYPE_CHECKING:
    from aginfer_sglang.adapter.capacity.coding import Coding
    from aginfer_sglang.adapter.capacity.one_copy import OneCopy


class Capacity:
    def __init__(self) -> None:
        self._no_codec = _lack_of(capacity.BUILDER, codecs.NAMES)
        self._no_one_copy = _lack_of(capacity.BUILDER, capacity.ONE_COPY)
        self._coding: Coding | None = None
        self._one_copy: OneCopy | None = None

    def attach(self) -> None:
        announce.check_demands(Support(), self._no_codec)
        if not (self._no_codec and self._no_one_copy):
            from sglang.srt.managers.cache_controller import HiCacheController
            from sglang.srt.mem_cache import kv_cache_builder

            around(kv_cache_builder, "build_kv_cache")(self._build)
            around(HiCacheController, "move_indices")(slots.move_indices)

    def added_to(self, support: Support) -> Support:
        notes, gain = [support.reason], 1.0
        if one_copy := self._one_copy:
            support = msgspec.structs.replace(support, sharing_ranks=one_copy.sharing_ranks)
            notes, gain = [*notes, one_copy.outcome], gain * one_copy.gain
        if coding := self._coding:
            support = msgspec.structs.replace(support, codec=coding.codec)
            notes, gain = [*notes, coding.outcome], gain * coding.gain
        lacks = {"one copy a host": self._no_one_copy, "a codec": self._no_codec}
        notes += [f"It does without {feature}, since {cause}" for feature, cause in lacks.items() if cause]
        return msgspec.structs.replace(support, reason=". ".join(filter(None, notes)), host_gain=gain)

    def _build(self, build: Hook, **given: Any) -> Any:
        """In a scheduler's process. The modules are imported only now that their names are known to be there."""
        with contextlib.ExitStack() as seams:
            if not self._no_one_copy:
                from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler

                from aginfer_sglang.adapter.capacity.one_copy import OneCopy

                self._one_copy = OneCopy(given["tp_worker"].model_runner, given["hicache_draft_plan"])
                build_pools = self._one_copy.build_pools
                seams.enter_context(around_while(assembler, "attach_hybrid_pool_to_unified_cache", build_pools))
            if not self._no_codec and announce.demands().codec != "none":
                from aginfer_sglang.adapter.capacity.coding import Coding

                self._coding = Coding()
                self._coding.seams.attach()
            built = build(**given)
        announce.check_demands(Support(), self._coding.why_none if self._coding else None)
        return built


def _lack_of(*lists: dict[str, str]) -> str | None:
    lost = [name for each in lists for name in names.missing(each)]
    return f"this SGLang lacks {', '.join(lost)}" if lost else None
