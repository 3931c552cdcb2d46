"""What SGLang's resolved options allow: the level, a codec and a disk."""

from typing import Any, NamedTuple

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

from aginfer import levels
from aginfer.protocol import CODEC_BITS, Support
from aginfer_sglang.adapter import announce, pool_kinds
from aginfer_sglang.adapter.capacity.coding import obstacle_in
from aginfer_sglang.codec.layout import Layout, Plane, Uncodable

HOST_TIER = "a host tier"
DISK_TIER = "a disk tier"
PAGES = "pages of many tokens, which a codec needs and which make copies faster"
STATES = "a recurrent state at the end of each prompt"

_EASIEST_TO_CODE = Plane(1, 128, by_channel=False)


class Foresight(NamedTuple):
    support: Support
    no_codec: str | None
    no_disk: str | None
    """Why there can be none, apart from the level."""


def foresee(options: Any) -> Foresight:
    """Before any weights load. The pools that are really built have the last word."""
    view, forgone = resolving_view(options), _forgone(options)
    pools = levels.of_pools(pool_kinds.foreseen(options.resolved_dict(), model_config_of(options)))
    other_store = None
    if view.hicache_storage_backend not in (None, "file"):
        other_store = f"--hicache-storage-backend is {view.hicache_storage_backend}"
    no_codec = pools.reason if pools.level != "managed" else obstacle_in(options) or _why_uncodable(view, forgone)
    return Foresight(with_pools(options, pools), no_codec, other_store or forgone.get(DISK_TIER))


def of_settings(options: Any) -> Support:
    view = resolving_view(options)
    return levels.lowest(
        [levels.of_options({name: getattr(view, name) for name in levels.OPTION_NAMES}), levels.of_variables()]
    )


def with_pools(options: Any, pools: Support) -> Support:
    """The reason goes on to say which of the plugin's defaults were left out, and what that costs."""
    support = levels.lowest([pools, of_settings(options)])
    costs = (f"It does without {feature}, since {cause}" for feature, cause in _forgone(options).items())
    return Support(support.level, ". ".join(filter(None, [support.reason, *costs])))


def _forgone(options: Any) -> dict[str, str]:
    return getattr(options, "_aginfer_forgone", {})


def _why_uncodable(view: Any, forgone: dict[str, str]) -> str | None:
    codec, is_fp8 = announce.demands().codec, "fp8" in view.kv_cache_dtype
    if codec == "exact" and is_fp8:
        return "exact coding would save little on FP8"
    # The exact codec packs four bits of each number, and so needs the pages that `q4` does.
    if bits := CODEC_BITS.get("q4" if codec == "exact" else codec):
        try:
            # The widest type that `auto` may stand for, so that nothing is refused which would work.
            Layout(bits, view.page_size or 64, 1, (_EASIEST_TO_CODE,), 1 if is_fp8 else 4)
        except Uncodable as cause:
            return f"{cause}. With larger pages, {forgone[PAGES]}" if PAGES in forgone else str(cause)
    return None
