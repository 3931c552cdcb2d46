"""Fair shares of the GPU. Classes have them by weight, and the keys of a class divide its share evenly."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from aginfer.scheduler.classes import Terms, TrafficClass

_FORGET_SHARE = 1e-3
_LEAST_USE = 1e-9
_MOST_FAVOUR = 10.0


@dataclass(eq=False, slots=True)
class Account:
    """One key in one class."""

    class_name: str
    weight: float
    used_s: float = 0.0
    """Recent GPU time."""
    share: float = 1.0
    favour: float = 1.0
    """What its share entitles it to, over what it has had. Below 1 it is ahead of the others."""


class Shares:
    """Use fades by half in a target wait. A charge is bounded, since a young cost model can be far out."""

    def __init__(self, target_wait_s: float) -> None:
        self._half_life_s = target_wait_s
        self._accounts: dict[tuple[str, str], Account] = {}
        self._reviewed_at = 0.0
        self.least_favour = 1.0
        self.gpu_s_by_class: dict[str, float] = defaultdict(float, {TrafficClass().name: 0.0})

    def charge(self, account: Account, gpu_s: float) -> None:
        gpu_s = min(gpu_s, self._half_life_s)
        account.used_s += gpu_s
        self.gpu_s_by_class[account.class_name] += gpu_s

    def account(self, terms: Terms) -> Account:
        name = terms.traffic_class.name, terms.key
        if (account := self._accounts.get(name)) is None:
            account = self._accounts[name] = Account(name[0], terms.traffic_class.weight, favour=_MOST_FAVOUR)
        account.weight = terms.traffic_class.weight
        return account

    def favour(self, terms: Terms) -> float:
        account = self._accounts.get((terms.traffic_class.name, terms.key))
        return account.favour if account else 1.0

    def part_of(self, accounts: set[Account]) -> float:
        """The part of the GPU that is theirs, by right or by use."""
        # Favour is share over use.
        return min(1.0, math.fsum(account.share / min(1.0, account.favour) for account in accounts))

    def review(self, open_terms: Iterable[Terms], now: float) -> None:
        """An account counts while it has a turn open, and until its use has faded."""
        elapsed_s, self._reviewed_at = max(0.0, now - self._reviewed_at), now
        fade = 0.5 ** (elapsed_s / self._half_life_s)
        active = set(map(self.account, open_terms))
        for name, account in list(self._accounts.items()):
            account.used_s *= fade
            if account not in active and account.used_s < _FORGET_SHARE * self._half_life_s:
                del self._accounts[name]
        accounts = self._accounts.values()
        keys = Counter(account.class_name for account in accounts)
        for account in accounts:
            account.share = account.weight / keys[account.class_name]
        total_s, total_share = sum(each.used_s for each in accounts), sum(each.share for each in accounts)
        is_used = total_s > _LEAST_USE * self._half_life_s
        for account in accounts:
            account.share /= total_share
            entitled_s = total_s * account.share
            account.favour = entitled_s / max(account.used_s, entitled_s / _MOST_FAVOUR) if is_used else 1.0
        self.least_favour = min((account.favour for account in accounts), default=1.0)
