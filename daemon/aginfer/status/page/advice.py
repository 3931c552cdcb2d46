"""The next step, when there is one. It goes by the last five minutes, so that it does not come and go."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from aginfer.scheduler.gate import Obstacle
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.model import Program
from aginfer.scheduler.view import EngineView
from aginfer.status.page.figures import DAY_S, HEAVY_WEAR_BYTES_PER_DAY, is_wear_limit_reached, rebuild_share
from aginfer.status.page.listing import Census
from aginfer.status.page.memory import usage_by_tier
from aginfer.status.page.names import readable_name
from aginfer.status.page.notice import Notice, counted
from aginfer.telemetry.history import Tally

_Limit = Literal["memory", "gpu", "disk", "cap"]
_LIMITS: dict[Obstacle, _Limit] = {
    "no_room": "memory",
    "swap_budget": "memory",
    "hbm_locked": "gpu",
    "prefill_backlog": "gpu",
    "engine_full": "gpu",
    "disk_read": "disk",
    "class_cap": "cap",
}
"""The other obstacles say only that someone else goes first."""
_COSTLY_SHARE = 0.1
"""Of turns that are late, or of GPU time that goes to rebuilds."""
_FULL_SHARE = 0.9
_WEAR_SAMPLE_S = 240
"""A shorter burst says little about a day."""

_CODEC = Notice(
    "Use a KV codec",
    "`--kv-codec q6` lets DRAM and the disk hold 2.5 times as much, at a small loss. Over FP8 KV, use `q4`.",
)
_ADD_DISK = Notice("Add a disk tier", "With `--disk-gb` on a fast local drive, KV is read back and not rebuilt.")
_LARGER_DISK = Notice("Give the disk tier more room", "It is full, so KV is dropped and rebuilt. Raise `--disk-gb`.")
_MORE_WEAR = Notice(
    "Allow the disk more writes",
    "It has written all that `--disk-write-gb-per-day` allows, so KV is rebuilt. Raise that, if the drive can take it.",
)
_MORE_DRAM = Notice(
    "Give the cache more DRAM", "Memory is the limit. Raise SGLang's `--hicache-size`, or add a replica."
)
_LARGER_CACHE = Notice(
    "Give the engine a larger cache",
    "Memory is the limit. Try FP8 KV or a host tier. At the `managed` level, a codec and a disk tier would help too.",
)
_BY_LIMIT: dict[_Limit, Notice] = {
    "gpu": Notice(
        "Add a replica, or run fewer agents", "Turns wait for the GPU itself. A larger cache would not help."
    ),
    "disk": Notice("Use a faster disk", "Turns wait for their KV to be read."),
    "cap": Notice("Raise `max_running`", "Turns wait because their class is at its cap in the classes file."),
}


def next_steps(loop: ControlLoop, recent: Tally, census: Census) -> list[Notice]:
    if (view := loop.last_view) is None:
        return []
    return [*_for_clients(census), *_for_capacity(loop, view, recent), *_for_wear(view, recent)]


def _for_clients(census: Census) -> Iterator[Notice]:
    if census.rewriting:
        detail = f"Turn after turn, the start of the prompt changes in {_some(census.rewriting)}, so nothing is reused."
        yield Notice(
            "Fix a client that breaks its own prefix", f"{detail} Move whatever varies, such as the time, to the end."
        )
    if census.unreused:
        detail = f"The turns of {_some(census.unreused)} only append, yet the engine finds little of them cached."
        yield Notice("Check the chat template", f"{detail} It may rewrite earlier turns, as by dropping old reasoning.")


def _some(programs: list[Program]) -> str:
    name = readable_name(min(programs, key=lambda program: program.number).id).replace("`", "'")
    return f"`{name}` and {counted(len(programs) - 1, 'other program')}" if programs[1:] else f"`{name}`"


def _for_capacity(loop: ControlLoop, view: EngineView, recent: Tally) -> Iterator[Notice]:
    is_rebuilding = rebuild_share(recent, view) > _COSTLY_SHARE
    if loop.mode == "observe":
        if is_rebuilding:
            detail = "Agents evict one another's KV. `PUT /aginfer/mode` with `active` lets the gate limit that."
            yield Notice("Start scheduling", detail)
        return
    is_late = any(waits.late_turns > _COSTLY_SHARE * waits.turns for waits in recent.waits.values())
    if not (is_rebuilding or is_late or max(recent.load or 0, loop.load().ratio) > 1):
        return
    held_s: dict[_Limit, float] = defaultdict(float)
    for obstacle in recent.held_s.keys() & _LIMITS.keys():
        held_s[_LIMITS[obstacle]] += recent.held_s[obstacle]
    limit = max(held_s, key=held_s.__getitem__, default=None)
    if limit == "memory" or is_rebuilding:
        yield from _for_memory(view)
    elif limit:
        yield _BY_LIMIT[limit]
    is_for_want_of_bytes = is_rebuilding or limit in ("memory", "disk")
    if is_for_want_of_bytes and view.state.support.level == "managed" and view.state.codec == "none":
        yield _CODEC


def _for_memory(view: EngineView) -> Iterator[Notice]:
    if view.state.support.level != "managed":
        yield _LARGER_CACHE
    elif (disk := usage_by_tier(view).get("disk")) is None:
        yield _ADD_DISK
    elif is_wear_limit_reached(view):
        yield _MORE_WEAR
    else:
        yield _LARGER_DISK if disk.used_tokens > _FULL_SHARE * disk.capacity_tokens else _MORE_DRAM


def _for_wear(view: EngineView, recent: Tally) -> Iterator[Notice]:
    day_bytes = recent.per_s("disk_written_bytes") * DAY_S
    is_limited = any(rank.disk_allowance_tokens is not None for rank in view.state.ranks)
    if day_bytes > HEAVY_WEAR_BYTES_PER_DAY and recent.seconds > _WEAR_SAMPLE_S and not is_limited:
        detail = f"At this pace it writes {day_bytes / 1e12:.1f} TB a day."
        yield Notice("Limit the disk's wear", f"{detail} Set `--disk-write-gb-per-day` to the drive's rating.")
