"""Moving KV down ahead of need, so that no eviction has to copy or drop it, and up for held turns."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from aginfer.protocol import Migration, RankState, Tier, Unit
from aginfer.scheduler.programs import Context, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import in_memory

IN_ENGINE_VALUE = 2e6
"""The least that a context with a turn in the engine is worth."""
NEXT_VALUE = 1e6
"""The least for one whose held turn enters as soon as the engine can take it."""


def plan_migrations(
    rank: RankState,
    context_values: Mapping[Context, float],
    may_spill: Iterable[Context],
    reading: Iterable[Turn],
    settings: PolicySettings,
) -> list[Migration]:
    hbm, dram, thresholds = rank.tiers["hbm"], rank.tiers["dram"], settings.thresholds
    # A second copy of what is in HBM gives way to anything, so it counts as room.
    only_in_dram = [unit for unit in rank.units if "dram" in unit.tiers and "hbm" not in unit.tiers]
    only_on_disk = [unit for unit in rank.units if not in_memory(unit)]
    dram_tokens = _tokens(only_in_dram) + _tokens(unit for unit in only_on_disk if unit.locked)
    values = {context.id: value for context, value in context_values.items()}
    spillable = {context.id for context in may_spill}
    is_rationed = rank.disk_allowance_tokens is not None
    plan: list[Migration] = []

    def move(unit: Unit, add: tuple[Tier, ...], remove: tuple[Tier, ...]) -> None:
        plan.append(Migration(rank=rank.rank, hash=unit.hash, tokens=unit.tokens, add_tiers=add, remove_tiers=remove))

    def value(unit: Unit) -> float:
        return max(values.get(context_id, 0.0) for context_id in unit.contexts)

    def can_spill(unit: Unit) -> bool:
        return all(context_id in spillable or not (is_rationed or context_id in values) for context_id in unit.contexts)

    for path in _paths_to_read(only_on_disk, [turn.context.id for turn in reading]):
        # One that does not fit yet still counts, and so has room made for it.
        dram_tokens += _tokens(path)
        if dram_tokens <= dram.capacity_tokens:
            move(path[-1], ("dram",), ())

    if spillable and (disk := rank.tiers.get("disk")):
        # A read locks the unit above it too.
        anchors = {unit.parent for unit in only_on_disk if unit.locked}
        writing = [unit for unit in only_in_dram if unit.locked and unit.hash not in anchors]
        # Until the disk's pace is known, one unit goes at a time.
        backlog_tokens = settings.disk_lead_s / rank.disk_write_token_s if rank.disk_write_token_s else 1
        excess = dram_tokens - settings.dram_share * dram.capacity_tokens - _tokens(filter(can_spill, writing))
        excess = min(excess, backlog_tokens - _tokens(writing))
        for unit in _least_valuable(only_in_dram, value, can_spill, excess, disk.capacity_tokens):
            move(unit, ("disk",), ("dram",))

    # With nothing left to write with, room for a read is made as an eviction would make it.
    if is_rationed and not plan:
        excess = dram_tokens - _tokens(unit for unit in only_in_dram if unit.locked) - dram.capacity_tokens
        for unit in _least_valuable(only_in_dram, value, lambda unit: value(unit) < NEXT_VALUE, excess, math.inf):
            move(unit, (), ("dram",))

    if hbm.pressure > thresholds.theta_hi:
        excess, room = hbm.live_tokens - thresholds.theta_lo * hbm.capacity_tokens, dram.capacity_tokens - dram_tokens
        in_hbm = [unit for unit in rank.units if "hbm" in unit.tiers]
        for unit in _least_valuable(in_hbm, value, lambda unit: value(unit) < IN_ENGINE_VALUE, excess, room):
            move(unit, ("dram",), ("hbm",))
    return plan


def _tokens(units: Iterable[Unit]) -> int:
    return sum(unit.tokens for unit in units)


def _paths_to_read(only_on_disk: list[Unit], context_ids: list[str]) -> Iterator[list[Unit]]:
    """A read of a path's last unit brings in all of it, so a path is left out if another read will take a part."""
    taken = {unit.hash for unit in only_on_disk if unit.locked}
    paths: dict[str, list[Unit]] = {context_id: [] for context_id in context_ids}
    for unit in only_on_disk:
        for context_id in filter(paths.__contains__, unit.contexts):
            paths[context_id].append(unit)
    for path in paths.values():
        if path and taken.isdisjoint(unit.hash for unit in path):
            taken.update(unit.hash for unit in path)
            yield path


def _least_valuable(
    units: list[Unit], value: Callable[[Unit], float], can_go: Callable[[Unit], bool], excess: float, room: float
) -> Iterator[Unit]:
    """Leaf first, until `excess` tokens have gone or `room` is used up."""
    children = Counter(unit.parent for unit in units)
    # A parent is worth at least as much as its child, and the sort is stable, so the child comes first.
    for unit in sorted(units[::-1], key=value):
        if excess <= 0:
            return
        if not children[unit.hash] and not unit.locked and unit.tokens <= room and can_go(unit):
            children[unit.parent] -= 1
            excess -= unit.tokens
            room -= unit.tokens
            yield unit
