"""The disk tier: a capped store behind DRAM, whose reads and writes take turns and no GPU time."""

from collections.abc import Callable
from itertools import count

from aginfer.lab.simulator.cache import Cache
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.hardware import PAGE_TOKENS, Hardware
from aginfer.lab.simulator.tree import Node
from aginfer.rules import SHORTEST_READ_TOKENS, DiskPace, WriteAllowance


class Disk:
    def __init__(self, clock: Clock, hardware: Hardware, cache: Cache) -> None:
        self._clock = clock
        self._hardware = hardware
        self._cache = cache
        self._uses = count(1)
        self._free_at = 0.0
        self.capacity_tokens = hardware.disk_tokens
        self.bytes_per_token = round(hardware.host_bytes_per_token) if hardware.disk_tokens else 0
        self._read_pace, self._write_pace = DiskPace(), DiskPace()
        gb_per_day = hardware.disk_write_gb_per_day
        self.limit_bytes_per_day = limit = None if gb_per_day is None else gb_per_day * 1e9
        self._allowance = None if limit is None else WriteAllowance(limit, clock.now)
        self.written_bytes = 0.0
        self.busy: list[Node] = []
        """The last node of each read or write in flight."""

    @property
    def used_tokens(self) -> int:
        return sum(node.stored for node in self._cache.tree.nodes)

    @property
    def paces_s(self) -> tuple[float, float]:
        """To read a token and to write one. As the plugin's do, each includes what came between of the other."""
        return self._read_pace.token_s(self._clock.now), self._write_pace.token_s(self._clock.now)

    @property
    def allowance_tokens(self) -> int | None:
        if self._allowance is None:
            return None
        return int(self._allowance.left_bytes(self._clock.now) / self._hardware.host_bytes_per_token)

    def back_up(self, node: Node, tokens: int) -> None:
        """A write that nobody ordered."""
        if not (self._allowance and self._cache.priorities) and self._spend(max(0, tokens - node.stored)):
            self._store(node, tokens)

    def _spend(self, tokens: int) -> bool:
        size_bytes = tokens * self._hardware.host_bytes_per_token
        if self._allowance and not self._allowance.spend(size_bytes, self._clock.now):
            return False
        self.written_bytes += size_bytes
        return True

    def _store(self, node: Node, tokens: int) -> None:
        """The node's first `tokens` are on disk from now on."""
        node.stored, node.stored_at = max(node.stored, tokens), next(self._uses)
        if (used := self.used_tokens) > self.capacity_tokens:
            stored = (other for other in self._cache.tree.nodes if other.stored)
            for victim in sorted(stored, key=lambda other: other.stored_at):
                if used <= self.capacity_tokens:
                    break
                used, victim.stored = used - victim.stored, 0

    def write(self, node: Node, start: int, end: int, then: Callable[[], None]) -> None:
        """Pages that are there already cost nothing."""
        last, asked_at = node.start + end, self._clock.now

        def finish() -> None:
            self._write_pace.observe(end - start, (end - start) // PAGE_TOKENS, asked_at, self._clock.now)
            self._store(node, min(last - node.start, node.cached))
            then()

        if self._spend(tokens := max(0, end - max(start, node.stored))):
            self._transfer(node, tokens * self._hardware.disk_write_token_s, finish)

    def readable_tokens(self, tip: Node) -> int:
        """Those that a read would add to the path's prefix in memory."""
        tokens = sum(node.stored - node.cached for node in _readable(tip)) if self.capacity_tokens else 0
        return tokens if tokens >= SHORTEST_READ_TOKENS else 0

    def read(self, tip: Node, then: Callable[[], None]) -> bool:
        """Returns whether it began. The room in DRAM is taken from the start."""
        cache, tokens = self._cache, self.readable_tokens(tip)
        if not tokens or not cache.clear_dram(tokens):
            return False
        cache.used_dram_tokens += tokens
        asked_at = self._clock.now

        def end() -> None:
            cache.used_dram_tokens -= tokens
            self._read_pace.observe(tokens, tokens // PAGE_TOKENS, asked_at, self._clock.now)
            # The tree may have changed meanwhile.
            if self.readable_tokens(tip) <= tokens:
                for node in _readable(tip):
                    cache.used_dram_tokens += node.stored - node.cached
                    node.cached = node.stored
                    node.stored_at = next(self._uses)
                cache.touch(tip)
            then()

        self._transfer(tip, tokens * self._hardware.disk_read_token_s, end)
        return True

    def _transfer(self, tip: Node, seconds: float, then: Callable[[], None]) -> None:
        self.busy.append(tip)
        tip.add_requests(1)

        def end() -> None:
            self.busy.remove(tip)
            tip.add_requests(-1)
            then()

        self._free_at = max(self._free_at, self._clock.now) + seconds
        self._clock.call_later(self._free_at - self._clock.now, end)


def _readable(tip: Node) -> list[Node]:
    nodes = []
    for node in tip.path():
        if node.stored > node.cached:
            nodes.append(node)
        if node.kept < node.end - node.start:
            break
    return nodes
