"""The eviction order, in HBM and DRAM alike: lowest first."""

from collections.abc import Callable
from typing import Any

from aginfer.rules import UNHINTED, Standing, Worth, worth
from aginfer_sglang.rank.ledger import Node


class HintedOrder:
    """An SGLang eviction strategy that goes by hints, and breaks ties by the stock one."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._queued: set[str | None] = set()
        self.standings: dict[str, Standing] = {}
        self.queued_programs: Callable[[], set[str | None]] = set

    def begin_walk(self) -> None:
        # A request can reach the queue before the hint that announces it.
        self._queued = self.queued_programs() if self.standings else set()

    def get_priority(self, node: Node) -> tuple[Worth, Any]:
        return self.worth(node), self._stock.get_priority(node)

    def worth(self, node: Node) -> Worth:
        return max((self._worth(claim.program) for claim in node.tag.claims), default=UNHINTED)

    def _worth(self, program: str) -> Worth:
        return worth(self.standings.get(program), is_queued=program in self._queued)
