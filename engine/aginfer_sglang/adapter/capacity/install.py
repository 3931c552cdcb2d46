"""Attaches whichever of the capacity seams this SGLang has the names for, and says what came of them."""

from typing import TYPE_CHECKING, Any

import msgspec

from aginfer.protocol import CODEC_BITS, Support
from aginfer_sglang.adapter import announce, names
from aginfer_sglang.adapter.names import capacity, codecs
from aginfer_sglang.adapter.wrap import Hook, around

if TYPE_CHECKING:
    from aginfer_sglang.adapter.coding import Coding


class Capacity:
    def __init__(self) -> None:
        self._coding: Coding | None = None

    def attach(self) -> None:
        no_codec = _lack_of(capacity.NAMES, codecs.NAMES)
        announce.check_demands(Support(), no_codec)
        if no_codec:
            return
        from sglang.srt.mem_cache import kv_cache_builder

        around(kv_cache_builder, "build_kv_cache")(self._build)

    def added_to(self, support: Support) -> Support:
        coding = self._coding
        if not coding:
            return support
        reason = ". ".join(filter(None, [support.reason, coding.outcome]))
        codec, gain = "none" if coding.why_none else coding.codec, getattr(coding, "gain", 1.0)
        return msgspec.structs.replace(support, reason=reason, codec=codec, host_gain=gain)

    def _build(self, build: Hook, **given: Any) -> Any:
        from aginfer_sglang.adapter.coding import Coding

        self._coding = Coding()
        if announce.demands().codec in (
            CODEC_BITS if not hasattr(self._coding, "gain") else ("auto", "exact", *CODEC_BITS)
        ):
            self._coding.seams.attach()
        built = build(**given)
        announce.check_demands(Support(), self._coding.why_none)
        return built


def _lack_of(*lists: dict[str, str]) -> str | None:
    lost = [name for each in lists for name in names.missing(each)]
    return f"this SGLang lacks {', '.join(lost)}" if lost else None
