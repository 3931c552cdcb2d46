"""Which held turns enter the engine now, and which are fetched from disk first."""

from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Literal

from aginfer.policy.line import Line
from aginfer.policy.needs import Needs, needs_of
from aginfer.policy.ranking import Ranking, disk_pays
from aginfer.policy.reads import plan_reads, reads_for_queue
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView, locked_share, memory_tokens
from aginfer.programs.model import Program, Turn
from aginfer.programs.tracker import Tracker
from aginfer.protocol import RankState

Grounds = Literal["open", "warm", "room", "idle", "deadline"]
Obstacle = Literal["no_room", "hbm_locked", "prefill_backlog", "disk_read", "rush"]

_READ_START_S = 2.0
"""How long an order to read may take to show in a reading."""
_BACK_SAMPLES = 32
"""The back of the line is judged by this many of its turns."""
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
    fetches: list[str] = field(default_factory=list)
    """Programs that are to be read from disk now, in order."""
    parked: list[Program] = field(default_factory=list)
    """Warm programs that wait for older turns, and may go to disk meanwhile."""
    closed_ranks: set[int] = field(default_factory=set)
    """Those on which even a warm turn has to wait for a pass."""
    obstacle: Obstacle | None = None
    """What holds the others."""
    next_deadline: float = float("inf")


def decide_gate(
    view: EngineView, tracker: Tracker, line: Line, ranking: Ranking, settings: PolicySettings, now: float
) -> GateDecision:
    decision = GateDecision()
    held: dict[int, dict[Turn, Needs]] = {}
    for turn in line.front:
        held.setdefault(view.home(turn.program).rank, {})[turn] = needs_of(turn, view, settings)
    for rank in view.state.ranks:
        fetches = dict.fromkeys(reads_for_queue(rank, view, tracker, settings))
        if rank.rank in held:
            # Programs with no KV are shared out evenly among the ranks.
            back = line.back[:: len(view.state.ranks)]
            _RankGate(rank, held[rank.rank], back, fetches, view, tracker, settings, now, decision).decide(ranking)
        decision.fetches += fetches
    if line.back and decision.admissions:
        decision.next_deadline = now
    return decision


@dataclass
class _RankGate:
    """One pass over the held turns of one data-parallel rank, which come oldest first."""

    rank: RankState
    held: dict[Turn, Needs]
    back: list[Turn]
    fetches: dict[str, None]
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
        reads = plan_reads(self.held, self.rank, self.view, self.tracker, self.now)
        for turn in reads.forgone:
            self.held[turn] = replace(self.held[turn], stored_tokens=0)
        for turn in [turn for turn in self.held if self.view.is_being_read(turn.program)] + reads.urgent:
            self._fetch(turn)
        if self.has_disk:
            for turn in filter(self._is_out_of_patience, self._warm()):
                self._admit(turn, "warm")
        if not self._rush() and self.held:
            next_up = self._next_up() if self.has_disk else []
            self._pass_warm(next_up)
            self._hand_out_room(next_up or self._in_order())
        if self.held:
            self.decision.next_deadline = min(self.decision.next_deadline, next(iter(self.held.values())).deadline)

    def _take_stock(self, ranking: Ranking) -> None:
        rank, view, settings = self.rank, self.view, self.settings
        self.room_tokens = memory_tokens(rank) * settings.fill - ranking.committed_tokens[rank.rank]
        self.has_disk = disk_pays(max(turn.prompt_tokens for turn in self.held), rank, self.tracker)
        self.is_idle = rank.rank not in ranking.busy_ranks
        self.queued = rank.queued
        for turn in self.tracker.prefilling:
            if view.home(turn.program) is rank:
                self.queued += (turn.admitted_at or 0.0) >= view.read_at
                # A reply that is not streamed shows no first token, so the engine's word counts too.
                is_waiting = rank.queued and view.cached_tokens(turn.program) < turn.prompt_tokens * 0.9
                if is_waiting or not view.has_seen(turn):
                    self.backlog_s += self._prefill_s(turn, turn.missing_tokens)

    def _is_out_of_patience(self, turn: Turn) -> bool:
        """A long wait is most of the time of a program with few turns, and serving it costs the others little."""
        settings = self.settings
        return self._share_waited(turn) > settings.patience + settings.patience_per_turn * turn.program.recent_turns

    def _rush(self) -> bool:
        """Feed in the due turns as fast as the engine takes them. Returns whether some are left."""
        settings = self.settings
        for turn in self._due():
            if self.now >= self.held[turn].deadline:
                self._admit(turn, "deadline")
            elif self.backlog_s > settings.prefill_backlog_s or self.queued >= settings.queue_turns:
                self._give_way_to(turn)
                return True
            elif self.held[turn].stored_tokens:
                self._fetch(turn)
            else:
                self._admit(turn, "deadline")
        return False

    def _give_way_to(self, due: Turn) -> None:
        """Were warm turns let in, they would wait as long, but inside the engine, where they fill its memory."""
        warm, self.decision.obstacle = self._warm(), "rush"
        if self._share_waited(due) < self.settings.rush_hold_share:
            for turn in warm:
                self._admit(turn, "warm")
        else:
            self.decision.parked += [turn.program for turn in warm[int(len(warm) * (1 - _PARKED_SHARE)) :]]
            self.decision.closed_ranks.add(self.rank.rank)

    def _due(self) -> list[Turn]:
        """The oldest turns, up to the last that has waited its limit or would be late with all before it served."""
        hit_s, count = self.tracker.prefill.queued_hit_s, 0
        first_token_at = self.now + self.backlog_s + self.queued * hit_s
        for position, (turn, needs) in enumerate(self.held.items(), 1):
            first_token_at += hit_s + self._prefill_s(turn, needs.computed_tokens)
            if self.now >= needs.deadline or self._is_late(needs, first_token_at):
                count = position
        stride = len(self.back) // _BACK_SAMPLES + 1
        for turn in self.back[stride - 1 :: stride]:
            first_token_at += stride * (hit_s + self._prefill_s(turn, turn.prompt_tokens))
            if self._is_late(needs_of(turn, self.view, self.settings), first_token_at):
                return list(self.held)
        return list(self.held)[:count]

    def _is_late(self, needs: Needs, first_token_at: float) -> bool:
        settings = self.settings
        # What is built with a disk behind it is kept, so putting it off saves no later rebuild.
        is_kept = self.has_disk and not needs.is_warm and not needs.stored_tokens
        late_share = -settings.build_lead if is_kept else settings.overrun
        return first_token_at >= needs.deadline + late_share * settings.max_wait_s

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
            # Cheap turns keep throughput up, and a program that has had few turns suffers most from a wait.
            return sorted(self._cold(), key=lambda turn: self._cost_s(turn) * sqrt(1 + turn.program.recent_turns))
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
                if (fits(turn) or self.is_idle) and self.queued + len(self.fetches) < settings.queue_turns:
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
        return [turn for turn, needs in self.held.items() if not needs.is_warm and turn.program.id not in self.fetches]

    def _share_waited(self, turn: Turn) -> float:
        return (self.now - turn.arrived_at) / self.settings.max_wait_s

    def _cost_s(self, turn: Turn) -> float:
        """Its prefill, and a guess at its decoding, which costs by the token of context."""
        decode_s = turn.prompt_tokens * self.tracker.prefill.seconds(0, 1)
        return self._prefill_s(turn, self.held[turn].computed_tokens) + decode_s

    def _fetch(self, turn: Turn) -> None:
        fetches, self.decision.obstacle = self.fetches, "disk_read"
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
