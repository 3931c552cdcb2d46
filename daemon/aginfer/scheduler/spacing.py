"""Spaces out an account's misses on one rank. Those that fit cost no swap, yet a flood would leave others no GPU."""

from aginfer.scheduler.needs import Need
from aginfer.scheduler.shares import Account

_LEAST_SHARE = 0.5
_LONGEST_REST = 0.1
"""In target waits. A young cost model can be far out."""


class Spacing:
    def __init__(self, target_wait_s: float) -> None:
        self._longest_s = _LONGEST_REST * target_wait_s
        self._advanced_at = 0.0
        self.rest_s: dict[Account, float] = {}
        """Until the next cold turn of one that is ahead may enter."""
        self.small_s: dict[Account, float] = {}
        """The time that each needs, at its share, for the small misses that have passed the line."""

    def advance(self, now: float) -> None:
        elapsed_s, self._advanced_at = now - self._advanced_at, now
        self.rest_s = {account: left_s - elapsed_s for account, left_s in self.rest_s.items() if left_s > elapsed_s}
        self.small_s = {account: left_s - elapsed_s for account, left_s in self.small_s.items() if left_s > 0}

    def count(self, need: Need) -> None:
        account = need.account
        seconds = need.prefill_s / max(account.share, _LEAST_SHARE)
        if need.is_warm and need.is_miss:
            self.small_s[account] = min(self._longest_s, self.small_s.get(account, 0.0) + seconds)
        elif not need.is_warm and account.favour < 1 and seconds:
            self.rest_s[account] = min(self._longest_s, seconds)
