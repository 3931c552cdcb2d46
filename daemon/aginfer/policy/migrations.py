"""Moving KV down ahead of need, so that no request waits for an eviction's copy, and up for held turns."""

from collections import Counter
from collections.abc import Callable, Iterator

from aginfer.policy.ranking import HELD_VALUE, IN_ENGINE_VALUE, Ranking
from aginfer.policy.view import in_memory
from aginfer.protocol import Migration, RankState, Thresholds, Tier, Unit


def plan_migrations(rank: RankState, ranking: Ranking, thresholds: Thresholds) -> list[Migration]:
    hbm, dram, disk = rank.tiers["hbm"], rank.tiers["dram"], rank.tiers.get("disk")
    # A second copy of what is in HBM gives way to anything, so it counts as room.
    only_in_dram = sum(unit.tokens for unit in rank.units if "dram" in unit.tiers and "hbm" not in unit.tiers)
    dram_room = dram.capacity_tokens - only_in_dram
    plan: list[Migration] = []

    def move(unit: Unit, add: tuple[Tier, ...], remove: tuple[Tier, ...]) -> None:
        plan.append(Migration(rank=rank.rank, hash=unit.hash, tokens=unit.tokens, add_tiers=add, remove_tiers=remove))

    def value(unit: Unit) -> float:
        return max(ranking.values.get(program, 0.0) for program in unit.programs)

    if disk and only_in_dram > thresholds.theta_hi * dram.capacity_tokens:
        # A program on disk is cold, so only those go that the gate has already written off.
        def can_go(unit: Unit) -> bool:
            return "hbm" not in unit.tiers and ranking.yielding.issuperset(unit.programs)

        excess = only_in_dram - thresholds.theta_lo * dram.capacity_tokens
        room = disk.capacity_tokens - sum(unit.tokens for unit in rank.units if not in_memory(unit))
        for unit in _least_valuable([unit for unit in rank.units if in_memory(unit)], value, can_go, excess, room):
            move(unit, ("disk",), ("dram",))

    if hbm.pressure > thresholds.theta_hi:
        excess = hbm.live_tokens - thresholds.theta_lo * hbm.capacity_tokens
        in_hbm = [unit for unit in rank.units if "hbm" in unit.tiers]
        for unit in _least_valuable(in_hbm, value, lambda unit: value(unit) < IN_ENGINE_VALUE, excess, dram_room):
            move(unit, ("dram",), ("hbm",))
            dram_room -= unit.tokens

    # Units come parents first, and a read starts at the tree, so a deeper unit follows in a later plan.
    on_disk = {unit.hash: unit for unit in rank.units if not in_memory(unit)}
    for unit in on_disk.values():
        if unit.parent not in on_disk and not unit.locked and value(unit) == HELD_VALUE and unit.tokens <= dram_room:
            move(unit, ("dram",), ())
            dram_room -= unit.tokens
    return plan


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
