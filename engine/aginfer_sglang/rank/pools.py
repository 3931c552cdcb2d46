"""Pools that hold something only where a turn can resume: a window of tokens, or a recurrent state.

Other pools (attention, latents, a draft model's) hold every token, so they move and count as one. Here a path needs
a tail at the few places where its next turn may start, and every other tail on it is spare.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from aginfer.rules import Worth
from aginfer_sglang.rank.ledger import Ledger
from aginfer_sglang.rank.nodes import Node, lineage
from aginfer_sglang.rank.runs import owned_runs


class TailPool(Protocol):
    def tail(self, end: Node, *, with_slack: bool = False) -> list[Node]:
        """The nodes whose part of this pool a turn needs, to resume at `end` or, with slack, a few tokens off."""

    def slots(self, node: Node) -> int:
        """What the node's part costs."""

    def in_hbm(self, node: Node) -> bool: ...

    def in_dram(self, node: Node) -> bool: ...

    @property
    def cache_slots(self) -> int:
        """Of both tiers, without those that running requests have to themselves."""


def is_whole(pool: TailPool, end: Node) -> bool:
    return all(pool.in_hbm(node) or pool.in_dram(node) for node in pool.tail(end))


def needed(pool: TailPool, ledger: Ledger) -> Iterator[tuple[Node, Node]]:
    """Each node of each tail that a context needs, paired with the node that ends that tail.

    A turn resumes at the end of a unit or, if its client rewrites the reply, at the end of the prompt before it.
    """
    ends = [run.nodes[0] for run in owned_runs(ledger)]
    ends += [claim.stem for claim in ledger.claims() if claim.stem and claim in claim.stem.tag.claims]
    return ((node, end) for end in ends for node in pool.tail(end, with_slack=True))


def ranked(pool: TailPool, ledger: Ledger, worth_of: Callable[[Node], Worth]) -> dict[Node, Worth]:
    """The needed nodes, the first to evict first."""
    worths: dict[Node, Worth] = {}
    for node, end in needed(pool, ledger):
        worth = worth_of(end)
        worths[node] = max(worth, worths.get(node, worth))
    return dict(sorted(worths.items(), key=lambda item: (item[1], item[0].used_at)))


def release_unusable(pools: Sequence[TailPool], ledger: Ledger) -> None:
    """Cut each claim back to where a request could resume. The KV past that is unowned, and so goes first."""

    def resumes(node: Node) -> bool:
        return all(is_whole(pool, node) for pool in pools) if node.tag.in_tree else node.tag.resumes_on_disk

    for claim in ledger.claims() if pools else ():
        if not claim.tip.is_root and not resumes(claim.tip):
            ledger.move(claim, next(filter(resumes, lineage(claim.tip)), ledger.root))


def max_contexts(pools: Sequence[TailPool], ledger: Ledger) -> int | None:
    """How many could keep their tails, if each needs as many slots as those in memory do on average."""
    contexts = sum(claim.tip.tag.in_tree and not claim.tip.is_root for claim in ledger.claims())
    limits = []
    for pool in pools:
        kept = {node for node, _ in needed(pool, ledger) if pool.in_hbm(node) or pool.in_dram(node)}
        if slots := sum(map(pool.slots, kept)):
            limits.append(pool.cache_slots * max(1, contexts) // slots)
    return min(limits, default=None)
