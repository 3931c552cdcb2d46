"""Which programs own which nodes of the radix tree.

A claim covers the path from the root to its tip, so a node's claims include all of its children's. An owned node
that leaves the tree with a copy on disk stays here as a ghost, until the tree grows over it again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aginfer_sglang.rank.mover import Job
    from aginfer_sglang.rank.runs import Run

Node = Any
"""SGLang's UnifiedTreeNode, with a `tag`."""

MAX_PROGRAMS = 20_000
"""Past this the longest-idle program is released, so that memory is bounded even with no daemon to end them."""


@dataclass(eq=False, slots=True)
class Claim:
    program: str
    tip: Node
    stem: Node | None = None
    """The tip before this one, which for a finished request is the end of its prompt."""


@dataclass(eq=False, slots=True)
class Tag:
    claims: set[Claim] = field(default_factory=set)
    on_disk: bool = False
    in_tree: bool = True
    ghosts: dict[Hashable, Node] = field(default_factory=dict)
    job: Job | None = None
    run: Run | None = None
    prefix_hash: Any = None

    def touch(self) -> None:
        """Note that the node's owners, tiers or extent changed."""
        if self.run is not None:
            self.run.valid = False


def lineage(node: Node) -> Iterator[Node]:
    """The node and its ancestors, without the root."""
    while node.parent is not None:
        yield node
        node = node.parent


def span(last: Node, tokens: int) -> list[Node]:
    """The nodes that hold the `tokens` ending with `last`, leaf first. A split keeps the last node's identity."""
    nodes = []
    for node in lineage(last):
        if tokens <= 0:
            break
        nodes.append(node)
        tokens -= len(node.key)
    return nodes


class Ledger:
    def __init__(self, root: Node, page_size: int, split: Callable[[Node, int], Node]) -> None:
        self._root = root
        self._page_size = page_size
        self._split = split
        self._latest: dict[str, Claim] = {}
        self._in_flight: dict[str, Claim] = {}
        self._ghost_tokens: dict[Node, int] = {}
        self._ghost_total = 0

    def claims(self) -> list[Claim]:
        return [*self._latest.values(), *self._in_flight.values()]

    def ends_on_disk(self, program: str) -> bool:
        claim = self._latest.get(program)
        return claim is not None and not claim.tip.tag.in_tree

    def follow(self, request_id: str, program: str, tip: Node) -> None:
        """A request in flight now reaches `tip`."""
        claim = self._in_flight.setdefault(request_id, Claim(program, self._root))
        claim.stem = claim.tip
        self.move(claim, tip)

    def settle(self, request_id: str) -> None:
        """The request has left the engine, and its path is its program's latest turn."""
        if claim := self._in_flight.pop(request_id, None):
            self.release(claim.program)
            self._latest[claim.program] = claim
            if len(self._latest) > MAX_PROGRAMS:
                self.release(next(iter(self._latest)))

    def release(self, program: str) -> None:
        if claim := self._latest.pop(program, None):
            self.move(claim, self._root)

    def on_split(self, upper: Node, lower: Node) -> None:
        tag = lower.tag
        upper.tag = Tag(set(tag.claims), tag.on_disk, job=tag.job)
        tag.touch()

    def on_remove(self, node: Node) -> None:
        node.tag.in_tree = False
        node.tag.touch()
        # Pages that hold an image are keyed by more than their tokens, which is all that a ghost keeps.
        if node.tag.claims and node.tag.on_disk and not node.key.media_identity.boundaries:
            self._add_ghost(node, node.parent)
        else:
            self.forget(node)

    def forget(self, node: Node) -> None:
        """The node is in no tier, so every path through it ends above it."""
        for claim in list(node.tag.claims):
            self.move(claim, node.parent)

    def trim_ghosts(self, max_tokens: int) -> None:
        """Forget the oldest ghosts that the disk cannot still be holding."""
        while self._ghost_total > max_tokens:
            self.forget(next(iter(self._ghost_tokens)))

    def on_grow(self, parent: Node) -> None:
        """`parent` has a new child. Hand it the owners of whatever ghosts it brings back."""
        pending = [parent]
        while pending:
            parent = pending.pop()
            for key in [key for key in parent.tag.ghosts if key in parent.children]:
                pending.append(self._revive(parent.tag.ghosts[key], parent.children[key]))

    def _revive(self, ghost: Node, live: Node) -> Node:
        shared = live.key.match(ghost.key, page_size=self._page_size)
        if shared < len(live.key):
            live = self._split(live, shared)
        live.tag.claims |= ghost.tag.claims
        live.tag.on_disk = True
        live.tag.touch()
        self._remove_ghost(ghost)
        if shared < len(ghost.key):
            ghost.key = ghost.key[shared:]
            ghost.hash_value = ghost.hash_value[shared // self._page_size :]
            self._add_ghost(ghost, live)
        else:
            live.tag.ghosts |= ghost.tag.ghosts
            for child in ghost.tag.ghosts.values():
                child.parent = live
            for claim in ghost.tag.claims:
                if claim.tip is ghost:
                    claim.tip = live
            ghost.tag = Tag(in_tree=False)
        return live

    def move(self, claim: Claim, tip: Node) -> None:
        fork = tip
        while fork is not self._root and claim not in fork.tag.claims:
            fork.tag.claims.add(claim)
            fork.tag.touch()
            fork = fork.parent
        node = claim.tip
        while node is not fork:
            node.tag.claims.remove(claim)
            node.tag.touch()
            if not node.tag.claims and node in self._ghost_tokens:
                self._remove_ghost(node)
            node = node.parent
        claim.tip = tip

    def _add_ghost(self, node: Node, parent: Node) -> None:
        node.parent = parent
        parent.tag.ghosts[node.key.child_key(self._page_size)] = node
        self._ghost_tokens[node] = len(node.key)
        self._ghost_total += len(node.key)

    def _remove_ghost(self, node: Node) -> None:
        del node.parent.tag.ghosts[node.key.child_key(self._page_size)]
        self._ghost_total -= self._ghost_tokens.pop(node)
        node.tag.touch()
