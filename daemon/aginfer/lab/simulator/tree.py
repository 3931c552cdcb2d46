"""The radix tree's shape. A node is as long as branching allows, so work goes by paths and not by blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from aginfer.lab.simulator.request import BlockPrompt


@dataclass(eq=False, slots=True)
class Node:
    """Tokens `start` to `end` of `prompt`. The counts are of prefixes of them: doubled <= in_hbm <= cached."""

    id: int
    parent: Node | None = None
    prompt: BlockPrompt | None = None
    start: int = 0
    end: int = 0
    cached: int = 0
    in_hbm: int = 0
    doubled: int = 0
    """In both HBM and DRAM."""
    used_at: int = 0
    stored: int = 0
    """On disk."""
    stored_at: int = 0
    requests: int = 0
    """Those whose path includes it: in the engine, queued or not, and to the disk."""
    locks: int = 0
    contexts: tuple[str, ...] = ()
    children: dict[int, Node] = field(default_factory=dict)

    @property
    def key(self) -> int:
        return self.prompt.block_at(self.start) if self.prompt else -self.id

    @property
    def kept(self) -> int:
        """In any tier."""
        return max(self.cached, self.stored)

    def add_requests(self, count: int) -> None:
        for node in self.lineage():
            node.requests += count

    def lineage(self) -> Iterator[Node]:
        """The node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def path(self) -> list[Node]:
        return list(self.lineage())[::-1]


class Tree:
    def __init__(self) -> None:
        self._ids = count()
        self.root = Node(next(self._ids))
        self.nodes: dict[Node, None] = {}

    def insert(self, prompt: BlockPrompt, context: str) -> Node:
        """The last node of the prompt's path, which is made if need be. Splits and merges keep its identity."""
        node, end = self.root, prompt.reusable_tokens
        while node.end < end:
            child = node.children.get(prompt.block_at(node.end))
            if child is not None and child.prompt is not None:
                shared = min(prompt.repeats(child.prompt), end)
                node = self._split(child, shared) if shared < child.end else child
            elif node.parent and not node.children and not node.requests and node.contexts in ((), (context,)):
                node.prompt, node.end = prompt, end
            else:
                node = self._add(Node(next(self._ids), node, prompt, node.end, end))
        return node

    def add_scrap(self) -> Node:
        """A leaf that no prompt will match."""
        return self._add(Node(next(self._ids), self.root))

    def tidy(self, node: Node) -> None:
        """Drop the node and its ancestors while nothing needs them, then undo a split that has lost its reason."""
        if node not in self.nodes:
            return
        while node.parent and not (node.kept or node.requests or node.children or node.contexts):
            del node.parent.children[node.key], self.nodes[node]
            node = node.parent
        if node.parent and len(node.children) == 1:
            [child] = node.children.values()
            has_gap = child.stored and node.stored < node.end - node.start
            if (child.requests, child.contexts) == (node.requests, node.contexts) and not has_gap:
                child.parent, child.start, child.used_at = node.parent, node.start, node.used_at
                child.cached += node.cached
                child.in_hbm += node.in_hbm
                child.doubled += node.doubled
                child.stored += node.stored
                child.stored_at = max(child.stored_at, node.stored_at)
                del self.nodes[node]
                self._add(child)

    def _add(self, node: Node) -> Node:
        assert node.parent is not None
        node.parent.children[node.key] = node
        self.nodes[node] = None
        return node

    def _split(self, lower: Node, at: int) -> Node:
        size = at - lower.start
        upper = Node(next(self._ids), lower.parent, lower.prompt, lower.start, at)
        upper.used_at, upper.stored_at, upper.contexts = lower.used_at, lower.stored_at, lower.contexts
        upper.requests, upper.locks = lower.requests, lower.locks
        upper.cached, lower.cached = _divide(lower.cached, size)
        upper.in_hbm, lower.in_hbm = _divide(lower.in_hbm, size)
        upper.doubled, lower.doubled = _divide(lower.doubled, size)
        upper.stored, lower.stored = _divide(lower.stored, size)
        lower.parent, lower.start = self._add(upper), at
        self._add(lower)
        return upper


def _divide(tokens: int, first_tokens: int) -> tuple[int, int]:
    return min(tokens, first_tokens), max(0, tokens - first_tokens)
