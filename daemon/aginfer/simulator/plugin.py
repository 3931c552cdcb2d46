"""What the plugin adds to the engine: owners, the state report, hints and migrations."""

from collections.abc import Iterable

from aginfer.protocol import PROTOCOL, EngineState, Hint, Mark, Migration, RankState, Tier, TierUsage, Unit
from aginfer.simulator.cache import Cache
from aginfer.simulator.tree import Node

_PAGE_TOKENS = 64
_BYTES_PER_TOKEN = 56 * 1024


class Plugin:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._tips: dict[str, Node] = {}
        self._units: dict[str, Node] = {}
        self._max_stamp = 0

    def claim(self, program: str, tip: Node) -> None:
        self.release(program)
        self._tips[program] = tip
        for node in tip.lineage():
            node.owners += (program,)

    def release(self, program: str) -> None:
        if tip := self._tips.pop(program, None):
            for node in tip.lineage():
                node.owners = tuple(owner for owner in node.owners if owner != program)

    def sweep(self) -> None:
        """Claims shrink to what is still cached, and empty nodes go."""
        for program, tip in list(self._tips.items()):
            if not tip.cached and not tip.requests:
                if last := next((node for node in tip.lineage() if node.cached), None):
                    self.claim(program, last)
                else:
                    self.release(program)
        tree = self._cache.tree
        for node in [node for node in tree.nodes if not node.cached or len(node.children) == 1]:
            tree.tidy(node)

    def put_hints(self, hints: Iterable[Hint]) -> None:
        standings = self._cache.standings
        for hint in hints:
            standings[hint.program] = standings.get(hint.program, (0, 0.0))[0], hint.value
            self._max_stamp = max(self._max_stamp, hint.stamp)

    def put_marks(self, marks: Iterable[Mark]) -> None:
        standings = self._cache.standings
        for mark in marks:
            if mark.state == "ended":
                standings.pop(mark.pid, None)
                self.release(mark.pid)
            else:
                standings[mark.pid] = int(mark.state == "paused"), standings.get(mark.pid, (0, 0.0))[1]

    def migrate(self, migrations: Iterable[Migration]) -> None:
        """With no disk, the only move is from HBM to DRAM. Its copy runs beside the forward stream."""
        cache = self._cache
        for migration in migrations:
            node = self._units.get(migration.hash)
            if node is None or node not in cache.tree.nodes or migration.remove_tiers != ("hbm",):
                continue
            stale = _name(node, node.in_hbm) != migration.hash or migration.tokens > node.in_hbm
            if stale or node.locks or any(child.in_hbm and child.owners for child in node.children.values()):
                continue
            room = cache.dram_tokens - sum(other.cached - other.in_hbm for other in cache.tree.nodes if other.owners)
            if migration.tokens <= room:
                self._drop_unowned_below(node)
                cache.demote(node, migration.tokens)

    def _drop_unowned_below(self, node: Node) -> None:
        for child in node.children.values():
            if child.in_hbm:
                self._cache.drop(child, 0)

    def state(self, running: int, queued: int) -> EngineState:
        cache, units = self._cache, []
        self._units = {}
        unowned_hbm = unowned_dram = 0
        pending: list[tuple[Node, str | None]] = [(node, None) for node in cache.tree.root.children.values()]
        for node, parent in pending:
            if not node.owners:
                unowned_hbm += node.in_hbm
                unowned_dram += node.cached - node.in_hbm + node.doubled
            else:
                start = 0
                parts: tuple[tuple[int, tuple[Tier, ...]], ...]
                parts = (node.doubled, ("hbm", "dram")), (node.in_hbm, ("hbm",)), (node.cached, ("dram",))
                for end, tiers in parts:
                    if end > start:
                        name = _name(node, end)
                        units.append(Unit(name, parent, end - start, tiers, node.owners, node.locks > 0))
                        self._units[name], parent, start = node, name, end
            for child in node.children.values():
                if child.cached:
                    pending.append((child, parent))
        usage: dict[Tier, TierUsage] = {
            "hbm": TierUsage(cache.hbm_tokens, cache.used_hbm_tokens, cache.locked_tokens, unowned_hbm),
            "dram": TierUsage(cache.dram_tokens, cache.used_dram_tokens, 0, unowned_dram),
        }
        ranks = [RankState(0, running, queued, usage, units)]
        return EngineState(PROTOCOL, "simulated", _PAGE_TOKENS, _BYTES_PER_TOKEN, self._max_stamp, [], ranks)


def _name(node: Node, tokens: int) -> str:
    return f"{node.id}:{node.start + tokens}"
