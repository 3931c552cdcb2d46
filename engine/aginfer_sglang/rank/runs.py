"""Owned nodes, grouped into the runs that the protocol calls units.

A run is kept until one of its nodes changes, so a report costs a step a unit and not a step a turn.
"""

import hashlib
from itertools import product, takewhile

from aginfer.protocol import Tier
from aginfer_sglang.rank.ledger import Ledger
from aginfer_sglang.rank.nodes import Node, Run, lineage

_ALL: tuple[Tier, ...] = ("hbm", "dram", "disk")
_TIERS = {
    flags: tuple(tier for tier, present in zip(_ALL, flags, strict=True) if present)
    for flags in product((False, True), repeat=len(_ALL))
}


def tiers_of(node: Node) -> tuple[Tier, ...]:
    if not node.tag.in_tree:
        return _TIERS[False, False, node.tag.on_disk]
    return _TIERS[node.in_hbm, node.in_dram and not node.is_landing, node.tag.on_disk]


def owned_runs(ledger: Ledger) -> list[Run]:
    """Every run, parents first."""
    seen: set[Node] = set()
    runs: list[Run] = []
    for claim in ledger.claims():
        node, chain = claim.tip, []
        while not node.is_root and node not in seen:
            seen.add(node)
            chain.append(_run_ending_at(node))
            node = chain[-1].above
        runs += reversed(chain)
    return runs


def _run_ending_at(last: Node) -> Run:
    # A node's claims include its children's, so along a path equal counts mean equal sets.
    claims, tiers = len(last.tag.claims), tiers_of(last)

    def alike(node: Node) -> bool:
        return len(node.tag.claims) == claims and tiers_of(node) == tiers

    run = last.tag.run
    if run is not None and run.valid and run.nodes[0] is last and not alike(run.above):
        return run
    nodes = list(takewhile(alike, lineage(last)))
    contexts = tuple(sorted({claim.context for claim in last.tag.claims}))
    run = Run(nodes, sum(node.tokens for node in nodes), tiers, contexts)
    for node in nodes:
        node.tag.touch()
        node.tag.run = run
    return run


def name_of(run: Run) -> str:
    """A hash of the prefix that the run ends, wherever the tree happens to split it."""
    if not run.hash:
        for node in reversed(list(takewhile(lambda node: node.tag.prefix_hash is None, lineage(run.nodes[0])))):
            node.tag.prefix_hash = hashlib.sha256() if node.parent.is_root else node.parent.tag.prefix_hash.copy()
            node.tag.prefix_hash.update(node.key_bytes())
        run.hash = run.nodes[0].tag.prefix_hash.hexdigest()[:24]
    return run.hash
