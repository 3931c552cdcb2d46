"""A node of the engine's prefix tree, and what the plugin keeps on it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from aginfer.protocol import Tier


class Node(Protocol):
    parent: Node
    tag: Tag

    @property
    def children(self) -> Mapping[Hashable, Node]: ...

    @property
    def is_root(self) -> bool: ...

    @property
    def tokens(self) -> int: ...

    @property
    def in_hbm(self) -> bool: ...

    @property
    def in_dram(self) -> bool:
        """True from the moment that a copy starts."""

    @property
    def is_landing(self) -> bool:
        """Whether its copy to DRAM is still on the way."""

    @property
    def is_copying(self) -> bool:
        """Whether any transfer is reading or writing it."""

    @property
    def is_pinned(self) -> bool:
        """Whether a request or a copy holds it, or a node below it, in HBM."""

    @property
    def is_text(self) -> bool:
        """Pages that hold an image are keyed by more than their tokens."""

    @property
    def used_at(self) -> float:
        """On a counter that all ranks share."""

    def key_bytes(self) -> bytes:
        """Joined along a path, these are the same wherever the tree splits it."""

    def first_page(self, page_size: int) -> Hashable:
        """Its key among its parent's children."""

    def shared_tokens(self, sibling: Node, page_size: int) -> int: ...

    def drop_head(self, tokens: int, page_size: int) -> None:
        """For a node that has left the tree."""


@dataclass(eq=False, slots=True)
class Claim:
    context: str
    tip: Node
    stem: Node | None = None
    """The tip before this one, which for a finished request is the end of its prompt."""
    read_tokens: int = 0
    """Those of its path that have come back from disk."""


@dataclass(eq=False, slots=True)
class Run:
    """Nodes in a row with the same owners and tiers."""

    nodes: list[Node]
    """Leaf first."""
    tokens: int
    tiers: tuple[Tier, ...]
    contexts: tuple[str, ...]
    valid: bool = True
    hash: str = ""

    @property
    def above(self) -> Node:
        return self.nodes[-1].parent


@dataclass(eq=False, slots=True)
class Move:
    """One migration's hold on its nodes."""

    done: bool = False


@dataclass(eq=False, slots=True)
class Tag:
    claims: set[Claim] = field(default_factory=set)
    on_disk: bool = False
    resumes_on_disk: bool = False
    """Whether the window or state that ends here went to disk too."""
    in_tree: bool = True
    ghosts: dict[Hashable, Node] = field(default_factory=dict)
    move: Move | None = None
    run: Run | None = None
    prefix_hash: Any = None

    @property
    def is_moving(self) -> bool:
        return self.move is not None and not self.move.done

    def touch(self) -> None:
        """Note that the node's owners, tiers or extent changed."""
        if self.run is not None:
            self.run.valid = False


def lineage(node: Node) -> Iterator[Node]:
    """The node and its ancestors, without the root."""
    while not node.is_root:
        yield node
        node = node.parent


def span(last: Node, tokens: int) -> list[Node]:
    """The nodes that hold the `tokens` ending with `last`, leaf first. A split keeps the last node's identity."""
    nodes = []
    for node in lineage(last):
        if tokens <= 0:
            break
        nodes.append(node)
        tokens -= node.tokens
    return nodes
