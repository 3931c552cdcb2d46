"""Whether a rank's disk can be counted on."""

from collections.abc import Container, Iterable

from aginfer.protocol import RankState
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.model import Turn
from aginfer.scheduler.settings import PolicySettings

_WRITE_REBUILDS = 3
"""A disk whose writes take longer than this many rebuilds cannot make room as fast as it is needed."""


def write_pays(tokens: int, rank: RankState, costs: CostModel) -> bool:
    slowest_s = max(rank.disk_write_token_s, rank.disk_read_token_s)
    return slowest_s <= _WRITE_REBUILDS * costs.rebuild_token_s(tokens)


class DiskWatch:
    """A disk that turns wait for, and that neither starts nor ends a transfer, is left alone for a target wait."""

    def __init__(self, settings: PolicySettings) -> None:
        self._target_wait_s = settings.target_wait_s
        self._patience_s = 2 * settings.lookahead_s
        self._transfers: set[str] = set()
        self._moved_at = self._shunned_until = float("-inf")
        self._asked_at: dict[Turn, float] = {}
        self.is_awaited = False
        self.unreadable: set[Turn] = set()
        """Held turns whose reads never began, as when the start of the path is lost. They are rebuilt."""

    def follow_reads(self, reading: Iterable[Turn], under_way: Container[str], now: float) -> None:
        self._asked_at = {turn: self._asked_at.get(turn, now) for turn in reading}
        self.unreadable = {turn for turn in self.unreadable if turn in turn.context.turns}
        for turn, asked_at in self._asked_at.items():
            if now - asked_at > 2 * self._patience_s and turn.context.owner not in under_way:
                self.unreadable.add(turn)

    def is_usable(self, rank: RankState, now: float) -> bool:
        if "disk" not in rank.tiers or rank.disk_fault:
            return False
        units = [unit for unit in rank.units if unit.locked and "hbm" not in unit.tiers]
        if (transfers := {unit.hash for unit in units}) != self._transfers or not self.is_awaited:
            self._transfers, self._moved_at = transfers, now
        expected_s = sum(unit.tokens for unit in units) * (rank.disk_read_token_s + rank.disk_write_token_s)
        if now - self._moved_at > self._patience_s + (expected_s or bool(units) * self._target_wait_s):
            self._shunned_until = now + self._target_wait_s
        return now >= self._shunned_until
