"""Which held turns enter the engine now, and which are fetched from disk first."""

from dataclasses import dataclass, field, replace
from typing import Literal

from aginfer.policy.needs import Needs, needs_of
from aginfer.policy.ranking import Ranking, disk_pays
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView, locked_share, memory_tokens
from aginfer.programs.model import Program, Turn
from aginfer.programs.tracker import Tracker
from aginfer.protocol import RankState

Grounds = Literal["open", "warm", "room", "idle", "deadline"]
Obstacle = Literal["no_room", "hbm_locked", "prefill_backlog", "disk_read", "rush"]

_QUEUE_REPORT_LAG_S = 0.5
"""How long an admitted request may take to reach the scheduler, and so to show in a reading."""
_READ_START_S = 2.0
"""How long an order to read may take to show in a reading."""
_READ_LEAD_S = 3.0
"""A read is urgent when it would end this close to its turn's limit."""
_PARKED_SHARE = 1 / 3
"""Of the warm turns behind a rush. The others would be wanted back too soon."""


@dataclass(frozen=True, slots=True)
class Admission:
    turn: Turn
    grounds: Grounds
    missing_tokens: int


@dataclass
class GateDecision:
    admissions: list[Admission] = field(default_factory=list)
    fetches: dict[str, None] = field(default_factory=dict)
    """Held programs that are to be read from disk now, in order."""
    parked: list[Program] = field(default_factory=list)
    """Warm programs that wait for older turns, and may go to disk meanwhile."""
    closed_ranks: set[int] = field(default_factory=set)
    """Those on which even a warm turn has to wait for a pass."""
    obstacle: Obstacle | None = None
    """What holds the others."""
    next_deadline: float = float("inf")


def decide_gate(
    view: EngineView, tracker: Tracker, ranking: Ranking, settings: PolicySettings, now: float
) -> GateDecision:
    decision = GateDecision()
    held: dict[int, dict[Turn, Needs]] = {}
    for turn in tracker.held:
        held.setdefault(view.home(turn.program).rank, {})[turn] = needs_of(turn, view, settings)
    for rank in view.state.ranks:
        if rank.rank in held:
            _RankGate(rank, held[rank.rank], view, tracker, settings, now, decision).decide(ranking)
    return decision


@dataclass
class _RankGate:
    """One pass over the held turns of one data-parallel rank, which come oldest first."""

    rank: RankState
    held: dict[Turn, Needs]
    view: EngineView
    tracker: Tracker
    settings: PolicySettings
    now: float
    decision: GateDecision
    room_tokens: float = 0.0
    backlog_s: float = 0.0
    queued: int = 0
    has_disk: bool = False
    is_idle: bool = False

    def decide(self, ranking: Ranking) -> None:
        self._take_stock(ranking)
        for turn in [turn for turn in self.held if self.view.is_being_read(turn.program)] + self._plan_reads():
            self._fetch(turn)
        if not self._rush() and self.held:
            next_up = self._next_up() if self.has_disk else []
            self._pass_warm(next_up)
            self._hand_out_room(next_up or self._in_order())
        if self.held:
            deadline = next(iter(self.held)).arrived_at + self.settings.max_wait_s
            self.decision.next_deadline = min(self.decision.next_deadline, deadline)

    def _take_stock(self, ranking: Ranking) -> None:
        rank, view, settings = self.rank, self.view, self.settings
        self.room_tokens = memory_tokens(rank) * settings.fill - ranking.committed_tokens[rank.rank]
        self.has_disk = disk_pays(max(turn.prompt_tokens for turn in self.held), rank, self.tracker)
        self.is_idle = rank.rank not in ranking.busy_ranks
        self.queued = rank.queued
        for turn in self.tracker.prefilling:
            if view.home(turn.program) is rank:
                admitted_at = turn.admitted_at or 0.0
                self.queued += admitted_at >= view.read_at
                # A reply that is not streamed shows no first token, so the engine's word counts too.
                is_unseen = view.read_at < admitted_at + _QUEUE_REPORT_LAG_S
                if is_unseen or (rank.queued and view.cached_tokens(turn.program) < turn.prompt_tokens * 0.9):
                    self.backlog_s += self._prefill_s(turn, turn.missing_tokens)

    def _plan_reads(self) -> list[Turn]:
        """Give up on the disk for turns that a rebuild serves better. Returns those whose reads must start now."""
        rank, reads, urgent, disk_s = self.rank, [], 0, 0.0
        for turn, needs in self.held.items():
            if not needs.stored_tokens:
                continue
            read_s = needs.stored_tokens * rank.disk_read_token_s
            left_s = turn.arrived_at + self.settings.max_wait_s - self.now
            pays = disk_s + read_s < left_s and disk_pays(needs.stored_tokens, rank, self.tracker)
            pays = pays and needs.stored_tokens <= rank.tiers["dram"].capacity_tokens
            if needs.is_warm or not (pays or self.view.is_being_read(turn.program)):
                self.held[turn] = replace(needs, stored_tokens=0)
                continue
            reads.append(turn)
            disk_s += read_s
            if disk_s + _READ_LEAD_S >= left_s:
                urgent = len(reads)
        return reads[:urgent]

    def _rush(self) -> bool:
        """Feed in the due turns as fast as the engine takes them. While any are left, nothing else enters.

        Were they let in at once, later turns would wait as long, but inside the engine, where they fill its memory.
        """
        settings = self.settings
        for turn in self._due():
            if self.now >= turn.arrived_at + settings.max_wait_s:
                self._admit(turn, "deadline")
            elif self.backlog_s > settings.prefill_backlog_s or self.queued >= settings.queue_turns:
                warm = self._warm()
                self.decision.parked += [last.program for last in warm[int(len(warm) * (1 - _PARKED_SHARE)) :]]
                self.decision.closed_ranks.add(self.rank.rank)
                self.decision.obstacle = "rush"
                return True
            elif self.held[turn].stored_tokens:
                self._fetch(turn)
            else:
                self._admit(turn, "deadline")
        return False

    def _due(self) -> list[Turn]:
        """The oldest turns, up to the last that has waited its limit or would be late with all before it served."""
        settings, hit_s, count = self.settings, self.tracker.prefill.queued_hit_s, 0
        first_token_at = self.now + self.backlog_s + self.queued * hit_s
        for position, (turn, needs) in enumerate(self.held.items(), 1):
            first_token_at += hit_s + self._prefill_s(turn, needs.computed_tokens)
            deadline = turn.arrived_at + settings.max_wait_s
            # What is built with a disk behind it is kept, so putting it off saves no later rebuild.
            is_kept = self.has_disk and not needs.is_warm and not needs.stored_tokens
            late_s = settings.max_wait_s * (-settings.build_lead if is_kept else settings.overrun)
            if self.now >= deadline or first_token_at >= deadline + late_s:
                count = position
        return list(self.held)[:count]

    def _next_up(self) -> list[Turn]:
        """The cold turns that have waited so long that room is made for them."""
        return [turn for turn in self._cold() if self._share_waited(turn) > 1 - self.settings.rotation_share]

    def _pass_warm(self, next_up: list[Turn]) -> None:
        """Programs that never pause for long make room only if they are stopped, so that they can go to disk."""
        short_tokens = 0.0
        if next_up and not self._is_slack():
            short_tokens = sum(self.held[turn].missing_tokens for turn in next_up) - self.room_tokens
        for turn in self._warm():
            if short_tokens > 0 and self._share_waited(turn) < self.settings.rotation_share:
                self.decision.parked.append(turn.program)
                self.decision.obstacle = "rush"
                short_tokens -= self.view.footprint_tokens(turn.program)
            else:
                self._admit(turn, "warm")
        if short_tokens > 0:
            self.decision.closed_ranks.add(self.rank.rank)

    def _in_order(self) -> list[Turn]:
        if self.tracker.is_one_shot:
            return self._cold()
        if self.has_disk:
            return sorted(self._cold(), key=self._cost_s)
        # The largest go first, so that those left to be evicted and rebuilt are the cheapest for their size.
        return sorted(self._cold(), key=lambda turn: self.held[turn].missing_tokens, reverse=True)

    def _hand_out_room(self, turns: list[Turn]) -> None:
        settings, decision, is_one_shot = self.settings, self.decision, self.tracker.is_one_shot

        def fits(turn: Turn) -> bool:
            # When nobody comes back, there is no idle program or warm turn to protect.
            return is_one_shot or self.held[turn].missing_tokens <= self.room_tokens

        def is_ready(turn: Turn) -> bool:
            # A read that has not begun by now has been refused, or is behind others.
            is_overdue = self.now - turn.arrived_at > _READ_START_S and not self.view.is_being_read(turn.program)
            return is_overdue or not self.held[turn].stored_tokens

        if self.is_idle and (ready := list(filter(is_ready, turns))):
            turn = next(filter(fits, ready), min(ready, key=lambda turn: self.held[turn].missing_tokens))
            turns.remove(turn)
            self._admit(turn, "idle")

        for turn in turns:
            if self.held[turn].stored_tokens:
                decision.obstacle = "disk_read" if fits(turn) else "no_room"
                if (fits(turn) or self.is_idle) and self.queued + len(decision.fetches) < settings.queue_turns:
                    self._fetch(turn)
            elif locked_share(self.rank) > settings.thresholds.theta_crit:
                decision.obstacle = "hbm_locked"
            elif not is_one_shot and self.backlog_s > settings.prefill_backlog_s:
                decision.obstacle = "prefill_backlog"
            elif not fits(turn):
                decision.obstacle = "no_room"
            else:
                self._admit(turn, "room")

    def _is_slack(self) -> bool:
        return self.is_idle or (locked_share(self.rank) < self.settings.slack_locked_share and not self.queued)

    def _warm(self) -> list[Turn]:
        return [turn for turn, needs in self.held.items() if needs.is_warm]

    def _cold(self) -> list[Turn]:
        fetches = self.decision.fetches
        return [turn for turn, needs in self.held.items() if not needs.is_warm and turn.program.id not in fetches]

    def _share_waited(self, turn: Turn) -> float:
        return (self.now - turn.arrived_at) / self.settings.max_wait_s

    def _cost_s(self, turn: Turn) -> float:
        """Its prefill, and a guess at its decoding, which costs by the token of context."""
        decode_s = turn.prompt_tokens * self.tracker.prefill.seconds(0, 1)
        return self._prefill_s(turn, self.held[turn].computed_tokens) + decode_s

    def _fetch(self, turn: Turn) -> None:
        fetches = self.decision.fetches
        self.decision.obstacle = "disk_read"
        if turn.program.id not in fetches and (
            len(fetches) < self.settings.fetch_turns or self.view.is_being_read(turn.program)
        ):
            fetches[turn.program.id] = None
            self.room_tokens -= self.held[turn].missing_tokens

    def _admit(self, turn: Turn, grounds: Grounds) -> None:
        missing_tokens = self.held.pop(turn).missing_tokens
        self.decision.admissions.append(Admission(turn, grounds, missing_tokens))
        self.room_tokens -= missing_tokens
        self.backlog_s += self._prefill_s(turn, missing_tokens)
        self.queued += 1
        self.is_idle = False

    def _prefill_s(self, turn: Turn, computed_tokens: int) -> float:
        return self.tracker.prefill.seconds(turn.prompt_tokens - computed_tokens, turn.prompt_tokens)
