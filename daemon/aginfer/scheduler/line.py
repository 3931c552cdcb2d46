"""The order in which cold turns enter: fairly between accounts, and by priority and then age within one."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from aginfer.scheduler.needs import Need
from aginfer.scheduler.shares import Account


class Line:
    """Self-clocked fair queueing, in which a turn's length is the time of its read and prefill."""

    def __init__(self) -> None:
        self._virtual_time = 0.0
        self._tags: dict[Account, float] = {}
        """Where each one's next turn starts in virtual time."""
        self._oldest: dict[Account, Need] = {}
        self._passed_oldest: set[Account] = set()

    def order(self, cold: Iterable[Need], now: float) -> list[Need]:
        queues: dict[Account, list[Need]] = defaultdict(list)
        for need in sorted(cold, key=lambda need: need.turn.queued_at):
            queues[need.account].append(need)
        tags: dict[Need, float] = {}
        self._tags = {account: self._tags.get(account, self._virtual_time) for account in queues}
        self._passed_oldest.intersection_update(queues)
        for account, queue in queues.items():
            tag = self._tags[account]
            for need in _by_priority(queue, account in self._passed_oldest, now):
                tags[need] = tag = tag + _length(need)
        self._oldest = {account: queue[0] for account, queue in queues.items()}
        return sorted(tags, key=tags.__getitem__)

    def note_served(self, need: Need) -> None:
        account = need.account
        self._tags[account] += _length(need)
        self._virtual_time = max(self._virtual_time, self._tags[account])
        if need is self._oldest[account]:
            self._passed_oldest.discard(account)
        else:
            self._passed_oldest.add(account)


def _length(need: Need) -> float:
    """Before any cost is known, turns count alike."""
    return (need.read_s + need.prefill_s or sys.float_info.epsilon) / need.account.share


def _by_priority(queue: list[Need], has_passed_oldest: bool, now: float) -> Iterator[Need]:
    """Once the oldest turn is past its deadline, it and the highest priority go by turns. So neither starves."""
    if len({need.turn.terms.priority for need in queue}) == 1:
        yield from queue
        return
    by_age, by_priority = deque(queue), deque(sorted(queue, key=lambda need: -need.turn.terms.priority))
    gone: set[Need] = set()
    for _ in queue:
        for waiting in (by_age, by_priority):
            while waiting[0] in gone:
                waiting.popleft()
        need = by_age[0] if has_passed_oldest and now >= by_age[0].deadline else by_priority[0]
        has_passed_oldest = need is not by_age[0]
        gone.add(need)
        yield need
