"""An in-memory prefix tree and its tiers, which act towards `aginfer_sglang.rank` as the adapter's do.

A token is a character. Copies and reads stay in flight until `step`.
"""

import itertools

from aginfer.protocol import Migration, RankState
from aginfer_sglang.rank import pools
from aginfer_sglang.rank.ledger import Ledger
from aginfer_sglang.rank.mover import Mover
from aginfer_sglang.rank.nodes import Tag, lineage, span
from aginfer_sglang.rank.order import HintedOrder
from aginfer_sglang.rank.report import describe
from aginfer_sglang.rank.runs import name_of, owned_runs

_clock = itertools.count()


def prefix(node):
    return "" if node.is_root else prefix(node.parent) + node.key


class Node:
    def __init__(self, parent=None, key="", in_hbm=False, in_dram=False):
        self.parent, self.key, self.in_hbm, self.in_dram = parent, key, in_hbm, in_dram
        self.children, self.tag, self.used_at = {}, Tag(), next(_clock)
        self.is_landing = self.is_writing = self.is_in_use = False
        self.is_text = True

    is_root = property(lambda self: self.parent is None)
    tokens = property(lambda self: len(self.key))
    is_copying = property(lambda self: self.is_landing or self.is_writing)
    is_pinned = property(lambda self: any(node.is_in_use or node.is_landing for node in self.subtree()))

    def subtree(self):
        """Leaves first."""
        return [*(node for child in self.children.values() for node in child.subtree()), self]

    def key_bytes(self):
        return self.key.encode()

    def first_page(self, page_size):
        return self.key[:page_size]

    def shared_tokens(self, sibling, page_size):
        ends = range(0, self.tokens + 1, page_size)
        return max(end for end in ends if sibling.key.startswith(self.key[:end]))

    def drop_head(self, tokens, page_size):
        self.key = self.key[tokens:]


class Tails:
    """A window of so many tokens or, with none, a recurrent state. It is everywhere but at the nodes in `lost`."""

    def __init__(self, window=None, cache_slots=100):
        self.window, self.cache_slots, self.lost, self.only_in_dram = window, cache_slots, set(), set()

    def tail(self, end, *, with_slack=False):
        return span(end, self.window + with_slack if self.window else 1)

    def slots(self, node):
        return node.tokens if self.window else 1

    def in_hbm(self, node):
        return node.in_hbm and node not in self.lost and node not in self.only_in_dram

    def in_dram(self, node):
        return node in self.only_in_dram or (node.in_dram and node not in self.lost)


class FakeCache:
    """Serves as `Tiers`, and as the agent's `Cache`."""

    bytes_per_token = 8
    disk_capacity_tokens = 1000
    shortest_disk_read_tokens = 2

    def __init__(self, hbm=100, dram=100, has_disk=True, page_size=1, tails=()):
        self.hbm_capacity_tokens, self.dram_capacity_tokens, self.has_disk = hbm, dram, has_disk
        self.page_size, self.tails, self.generation, self.is_managed = page_size, tails, 1, True
        self.root, self.order, self.queued = Node(), HintedOrder(), set()
        self.ledger = Ledger(self.root, page_size, self._split)
        self.mover = Mover(self, self.ledger, lambda: self.queued)
        self.disk = set()
        """A page is the prefix that it ends."""
        self.reads = []
        self.takes_writes = self.takes_reads = self.other_pools_have_room = True
        self._reading = {}

    # What requests and stock eviction do

    def turn(self, program, *prefixes):
        """One request, which reaches each prefix in turn. Returns its tip."""
        for text in prefixes:
            self.ledger.follow("request", program, tip := self.insert(text))
        self.ledger.settle("request")
        return tip

    def insert(self, text, tier="hbm"):
        node = self.root
        while text:
            new = Node(node, text, in_dram=tier == "dram")
            child = node.children.setdefault(new.first_page(self.page_size), new)
            shared = child.shared_tokens(new, self.page_size)
            node, text = self._split(child, shared) if shared < child.tokens else child, text[shared:]
            node.in_hbm |= tier == "hbm"
            node.tag.touch()
        self.ledger.on_grow(node.parent)
        return node

    def spill(self, node):
        """To the disk alone."""
        self._save(node)
        self.leave_tree(node)

    def step(self):
        for node in self._nodes():
            if node.is_writing and self.takes_writes:
                self._save(node)
            node.is_landing = node.is_writing = False
            node.tag.touch()
        for anchor, text in self._reading.values():
            found = list(itertools.takewhile(self.disk.__contains__, self._pages(text, len(prefix(anchor)))))
            if found:
                self.insert(found[-1], "dram").tag.on_disk = True
        self._reading.clear()
        self.mover.advance()

    def finish(self):
        """Returns why jobs failed."""
        for _ in range(20):
            self.step()
        assert not self.mover.busy
        return [failure.reason for failure in self.mover.take_failures()]

    def _split(self, lower, tokens):
        upper = Node(lower.parent, lower.key[:tokens], lower.in_hbm, lower.in_dram)
        upper.is_landing, upper.is_writing = lower.is_landing, lower.is_writing
        lower.parent, lower.key = upper, lower.key[tokens:]
        for node in (upper, lower):
            node.parent.children[node.first_page(self.page_size)] = node
        self.ledger.on_split(upper, lower)
        return upper

    def _nodes(self):
        return self.root.subtree()[:-1]

    def _pages(self, text, start):
        return [text[:end] for end in range(start + self.page_size, len(text) + 1, self.page_size)]

    def _save(self, node):
        self.disk.update(self._pages(prefix(node), len(prefix(node.parent))))
        node.tag.on_disk = True
        node.tag.touch()

    # What tests look at and ask for

    def units(self):
        """By the prefix that each ends: its tiers, and its owners."""
        runs = owned_runs(self.ledger)
        return {prefix(run.nodes[0]): ("+".join(run.tiers), "".join(run.contexts)) for run in runs}

    def migration(self, text, add="", remove="", rank=0):
        [run] = [run for run in owned_runs(self.ledger) if prefix(run.nodes[0]) == text]
        add, remove = tuple(add.split()), tuple(remove.split())
        return Migration(rank=rank, hash=name_of(run), tokens=run.tokens, add_tiers=add, remove_tiers=remove)

    def start(self, *actions):
        """Returns why actions were skipped."""
        reply = self.mover.start("batch", list(actions))
        assert len(reply.applied) + len(reply.skipped) == len(actions)
        return [skipped.reason for skipped in reply.skipped]

    def migrate(self, text, add="", remove=""):
        return self.start(self.migration(text, add, remove)) + self.finish()

    # The agent's `Cache`, and its source of state

    def release_unusable(self):
        pools.release_unusable(self.tails, self.ledger)

    def state(self, *, with_units):
        return RankState(0, 0, 0, *describe(self.ledger, self, with_units=with_units))

    # `Tiers`

    @property
    def free_hbm_tokens(self):
        return self.hbm_capacity_tokens - sum(node.tokens for node in self._nodes() if node.in_hbm)

    @property
    def evictable_hbm_tokens(self):
        return sum(node.tokens for node in self._nodes() if node.in_hbm and not node.is_pinned)

    @property
    def free_dram_tokens(self):
        reading = sum(len(text) - len(prefix(anchor)) for anchor, text in self._reading.values())
        return self.dram_capacity_tokens - reading - sum(node.tokens for node in self._nodes() if node.in_dram)

    @property
    def used_disk_tokens(self):
        return len(self.disk) * self.page_size

    def nodes_in_disk_io(self):
        return [node for node in self._nodes() if node.is_writing] + [anchor for anchor, _ in self._reading.values()]

    def is_pinned_by_request(self, node):
        return any(each.is_in_use for each in node.subtree())

    def clear_hbm(self, tokens):
        for node in self._nodes():
            if self.free_hbm_tokens < tokens and node.in_hbm and not node.tag.claims and not node.is_pinned:
                self.leave_hbm(node)
        return self.free_hbm_tokens >= tokens

    def clear_dram(self, tokens):
        for node in self._nodes():
            if self.free_dram_tokens < tokens and not (node.in_hbm or node.tag.claims or node.is_copying):
                self.leave_tree(node)
        for node in self._nodes():
            if self.free_dram_tokens < tokens and node.in_hbm and node.in_dram and not node.is_copying:
                self.drop_dram_copy(node)
        return self.free_dram_tokens >= tokens

    def missing_from_dram(self, nodes):
        return [node for node in nodes if not node.in_dram]

    def start_copy_to_dram(self, nodes):
        for node in nodes if self.other_pools_have_room else ():
            assert node.in_hbm
            node.in_dram = node.is_landing = True
            node.tag.touch()
        assert self.free_dram_tokens >= 0
        return self.other_pools_have_room

    def is_in_hbm(self, last):
        return last.in_hbm

    def copy_to_hbm(self, last):
        for node in lineage(last) if self.other_pools_have_room else ():
            assert node.in_hbm or node.in_dram
            node.in_hbm = True
            node.tag.touch()
        assert self.free_hbm_tokens >= 0
        return self.other_pools_have_room

    def start_copy_to_disk(self, nodes):
        for node in nodes:
            assert node.in_dram and not node.is_landing
            node.is_writing = True

    def start_read_from_disk(self, ghosts):
        assert ghosts[-1].parent.tag.in_tree
        self.reads.append("".join(ghost.key for ghost in reversed(ghosts)))
        if self.takes_reads:
            self._reading[len(self.reads)] = ghosts[-1].parent, prefix(ghosts[0])
        return len(self.reads)

    def is_reading(self, handle):
        return handle in self._reading

    def end_read(self, handle):
        assert handle not in self._reading

    def leave_hbm(self, node):
        assert not node.is_pinned and not any(child.in_hbm for child in node.children.values())
        node.in_hbm = False
        node.tag.touch()
        for each in () if node.in_dram else node.subtree():
            self.leave_tree(each)

    def leave_tree(self, node):
        assert not (node.children or node.is_pinned or node.is_copying)
        node.in_hbm = node.in_dram = False
        del node.parent.children[node.first_page(self.page_size)]
        self.ledger.on_remove(node)

    def drop_dram_copy(self, node):
        assert node.in_hbm and not node.is_copying
        node.in_dram = False
        node.tag.touch()

    def erase_from_disk(self, node):
        self.disk.difference_update(self._pages(prefix(node), len(prefix(node.parent))))
        node.tag.on_disk = node.tag.resumes_on_disk = False
        node.tag.touch()
