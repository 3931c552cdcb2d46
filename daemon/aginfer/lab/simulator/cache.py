"""HBM and DRAM: what they hold, and what they evict."""

from collections import Counter
from collections.abc import Callable, Iterable

from aginfer.lab.simulator.tree import Node, Tree
from aginfer.rules import UNHINTED, Priority, Worth, worth, writes_behind

_PIECE_TOKENS = 1024
"""SGLang evicts whole nodes, and makes one for each turn or chunk. This stands in for their size."""


class Cache:
    def __init__(self, hbm_tokens: int, dram_tokens: int, *, write_back: bool) -> None:
        self.hbm_tokens = hbm_tokens
        self.dram_tokens = dram_tokens
        self._write_back = write_back
        self.tree = Tree()
        self.priorities: dict[str, Priority] = {}
        self.queued_contexts: set[str] = set()
        self.used_hbm_tokens = 0
        self.used_dram_tokens = 0
        self.locked_tokens = 0
        self.written_back_tokens = 0
        """By evictions, which stall the forward stream while they copy."""
        self.on_backup: Callable[[Node, int], None] | None = None
        """Told when an eviction or `write_through` has copied a node's first tokens to DRAM."""
        self.loading: Counter[Node] = Counter()
        """The tokens that are being loaded from DRAM. Their copies there cannot be reclaimed until they land."""
        self._uses = 0
        self._scrap: Node | None = None

    def cached_tokens(self, tip: Node) -> int:
        node, tokens = tip, 0
        while node.parent is not None:
            node, tokens = node.parent, tokens + node.cached
        return tokens

    def touch(self, tip: Node) -> None:
        self._uses += 1
        for node in tip.lineage():
            node.used_at = self._uses

    def tokens_to_lock(self, tip: Node) -> int:
        return sum(node.end - node.start for node in tip.lineage() if not node.locks)

    def pin(self, tip: Node) -> None:
        self.locked_tokens += self.tokens_to_lock(tip)
        for node in tip.lineage():
            node.locks += 1

    def unpin(self, tip: Node) -> None:
        for node in tip.lineage():
            node.locks -= 1
        self.touch(tip)
        self.locked_tokens -= self.tokens_to_lock(tip)

    def lock(self, tip: Node, private_tokens: int) -> None:
        """Private tokens are the end of the prompt and the reply, which no other request can match."""
        self.pin(tip)
        self.locked_tokens += private_tokens
        self._take_hbm(private_tokens)

    def unlock(self, tip: Node, private_tokens: int) -> None:
        self.unpin(tip)
        self.locked_tokens -= private_tokens
        scrap = self._scrap
        if scrap is None or not 0 < scrap.in_hbm == scrap.end < 4 * _PIECE_TOKENS:
            scrap = self._scrap = self.tree.add_scrap()
        scrap.end = scrap.cached = scrap.in_hbm = scrap.end + private_tokens
        self.touch(scrap)
        self._write_through(scrap)

    def fill(self, tip: Node, tokens: int) -> int:
        """Put the first `tokens` of a locked path in HBM, and return how many of them were loaded from DRAM."""
        sizes = [(node, min(tokens, node.end) - node.start) for node in tip.path()]
        growing = [(node, size) for node, size in sizes if size > node.in_hbm]
        self._take_hbm(sum(size - node.in_hbm for node, size in growing))
        loaded = 0
        for node, size in growing:
            from_dram = min(size, node.cached) - node.in_hbm
            loaded += from_dram
            node.doubled += from_dram
            self.loading[node] += from_dram
            node.in_hbm, node.cached = size, max(size, node.cached)
            self._write_through(node)
        return loaded

    def demote(self, node: Node, tokens: int) -> int:
        """Move the last of the node's HBM tokens to DRAM, or drop them if it has no room. Returns those copied."""
        keep = node.in_hbm - tokens
        # Its own second copies must not be reclaimed to make room for the rest of it.
        spared = max(0, node.doubled - keep)
        node.doubled -= spared
        copied = tokens - spared
        fits = not copied or (self._write_back and self.clear_dram(copied))
        if not fits:
            self.drop(node, keep + spared)
            copied = 0
        self.used_hbm_tokens -= spared + copied
        self.used_dram_tokens += copied
        node.in_hbm = keep
        return copied

    def _take_hbm(self, tokens: int) -> None:
        self.used_hbm_tokens += tokens
        if self.used_hbm_tokens <= self.hbm_tokens:
            return
        for node in self._in_order(node for node in self.tree.nodes if node.in_hbm and not node.locks):
            if (excess := self.used_hbm_tokens - self.hbm_tokens) <= 0:
                break
            tokens = min(node.in_hbm, max(excess, _PIECE_TOKENS))
            if self._would_displace_better(node, tokens):
                self.drop(node, node.in_hbm - tokens)
            else:
                end = node.in_hbm
                if copied := self.demote(node, tokens):
                    self.written_back_tokens += copied
                    self._note_backup(node, end)

    def _would_displace_better(self, node: Node, tokens: int) -> bool:
        """The plugin does not write unowned KV back into a DRAM that is full of hinted KV."""
        return (
            bool(self.priorities)
            and not node.contexts
            and not node.doubled
            and self.used_dram_tokens + tokens > self.dram_tokens
            and self.dram_room_tokens < tokens
        )

    def _write_through(self, node: Node) -> None:
        if not self._write_back and self.clear_dram(node.in_hbm - node.doubled):
            self.used_dram_tokens += node.in_hbm - node.doubled
            node.doubled = node.in_hbm
            self._note_backup(node, node.in_hbm)

    def _note_backup(self, node: Node, tokens: int) -> None:
        if self.on_backup and not any(map(self.is_valued, node.contexts)):
            self.on_backup(node, tokens)

    def write_behind(self, tip: Node) -> int:
        """Copy the unlocked part of a path to DRAM if nothing owned has to go for it. Returns the tokens copied."""
        nodes = [node for node in tip.lineage() if not node.locks]
        is_due = writes_behind(self.hbm_tokens - self.used_hbm_tokens, self.hbm_tokens)
        if not is_due or sum(node.in_hbm for node in nodes) > self.dram_room_tokens:
            return 0
        tokens = sum(node.in_hbm - node.doubled for node in nodes)
        for node in nodes:
            node.doubled = 0
        self.clear_dram(tokens)
        self.used_dram_tokens += tokens
        for node in nodes:
            node.doubled = node.in_hbm
        return tokens

    @property
    def dram_room_tokens(self) -> int:
        """What is free, unowned or a second copy that no load is reading."""
        spare = sum(node.doubled + (0 if node.contexts else node.cached - node.in_hbm) for node in self.tree.nodes)
        return self.dram_tokens - self.used_dram_tokens + spare - self.loading.total()

    def clear_dram(self, tokens: int) -> bool:
        limit = self.dram_tokens - tokens
        if self.used_dram_tokens > limit and self._write_back:
            # A copy of what is locked goes first, since any other would spare an eviction its copy.
            for node in sorted((node for node in self.tree.nodes if node.doubled), key=lambda node: not node.locks):
                freed = min(max(0, node.doubled - self.loading[node]), self.used_dram_tokens - limit)
                node.doubled -= freed
                self.used_dram_tokens -= freed
                if self.used_dram_tokens <= limit:
                    break
        if self.used_dram_tokens > limit >= 0:
            for node in self._in_order(n for n in self.tree.nodes if n.cached > n.in_hbm and not n.locks):
                if (excess := self.used_dram_tokens - limit) <= 0:
                    break
                self.drop(node, max(node.in_hbm, node.cached - max(excess, _PIECE_TOKENS)))
        return self.used_dram_tokens <= limit

    def drop(self, node: Node, keep: int) -> None:
        """Remove from every tier all but the node's first `keep` tokens, and whatever lies below them."""
        for child in node.children.values():
            if child.cached:
                self.drop(child, 0)
        self.used_hbm_tokens -= node.in_hbm
        self.used_dram_tokens -= node.cached - node.in_hbm + node.doubled
        node.cached, node.in_hbm, node.doubled = min(node.cached, keep), min(node.in_hbm, keep), min(node.doubled, keep)
        self.used_hbm_tokens += node.in_hbm
        self.used_dram_tokens += node.cached - node.in_hbm + node.doubled

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        """A node has all its children's contexts and was used no earlier, so this order is leaf first."""
        if not self.priorities:
            return sorted(nodes, key=lambda node: (node.used_at, -node.start))
        return sorted(
            nodes, key=lambda node: (max(map(self._worth, node.contexts), default=UNHINTED), node.used_at, -node.start)
        )

    def is_valued(self, context: str) -> bool:
        return self._worth(context)[1] > 0

    def _worth(self, context: str) -> Worth:
        return worth(self.priorities.get(context), is_queued=context in self.queued_contexts)
