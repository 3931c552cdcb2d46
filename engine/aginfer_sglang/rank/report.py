"""A rank's tiers and units, as the protocol has them."""

from aginfer.protocol import Tier, TierUsage, Unit
from aginfer_sglang.rank.ledger import Ledger
from aginfer_sglang.rank.nodes import Run
from aginfer_sglang.rank.runs import name_of, owned_runs
from aginfer_sglang.rank.tiers import Tiers


def describe(ledger: Ledger, tiers: Tiers, *, with_units: bool = True) -> tuple[dict[Tier, TierUsage], list[Unit]]:
    """Without units this only adds up sizes, and hashes no tokens."""
    runs = owned_runs(ledger)
    in_disk_io = {node.tag.run for node in tiers.nodes_in_disk_io()}
    units = []
    owned = {"hbm": 0, "dram": 0, "disk": 0}
    pinned_hbm = busy_dram = 0
    for run in runs:
        pinned = _pinned_tokens(run)
        busy = run in in_disk_io or run.nodes[0].tag.is_moving
        if with_units:
            parent, locked = run.above.tag.run, busy or pinned > 0
            units.append(
                Unit(name_of(run), name_of(parent) if parent else None, run.tokens, run.tiers, run.contexts, locked)
            )
        for tier in run.tiers:
            owned[tier] += run.tokens
        pinned_hbm += pinned if "hbm" in run.tiers else 0
        busy_dram += run.tokens if busy and "dram" in run.tiers else 0

    used_hbm, evictable = tiers.hbm_capacity_tokens - tiers.free_hbm_tokens, tiers.evictable_hbm_tokens
    used_dram = tiers.dram_capacity_tokens - tiers.free_dram_tokens
    usage: dict[Tier, TierUsage] = {
        "hbm": TierUsage(
            tiers.hbm_capacity_tokens, used_hbm, used_hbm - evictable, evictable - (owned["hbm"] - pinned_hbm)
        ),
        "dram": TierUsage(tiers.dram_capacity_tokens, used_dram, busy_dram, used_dram - owned["dram"]),
    }
    if tiers.has_disk:
        used_disk = max(tiers.used_disk_tokens, owned["disk"])
        usage["disk"] = TierUsage(tiers.disk_capacity_tokens, used_disk, 0, used_disk - owned["disk"])
    return usage, units


def _pinned_tokens(run: Run) -> int:
    """A lock covers a prefix, so the two ends of a run usually settle it."""
    if not run.nodes[-1].is_pinned:
        return 0
    if run.nodes[0].is_pinned:
        return run.tokens
    return sum(node.tokens for node in run.nodes if node.is_pinned)
