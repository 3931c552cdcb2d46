"""What the plugin adds to the engine: claims, the state report, hints and migrations."""

from collections.abc import Iterable
from functools import partial

from aginfer.lab.simulator.cache import Cache
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.disk import Disk
from aginfer.lab.simulator.hardware import PAGE_TOKENS
from aginfer.lab.simulator.tree import Node
from aginfer.protocol import PROTOCOL, EngineState, Hint, Mark, Migration, RankState, Tier, TierUsage, Unit
from aginfer.rules import HintBook

_BYTES_PER_TOKEN = 56 * 1024


class Plugin:
    def __init__(self, clock: Clock, cache: Cache, disk: Disk) -> None:
        self._clock = clock
        self._cache = cache
        self._disk = disk
        self._tips: dict[str, Node] = {}
        self._units: dict[str, tuple[Node, int]] = {}
        self._book = HintBook()

    def claim(self, context: str, tip: Node) -> None:
        self.release(context)
        self._tips[context] = tip
        for node in tip.lineage():
            node.contexts += (context,)

    def release(self, context: str) -> None:
        if tip := self._tips.pop(context, None):
            for node in tip.lineage():
                node.contexts = tuple(other for other in node.contexts if other != context)

    def has_tip_on_disk(self, context: str) -> bool:
        tip = self._tips.get(context)
        return tip is not None and any(node.stored > node.cached for node in tip.lineage())

    def sweep(self) -> None:
        """Claims shrink to what is still cached, and empty nodes go."""
        for context, tip in list(self._tips.items()):
            if not tip.kept and not tip.requests:
                if last := next((node for node in tip.lineage() if node.kept), None):
                    self.claim(context, last)
                else:
                    self.release(context)
        tree = self._cache.tree
        for node in [node for node in tree.nodes if not node.kept or len(node.children) == 1]:
            tree.tidy(node)

    def put_hints(self, hints: list[Hint]) -> None:
        self._book.update(self._cache.priorities, self._book.put_hints(hints, self._clock.now))

    def put_marks(self, marks: list[Mark]) -> None:
        self._book.update(self._cache.priorities, self._book.put_marks(marks, self._clock.now))
        for mark in marks:
            if mark.state == "ended":
                self.release(mark.context)

    def migrate(self, migrations: Iterable[Migration]) -> None:
        """Its copies run beside the forward stream."""
        cache, disk = self._cache, self._disk
        busy = set(disk.busy)
        for migration in migrations:
            if migration.hash not in self._units:
                continue
            node, end = self._units[migration.hash]
            if node not in cache.tree.nodes or node in busy or _name(node, end) != migration.hash:
                continue
            if migration.remove_tiers == ("disk",):
                node.stored = min(node.stored, end - migration.tokens)
            elif node.locks:
                continue
            elif migration.remove_tiers == ("hbm",):
                self._demote(node, end, migration.tokens)
            elif "disk" in migration.add_tiers:
                start = end - migration.tokens
                disk.write(node, start, end, partial(self._leave_memory, node, start))
            elif migration.remove_tiers:
                self._leave_memory(node, end - migration.tokens, must_be_stored=False)
            elif disk.readable_tokens(node) <= cache.dram_room_tokens:
                disk.read(node, lambda: None)

    def _demote(self, node: Node, end: int, tokens: int) -> None:
        is_leaf = not any(child.in_hbm and child.contexts for child in node.children.values())
        if end == node.in_hbm and is_leaf and tokens <= self._cache.dram_room_tokens:
            self._drop_unowned_below(node)
            self._cache.demote(node, tokens)

    def _leave_memory(self, node: Node, keep: int, *, must_be_stored: bool = True) -> None:
        is_leaf = not any(child.cached and child.contexts for child in node.children.values())
        is_wanted = node.requests > sum(node in other.lineage() for other in self._disk.busy)
        if is_leaf and not is_wanted and node.in_hbm <= keep and (node.stored >= node.cached or not must_be_stored):
            self._cache.drop(node, keep)

    def _drop_unowned_below(self, node: Node) -> None:
        for child in node.children.values():
            if child.in_hbm:
                self._cache.drop(child, 0)

    def state(self, running: int, queued: int) -> EngineState:
        cache, disk, units = self._cache, self._disk, []
        book = self._book
        book.update(cache.priorities, book.expire(self._clock.now))
        self._units = {}
        unowned_hbm = unowned_dram = 0
        pending: list[tuple[Node, str | None]] = [(node, None) for node in cache.tree.root.children.values()]
        for node, parent in pending:
            if not node.contexts:
                unowned_hbm += node.in_hbm
                unowned_dram += node.cached - node.in_hbm + node.doubled
            else:
                start = 0
                busy = node.locks > 0 or node in disk.busy
                for end in sorted({node.doubled, node.in_hbm, node.cached, node.stored} - {0}):
                    name = _name(node, end)
                    units.append(Unit(name, parent, end - start, _tiers_at(node, end), node.contexts, busy))
                    self._units[name], parent, start = (node, end), name, end
            for child in node.children.values():
                if child.kept:
                    pending.append((child, parent))
        usage: dict[Tier, TierUsage] = {
            "hbm": TierUsage(cache.hbm_tokens, cache.used_hbm_tokens, cache.locked_tokens, unowned_hbm),
            "dram": TierUsage(cache.dram_tokens, cache.used_dram_tokens, 0, unowned_dram),
        }
        if disk.capacity_tokens:
            unowned_disk = sum(node.stored for node in cache.tree.nodes if not node.contexts)
            usage["disk"] = TierUsage(disk.capacity_tokens, disk.used_tokens, 0, unowned_disk)
        rank = RankState(0, running, queued, usage, units)
        rank.disk_read_token_s, rank.disk_write_token_s = disk.paces_s
        rank.disk_written_bytes, rank.disk_allowance_tokens = round(disk.written_bytes), disk.allowance_tokens
        rank.disk_limit_bytes_per_day, rank.disk_bytes_per_token = disk.limit_bytes_per_day, disk.bytes_per_token
        return EngineState(PROTOCOL, "simulated", PAGE_TOKENS, _BYTES_PER_TOKEN, book.max_stamp, book.paused, [rank])


def _name(node: Node, tokens: int) -> str:
    return f"{node.id}:{node.start + tokens}"


def _tiers_at(node: Node, tokens: int) -> tuple[Tier, ...]:
    """Those that hold the last of the node's first `tokens`."""
    in_memory: tuple[Tier, ...] = ("dram",) if tokens <= node.cached else ()
    if tokens <= node.in_hbm:
        in_memory = ("hbm", "dram") if tokens <= node.doubled else ("hbm",)
    return (*in_memory, "disk") if tokens <= node.stored else in_memory
