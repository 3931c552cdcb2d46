"""Which contexts own which nodes of the radix tree.

A claim covers the path from the root to its tip, so a node's claims include all of its children's. An owned node
that leaves the tree with a copy on disk stays here as a ghost, until the tree grows over it again.
"""

from collections.abc import Callable

from aginfer_sglang.messages import MAX_CONTEXTS
from aginfer_sglang.rank.nodes import Claim, Node, Tag, lineage


class Ledger:
    def __init__(self, root: Node, page_size: int, split: Callable[[Node, int], Node]) -> None:
        self.root = root
        self._page_size = page_size
        self._split = split
        self._latest: dict[str, Claim] = {}
        self._in_flight: dict[str, Claim] = {}
        self._ghost_tokens: dict[Node, int] = {}
        self._ghost_total = 0

    def claims(self) -> list[Claim]:
        return [*self._latest.values(), *self._in_flight.values()]

    def ends_on_disk(self, context: str) -> bool:
        claim = self._latest.get(context)
        return claim is not None and not claim.tip.tag.in_tree

    def read_tokens(self, context: str | None) -> int:
        """Those that have come back from disk since its latest turn."""
        claim = self._latest.get(context or "")
        return claim.read_tokens if claim else 0

    def follow(self, request_id: str, context: str, tip: Node) -> None:
        """A request in flight now reaches `tip`."""
        claim = self._in_flight.setdefault(request_id, Claim(context, self.root))
        claim.stem = claim.tip
        self.move(claim, tip)

    def settle(self, request_id: str) -> None:
        """The request has left the engine, and its path is its context's latest turn."""
        if claim := self._in_flight.pop(request_id, None):
            self.release(claim.context)
            self._latest[claim.context] = claim
            if len(self._latest) > MAX_CONTEXTS:
                self.release(next(iter(self._latest)))

    def release(self, context: str) -> None:
        if claim := self._latest.pop(context, None):
            self.move(claim, self.root)

    def on_split(self, upper: Node, lower: Node) -> None:
        tag = lower.tag
        upper.tag = Tag(set(tag.claims), tag.on_disk, move=tag.move)
        tag.touch()

    def on_remove(self, node: Node) -> None:
        node.tag.in_tree = False
        node.tag.touch()
        if node.tag.claims and node.tag.on_disk and node.is_text:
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
        """The path through `parent` has grown. Hand the new nodes the owners of whatever ghosts they bring back.

        They may begin above it, since a pool of windows splits a node as it is added.
        """
        pending = [node for node in (*lineage(parent), self.root) if node.tag.ghosts]
        while pending:
            parent = pending.pop()
            for key in [key for key in parent.tag.ghosts if key in parent.children]:
                pending.append(self._revive(parent.tag.ghosts[key], parent.children[key]))

    def _revive(self, ghost: Node, live: Node) -> Node:
        shared = live.shared_tokens(ghost, self._page_size)
        if shared < live.tokens:
            live = self._split(live, shared)
        live.tag.claims |= ghost.tag.claims
        for claim in () if live.in_hbm else ghost.tag.claims:
            claim.read_tokens += shared
        live.tag.on_disk = True
        live.tag.touch()
        self._remove_ghost(ghost)
        if shared < ghost.tokens:
            ghost.drop_head(shared, self._page_size)
            self._add_ghost(ghost, live)
        else:
            live.tag.ghosts |= ghost.tag.ghosts
            for child in ghost.tag.ghosts.values():
                child.parent = live
            for claim in ghost.tag.claims:
                claim.tip = live if claim.tip is ghost else claim.tip
                claim.stem = live if claim.stem is ghost else claim.stem
            live.tag.resumes_on_disk = ghost.tag.resumes_on_disk
            ghost.tag = Tag(in_tree=False)
        return live

    def move(self, claim: Claim, tip: Node) -> None:
        fork = tip
        while fork is not self.root and claim not in fork.tag.claims:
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
        parent.tag.ghosts[node.first_page(self._page_size)] = node
        self._ghost_tokens[node] = node.tokens
        self._ghost_total += node.tokens

    def _remove_ghost(self, node: Node) -> None:
        del node.parent.tag.ghosts[node.first_page(self._page_size)]
        self._ghost_total -= self._ghost_tokens.pop(node)
        node.tag.touch()
