"""A rank's disk tier, planned beside the gate: what is worth reading from it, and what should go to it."""

from collections.abc import Collection, Iterable, Mapping

from aginfer.rules import SHORTEST_READ_TOKENS
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.migrations import IN_ENGINE_VALUE
from aginfer.scheduler.programs import Context, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import Snapshot, memory_tokens

_WRITE_REBUILDS = 3
"""A disk whose writes take longer than this many rebuilds cannot make room as fast as it is needed."""
_SHUN_S = 60.0


class Disk:
    def __init__(self, settings: PolicySettings, costs: CostModel) -> None:
        self._settings = settings
        self._costs = costs
        self._transfers: set[str] = set()
        self._moved_at = self._shunned_until = float("-inf")
        self._asked_at: dict[Turn, float] = {}
        self._unreadable: set[Turn] = set()
        """Held turns whose reads never began, as when the start of the path is lost. They are rebuilt."""

    def watch(self, snapshot: Snapshot, reading: Collection[Turn]) -> None:
        """A disk that turns wait for, and that neither starts nor ends a transfer, is left alone for a while."""
        rank, now, patience_s = snapshot.rank, snapshot.now, 2 * self._settings.disk_lead_s
        if "disk" not in rank.tiers:
            return
        units = [unit for unit in rank.units if unit.locked and "hbm" not in unit.tiers]
        if (transfers := {unit.hash for unit in units}) != self._transfers or not reading:
            self._transfers, self._moved_at = transfers, now
        expected_s = sum(unit.tokens for unit in units) * (rank.disk_read_token_s + rank.disk_write_token_s)
        if now - self._moved_at > patience_s + (expected_s or bool(units) * _SHUN_S):
            self._shunned_until = now + _SHUN_S

        self._asked_at = {turn: self._asked_at.get(turn, now) for turn in reading}
        self._unreadable.intersection_update(snapshot.held)
        for turn, asked_at in self._asked_at.items():
            if now - asked_at > 2 * patience_s and turn.context.id not in snapshot.view.being_read:
                self._unreadable.add(turn)

    def readable_tokens(self, turn: Turn, start: int, snapshot: Snapshot) -> int:
        """Those after `start` that are worth reading. A read delays its own turn alone, and a rebuild every turn."""
        if not self._is_usable(snapshot) or turn in self._unreadable:
            return 0
        rank, context = snapshot.rank, turn.context
        end = round(min(turn.repeated_tokens, snapshot.view.kept_tokens(context)) * context.reuse)
        if not SHORTEST_READ_TOKENS <= (tokens := end - start) <= rank.tiers["dram"].capacity_tokens:
            return 0
        rebuild_delay_s = self._costs.prefill_s(start, end) * (1 + rank.running + rank.queued)
        return tokens if tokens * rank.disk_read_token_s <= rebuild_delay_s else 0

    def spillable(
        self, snapshot: Snapshot, values: Mapping[Context, float], spared: Collection[Context], short_tokens: float
    ) -> set[Context]:
        """Who may go to disk: those in line or outside the working set, and enough others to free `short_tokens`."""
        if not self._is_usable(snapshot) or not self._takes_more(snapshot):
            return set()
        chosen = set()
        for context in sorted(values, key=lambda context: (values[context], context.id)):
            if values[context] >= IN_ENGINE_VALUE or context in spared:
                continue
            is_away = bool(context.turns) or context not in snapshot.working_set
            if (is_away or short_tokens > 0) and self._write_pays(snapshot.view.cached_tokens(context), snapshot):
                chosen.add(context)
                short_tokens -= snapshot.working_set.get(context, 0.0)
        allowance = snapshot.rank.disk_allowance_tokens
        return chosen if allowance is None else self._affordable(chosen, allowance, snapshot)

    def _is_usable(self, snapshot: Snapshot) -> bool:
        return "disk" in snapshot.rank.tiers and not snapshot.rank.disk_fault and snapshot.now >= self._shunned_until

    def _takes_more(self, snapshot: Snapshot) -> bool:
        """A disk that is full of the working set would only lose one of its contexts for another."""
        view, rank = snapshot.view, snapshot.rank
        stored_tokens = sum(view.kept_tokens(each) - view.cached_tokens(each) for each in snapshot.working_set)
        spare_tokens = (1 - self._settings.memory_share) * memory_tokens(rank)
        return rank.tiers["disk"].capacity_tokens - stored_tokens > spare_tokens

    def _write_pays(self, tokens: int, snapshot: Snapshot) -> bool:
        slowest_s = max(snapshot.rank.disk_write_token_s, snapshot.rank.disk_read_token_s)
        return slowest_s <= _WRITE_REBUILDS * self._costs.rebuild_token_s(tokens)

    def _affordable(self, contexts: Iterable[Context], allowance: int, snapshot: Snapshot) -> set[Context]:
        """Under a limit on wear, writes go first to whoever saves the most GPU time for a token written."""
        view, chosen = snapshot.view, set()
        # One that is not expected back saves nothing.
        unwritten = {each: view.unwritten_tokens.get(each.id, 0) for each in contexts if each in snapshot.working_set}

        def saving(context: Context) -> tuple[float, str]:
            return self._costs.prefill_s(0, view.cached_tokens(context)) / (1 + unwritten[context]), context.id

        for context in sorted(unwritten, key=saving, reverse=True):
            if (allowance := allowance - unwritten[context]) < 0:
                break
            chosen.add(context)
        return chosen
