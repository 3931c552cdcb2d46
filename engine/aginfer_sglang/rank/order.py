"""The eviction order, in HBM and DRAM alike: lowest first."""

from collections.abc import Callable

from aginfer.rules import UNHINTED, Priority, Worth, worth
from aginfer_sglang.rank.nodes import Node


class HintedOrder:
    def __init__(self) -> None:
        self._queued: set[str | None] = set()
        self.priorities: dict[str, Priority] = {}
        self.queued_contexts: Callable[[], set[str | None]] = set

    def begin_walk(self) -> None:
        # A request can reach the queue before the hint that announces it.
        self._queued = self.queued_contexts() if self.priorities else set()

    def is_valued(self, context: str | None) -> bool:
        priority = self.priorities.get(context or "")
        return priority is not None and priority.value > 0

    def worth(self, node: Node) -> Worth:
        return max((self._worth(claim.context) for claim in node.tag.claims), default=UNHINTED)

    def _worth(self, context: str) -> Worth:
        return worth(self.priorities.get(context), is_queued=context in self._queued)
