"""Moving KV down ahead of need, so that no eviction has to copy or drop it, and up for held turns."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from aginfer.protocol import Migration, RankState, Tier, Unit
from aginfer.scheduler.programs import Context, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import in_memory

IN_ENGINE_VALUE = 2e6
"""The least that a context with a turn in the engine is worth."""
NEXT_VALUE = 1e6
"""The least for one whose held turn enters as soon as the engine can take it."""
_OWNED_DISK_SHARE = 0.97
"""The rest is for pages that have lost their owners, which the store evicts as they grow old."""


@dataclass(kw_only=True)
class Departures:
    """Contexts, by their ids."""

    written: set[str] = field(default_factory=set)
    """These may go from DRAM to disk."""
    dropped: set[str] = field(default_factory=set)
    """These give up DRAM now, so that others can be read."""
    expected: set[str] = field(default_factory=set)
    """The working set, which keeps what it has on disk."""


def plan_migrations(
    rank: RankState,
    context_values: Mapping[Context, float],
    departures: Departures,
    reading: Iterable[Turn],
    settings: PolicySettings,
) -> list[Migration]:
    hbm, dram, thresholds = rank.tiers["hbm"], rank.tiers["dram"], settings.thresholds
    # A second copy of what is in HBM gives way to anything, so it counts as room.
    only_in_dram = [unit for unit in rank.units if "dram" in unit.tiers and "hbm" not in unit.tiers]
    only_on_disk = [unit for unit in rank.units if not in_memory(unit)]
    dram_tokens = _tokens(only_in_dram) + _tokens(unit for unit in only_on_disk if unit.locked)
    values = {context.id: value for context, value in context_values.items()}
    spillable = departures.written
    is_rationed = rank.disk_allowance_tokens is not None
    plan: list[Migration] = []

    def move(unit: Unit, add: tuple[Tier, ...], remove: tuple[Tier, ...]) -> None:
        plan.append(Migration(rank=rank.rank, hash=unit.hash, tokens=unit.tokens, add_tiers=add, remove_tiers=remove))

    def value(unit: Unit) -> float:
        return max(values.get(context_id, 0.0) for context_id in unit.contexts)

    def can_spill(unit: Unit) -> bool:
        return all(context_id in spillable or not (is_rationed or context_id in values) for context_id in unit.contexts)

    def is_dropped(unit: Unit) -> bool:
        return departures.dropped.issuperset(unit.contexts)

    # First, so that the reads find the room.
    for unit in _least_valuable(only_in_dram, value, is_dropped, math.inf, math.inf) if departures.dropped else ():
        move(unit, (), ("dram",))
        dram_tokens -= unit.tokens

    for path in _paths_to_read(only_on_disk, [turn.context.id for turn in reading]):
        # One that does not fit yet still counts, and so has room made for it.
        dram_tokens += _tokens(path)
        if dram_tokens <= dram.capacity_tokens:
            move(path[-1], ("dram",), ())

    # A read locks the unit above it too.
    anchors = {unit.parent for unit in only_on_disk if unit.locked}
    writing = [unit for unit in only_in_dram if unit.locked and unit.hash not in anchors]
    if spillable and (disk := rank.tiers.get("disk")):
        # Until the disk's pace is known, one unit goes at a time.
        backlog_tokens = settings.disk_lead_s / rank.disk_write_token_s if rank.disk_write_token_s else 1
        excess = dram_tokens - settings.dram_share * dram.capacity_tokens - _tokens(filter(can_spill, writing))
        excess = min(excess, backlog_tokens - _tokens(writing))
        leaving = list(_least_valuable(only_in_dram, value, can_spill, excess, disk.capacity_tokens))
        erased, written = _room_on_disk(rank, writing, leaving, value, departures.expected)
        for unit in erased:
            move(unit, (), ("disk",))
        for unit in written:
            move(unit, ("disk",), ("dram",))

    # When nothing can be written, room for a read is made as an eviction would make it.
    if "disk" in rank.tiers and not plan and not writing:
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


def _room_on_disk(
    rank: RankState, writing: list[Unit], leaving: list[Unit], value: Callable[[Unit], float], expected: set[str]
) -> tuple[list[Unit], list[Unit]]:
    """What to erase, and those of `leaving` that then fit.

    Left to itself a full disk loses its oldest pages, which are those of the turns that have waited longest.
    """
    taken_tokens = _tokens(unit for unit in rank.units if "disk" in unit.tiers)
    taken_tokens += _tokens(unit for unit in writing if "disk" not in unit.tiers)
    free_tokens = _OWNED_DISK_SHARE * rank.tiers["disk"].capacity_tokens - taken_tokens
    victims = _first_to_erase(rank.units, {unit.hash for unit in (*writing, *leaving)}, value, expected)
    erased: list[Unit] = []
    for count, unit in enumerate(leaving):
        free_tokens -= 0 if "disk" in unit.tiers else unit.tokens
        while free_tokens < 0:
            victim = next(victims, None)
            if victim is None or (not in_memory(victim) and value(victim) >= value(unit)):
                return erased, leaving[:count]
            free_tokens += victim.tokens
            erased.append(victim)
    return erased, leaving


def _first_to_erase(
    units: list[Unit], staying: set[str], value: Callable[[Unit], float], expected: set[str]
) -> Iterator[Unit]:
    """Second copies, from those that will stay longest in memory, and then the least valuable of the unexpected."""

    def can_go(unit: Unit) -> bool:
        is_needed = not in_memory(unit) and (unit.locked or not expected.isdisjoint(unit.contexts))
        return not is_needed and unit.hash not in staying

    on_disk = [unit for unit in units if "disk" in unit.tiers]
    children = Counter(unit.parent for unit in on_disk)
    for unit in sorted(on_disk[::-1], key=lambda unit: (0, -value(unit)) if in_memory(unit) else (1, value(unit))):
        # A path is read from its start, so a unit goes only after all that lie below it.
        if not children[unit.hash] and can_go(unit):
            children[unit.parent] -= 1
            yield unit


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
