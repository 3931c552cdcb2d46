"""A rank's disk tier, planned beside the gate: what is worth reading from it, and what should go to it."""

from collections.abc import Collection, Iterable, Mapping

from aginfer.rules import SHORTEST_READ_TOKENS
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.migrations import NEXT_VALUE, Departures
from aginfer.scheduler.programs import Context, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import Snapshot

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

    def room_tokens(self, snapshot: Snapshot) -> float:
        """What it adds to the room of the tiers above. It is negative once the disk is crowded.

        That is at half of what the working set may take. Were turns let in up to the point at which contexts are
        dropped, each drop would make room for a rebuild, and that rebuild would cause the next drop.
        """
        return self._spare_tokens(snapshot, self._settings.disk_share / 2) if self._is_usable(snapshot) else 0.0

    def departures(
        self, snapshot: Snapshot, values: Mapping[Context, float], coming: Mapping[Context, int], room_tokens: float
    ) -> Departures:
        """Who leaves memory: those in line or outside the working set, and enough others to give `coming` room.

        It has the tokens that each will read, and `room_tokens` is what memory would have left with them all.
        """
        view, working_set = snapshot.view, snapshot.working_set
        departures = Departures(expected={context.id for context in working_set})
        if not self._is_usable(snapshot):
            return departures
        short_tokens, read_tokens = -room_tokens if coming else 0.0, sum(coming.values())
        spare_tokens = self._spare_tokens(snapshot, self._settings.disk_share) + read_tokens
        written = set()
        for context in sorted(values, key=lambda context: (values[context], context.id)):
            is_expected, tokens = context in working_set, view.cached_tokens(context)
            is_away = bool(context.turns) or not is_expected
            if not tokens or values[context] >= NEXT_VALUE or context in coming or not (is_away or short_tokens > 0):
                continue
            # One whose end is on disk already cannot be dropped from above it.
            has_place = spare_tokens > 0 or not is_expected or view.kept_tokens(context) > tokens
            if has_place and self._write_pays(tokens, snapshot):
                written.add(context)
                spare_tokens -= working_set.get(context, 0.0)
            elif read_tokens and short_tokens > 0:
                # To write it and erase another would lose as much, and take the disk's time from the reads.
                departures.dropped.add(context.id)
            short_tokens -= working_set.get(context, 0.0)
        if (allowance := snapshot.rank.disk_allowance_tokens) is not None:
            written = self._affordable(written, allowance, snapshot)
        departures.written = {context.id for context in written}
        return departures

    def _spare_tokens(self, snapshot: Snapshot, share: float) -> float:
        """Of this share of the disk, what the working set leaves."""
        view = snapshot.view
        stored_tokens = sum(view.kept_tokens(each) - view.cached_tokens(each) for each in snapshot.working_set)
        return share * snapshot.rank.tiers["disk"].capacity_tokens - stored_tokens

    def _is_usable(self, snapshot: Snapshot) -> bool:
        return "disk" in snapshot.rank.tiers and not snapshot.rank.disk_fault and snapshot.now >= self._shunned_until

    def _write_pays(self, tokens: int, snapshot: Snapshot) -> bool:
        slowest_s = max(snapshot.rank.disk_write_token_s, snapshot.rank.disk_read_token_s)
        return slowest_s <= _WRITE_REBUILDS * self._costs.rebuild_token_s(tokens)

    def _affordable(self, contexts: Iterable[Context], allowance: int, snapshot: Snapshot) -> set[Context]:
        """Under a limit on wear, writes go first to whoever saves the most GPU time for a token written."""
        view, chosen, expected = snapshot.view, set(), snapshot.working_set
        # One that is not expected soon may still come back, but is not worth what a held turn could use.
        contexts = (each for each in contexts if each in expected or not snapshot.held)
        unwritten = {each: view.unwritten_tokens.get(each.id, 0) for each in contexts}

        def saving(context: Context) -> tuple[bool, float, str]:
            saved_s = self._costs.prefill_s(0, view.cached_tokens(context))
            return context in expected, saved_s / (1 + unwritten[context]), context.id

        for context in sorted(unwritten, key=saving, reverse=True):
            if (allowance := allowance - unwritten[context]) < 0:
                break
            chosen.add(context)
        return chosen
