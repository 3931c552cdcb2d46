"""Fair shares of the GPU. Classes have them by weight, and the keys of a class divide its share evenly."""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from aginfer.scheduler.needs import Need
from aginfer.scheduler.programs import Terms, TrafficClass

_FORGOTTEN_SHARE = 1e-3
"""Of the half-life. An idle account whose use has faded below this is dropped."""
_MOST_BOOST = 10.0


@dataclass(eq=False, slots=True)
class Account:
    """One key in one class."""

    class_name: str
    weight: float
    used_s: float = 0.0
    """Recent GPU time."""
    share: float = 1.0
    boost: float = 1.0
    """What its share entitles it to, over what it has had. Below 1 it is ahead of the others."""


class Shares:
    def __init__(self) -> None:
        self._accounts: dict[tuple[str, str], Account] = {}
        self._classes_behind: set[str] = set()
        """Those that have had less than half of their share."""
        self._reviewed_at = 0.0
        self.lightest_weight = self.least_boost = 1.0

    def account(self, terms: Terms) -> Account:
        name = terms.traffic_class.name, terms.key
        if (account := self._accounts.get(name)) is None:
            # Until the next review, a newcomer has an even share and has used none of it.
            share = 1 / (1 + len(self._accounts))
            account = self._accounts[name] = Account(name[0], terms.traffic_class.weight, 0.0, share, _MOST_BOOST)
        account.weight = terms.traffic_class.weight
        return account

    def boost(self, terms: Terms) -> float:
        account = self._accounts.get((terms.traffic_class.name, terms.key))
        return account.boost if account else 1.0

    def is_behind(self, traffic_class: TrafficClass) -> bool:
        return traffic_class.name in self._classes_behind

    def charge(self, terms: Terms, gpu_s: float) -> None:
        self.account(terms).used_s += gpu_s

    def review(self, open_terms: Iterable[Terms], half_life_s: float, now: float) -> None:
        """An account counts while it has a turn open, and until its use has faded."""
        elapsed_s, self._reviewed_at = max(0.0, now - self._reviewed_at), now
        fade, forgotten_s = 0.5 ** (elapsed_s / half_life_s), _FORGOTTEN_SHARE * half_life_s
        active = set(map(self.account, open_terms))
        for name, account in list(self._accounts.items()):
            account.used_s *= fade
            if account not in active and account.used_s < forgotten_s:
                del self._accounts[name]
        accounts = self._accounts.values()
        keys = Counter(account.class_name for account in accounts)
        for account in accounts:
            account.share = account.weight / keys[account.class_name]
        total_s, total_share = sum(each.used_s for each in accounts), sum(each.share for each in accounts)
        for account in accounts:
            account.share /= total_share
            entitled_s = total_s * account.share
            account.boost = entitled_s / max(account.used_s, entitled_s / _MOST_BOOST) if total_s > forgotten_s else 1.0
        owed_s: dict[str, float] = defaultdict(float)
        for account in accounts:
            owed_s[account.class_name] += total_s * account.share / 2 - account.used_s
        self._classes_behind = {name for name, seconds in owed_s.items() if seconds > 0}
        self.lightest_weight = min((account.weight for account in accounts), default=1.0)
        self.least_boost = min((account.boost for account in accounts), default=1.0)


class FairQueue:
    """The order of the line: self-clocked fair queueing between accounts, and by priority and then age within one."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._virtual_time = 0.0
        self._tags: dict[Account, float] = {}
        """Where the next turn of each account in line starts, in virtual time."""
        self._oldest: dict[Account, Need] = {}
        self._passed_oldest: set[Account] = set()
        """The accounts whose latest turn to leave was not their oldest."""

    def order(self, cold: Iterable[Need], is_late: Callable[[Need], bool]) -> list[Need]:
        queues: dict[Account, list[Need]] = defaultdict(list)
        for need in sorted(cold, key=lambda need: need.turn.queued_at):
            queues[self._shares.account(need.turn.terms)].append(need)
        self._tags = {account: self._tags.get(account, self._virtual_time) for account in queues}
        self._oldest = {account: queue[0] for account, queue in queues.items()}
        self._passed_oldest.intersection_update(queues)
        tags: dict[Need, float] = {}
        for account, queue in queues.items():
            tag = self._tags[account]
            for need in _by_priority(queue, account in self._passed_oldest, is_late):
                tags[need] = tag = tag + _length(need, account)
        return sorted(tags, key=tags.__getitem__)

    def note_served(self, need: Need) -> None:
        account = self._shares.account(need.turn.terms)
        self._tags[account] = self._tags.get(account, self._virtual_time) + _length(need, account)
        self._virtual_time = max(self._virtual_time, self._tags[account])
        if need is self._oldest.get(account):
            self._passed_oldest.discard(account)
        else:
            self._passed_oldest.add(account)


def _length(need: Need, account: Account) -> float:
    """Before any cost is known, turns count alike."""
    return (need.read_s + need.prefill_s or sys.float_info.epsilon) / account.share


def _by_priority(queue: list[Need], has_passed_oldest: bool, is_late: Callable[[Need], bool]) -> Iterator[Need]:
    """Once the oldest turn is late, it and the highest priority go by turns. So neither starves."""
    if len({need.turn.terms.priority for need in queue}) == 1:
        yield from queue
        return
    by_age, by_priority = deque(queue), deque(sorted(queue, key=lambda need: -need.turn.terms.priority))
    gone: set[Need] = set()
    for _ in queue:
        for waiting in (by_age, by_priority):
            while waiting[0] in gone:
                waiting.popleft()
        need = by_age[0] if has_passed_oldest and is_late(by_age[0]) else by_priority[0]
        has_passed_oldest = need is not by_age[0]
        gone.add(need)
        yield need
