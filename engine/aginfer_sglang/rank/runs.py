"""Owned nodes, grouped into the runs that the protocol calls units.

A run is kept until one of its nodes changes, so a report costs a step a unit and not a step a turn.
"""

import functools
import hashlib
from dataclasses import dataclass
from itertools import product, takewhile

from aginfer.protocol import Tier
from aginfer_sglang.rank.ledger import Ledger, Node, lineage

_ALL: tuple[Tier, ...] = ("hbm", "dram", "disk")
_TIERS = {
    flags: tuple(tier for tier, present in zip(_ALL, flags, strict=True) if present)
    for flags in product((False, True), repeat=len(_ALL))
}


@dataclass(eq=False)
class Run:
    nodes: list[Node]  # leaf first
    tokens: int
    tiers: tuple[Tier, ...]
    programs: tuple[str, ...]
    valid: bool = True

    @functools.cached_property
    def hash(self) -> str:
        return _name(self.nodes[0])

    @property
    def above(self) -> Node:
        return self.nodes[-1].parent


def tiers_of(node: Node) -> tuple[Tier, ...]:
    if not node.tag.in_tree:
        return _TIERS[False, False, node.tag.on_disk]
    return _TIERS[not node.evicted, node.backuped and node.write_through_pending_id is None, node.tag.on_disk]


def owned_runs(ledger: Ledger) -> list[Run]:
    """Every run, parents first."""
    seen: set[Node] = set()
    runs: list[Run] = []
    for claim in ledger.claims():
        node, chain = claim.tip, []
        while node.parent is not None and node not in seen:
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

    run: Run | None = last.tag.run
    if run is not None and run.valid and run.nodes[0] is last and not alike(run.above):
        return run
    nodes = list(takewhile(alike, lineage(last)))
    programs = tuple(sorted({claim.program for claim in last.tag.claims}))
    run = Run(nodes, sum(len(node.key) for node in nodes), tiers, programs)
    for node in nodes:
        node.tag.touch()
        node.tag.run = run
    return run


def _name(last: Node) -> str:
    """A hash of the prefix that ends with `last`, wherever the tree happens to split it."""
    for node in reversed(list(takewhile(lambda node: node.tag.prefix_hash is None, lineage(last)))):
        if node.parent.parent is None:
            digest = hashlib.sha256(repr((node.key.extra_key, node.key.cache_salt)).encode())
        else:
            digest = node.parent.tag.prefix_hash.copy()
        digest.update(node.key.raw_token_ids())
        node.tag.prefix_hash = digest
    return str(last.tag.prefix_hash.hexdigest()[:24])
