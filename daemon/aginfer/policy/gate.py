"""Which held turns enter one data-parallel rank. Warm ones pass, and cold ones wait in line for room or a swap."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from aginfer.policy.budget import SwapBudget
from aginfer.policy.capacity import Capacity
from aginfer.policy.forecast import forecast
from aginfer.policy.line import Line
from aginfer.policy.needs import Need
from aginfer.policy.settings import PolicySettings
from aginfer.policy.shares import Shares
from aginfer.programs.model import Turn

Grounds = Literal["open", "warm", "room", "idle", "deadline"]
Obstacle = Literal[
    "no_room",
    "swap_budget",
    "in_line",
    "disk_read",
    "prefill_backlog",
    "hbm_locked",
    "engine_full",
    "class_cap",
    "fair_share",
]

_BACKLOG_SHARE = 0.01
"""A cold turn enters when the one before it has this share of the target wait to go, so warm ones get in between."""
_LEAST_FAVOUR = 0.7
"""An account that is ahead finds the engine full sooner, but not so soon that batches shrink."""


@dataclass(frozen=True, slots=True)
class Admission:
    turn: Turn
    grounds: Grounds
    cached_tokens: int = 0


class Gate:
    """A pass calls `plan`, and then `release`. Between passes, turns that come and go call only for the latter."""

    capacity: Capacity

    def __init__(self, settings: PolicySettings, shares: Shares) -> None:
        self._settings = settings
        self._shares = shares
        self._line = Line()
        self._budget = SwapBudget(settings)
        self._was_idle = self._on_credit = self._may_pass = False
        self._longest_wait_s = 0.0
        self._overdue: list[Need] = []
        self._late: dict[Turn, Need] = {}
        self.warm: dict[Turn, Need] = {}
        self.cold: dict[Turn, Need] = {}
        """The line, in order."""
        self.reading: dict[Turn, Need] = {}
        """Those that have left the line, and pass as warm once they have been read from disk."""
        self.expected_at: dict[Turn, float] = {}

    @property
    def is_due(self) -> bool:
        """Whether the line must move now, for all of it to be served by its deadlines."""
        return bool(self._late)

    def plan(self, needs: list[Need], capacity: Capacity, now: float) -> None:
        waiting_share = min(1.0, len(self.cold) / max(1, capacity.contexts))
        was_full = any(self._engine_obstacle(need) == "engine_full" for need in self.warm.values())
        part = self._shares.part_of({need.account for need in self.cold.values()}) or 1.0
        self._budget.earn(now, self._longest_wait_s, waiting_share, part, was_idle=self._was_idle, was_full=was_full)
        self.capacity, was_reading, cold = capacity, self.reading, []
        self.warm, self.reading, self._overdue = {}, {}, []
        for need in needs:
            if now >= self._settings.limit(need.turn):
                self._overdue.append(need)
            elif need.is_warm:
                self.warm[need.turn] = need
            elif need.stored_tokens and need.turn in was_reading:
                self._read(need)
            else:
                cold.append(need)
        line = self._line.order(cold, now)
        self.cold = {need.turn: need for need in line}
        self.expected_at = forecast(line, capacity, self._budget, now)
        self._longest_wait_s = max((at - turn.queued_at for turn, at in self.expected_at.items()), default=0.0)
        self._late = {need.turn: need for need in line if self.expected_at[need.turn] >= need.deadline}
        self._may_pass = not self._late
        # A class that is late borrows against the waits of a lighter one.
        lightest = min((need.account.weight for need in line), default=0.0)
        self._on_credit = any(need.account.weight > lightest for need in self._late.values())

    def add_warm(self, need: Need) -> None:
        self.warm[need.turn] = need

    def remove(self, turn: Turn) -> None:
        for waiting in (self.warm, self.cold, self.reading, self._late):
            waiting.pop(turn, None)
        self.capacity.leave(turn)

    def release(self) -> list[Admission]:
        admissions = [self._admit(need, grounds) for need, grounds in self._ready()]
        self._was_idle, self._may_pass = not self.capacity.turns, False
        return admissions

    def obstacle(self, turn: Turn) -> Obstacle | None:
        if turn in self.reading:
            return "disk_read"
        if need := self.warm.get(turn):
            return self._engine_obstacle(need)
        if (need := self.cold.get(turn)) is None:
            return None
        if aside := self._stands_aside(need):
            return aside
        return "in_line" if self.is_due and need is not next(self._front()) else self._obstacle(need)

    def _ready(self) -> Iterator[tuple[Need, Grounds]]:
        while self._overdue:
            yield self._overdue.pop(0), "deadline"
        warm, head = sorted(self.warm.values(), key=_engine_order), next(self._front(), None)
        ahead = bisect_left(warm, _engine_order(head), key=_engine_order) if head else 0
        yield from self._passing(warm[:ahead])
        while need := next((need for need in self._front() if self._obstacle(need) is None), None):
            self._line.note_served(self.cold.pop(need.turn))
            self._late.pop(need.turn, None)
            if need.stored_tokens:
                self._read(need)
            else:
                yield need, "idle" if not self.capacity.turns else "room" if self._fits(need) else "deadline"
        yield from self._passing(warm[ahead:])

    def _passing(self, warm: list[Need]) -> Iterator[tuple[Need, Grounds]]:
        return ((self.warm.pop(need.turn), "warm") for need in warm if self._engine_obstacle(need) is None)

    def _front(self) -> Iterator[Need]:
        """The head of the line. While nobody is due, a pass also looks behind it for turns that fit."""
        for need in self.cold.values():
            if not self._stands_aside(need):
                yield need
                if not self._may_pass:
                    return

    def _stands_aside(self, need: Need) -> Obstacle | None:
        """What is its own class's or key's doing must hold up no other's."""
        if self._is_capped(need):
            return "class_cap"
        return "fair_share" if need.account.is_resting and self.capacity.turns else None

    def _obstacle(self, need: Need) -> Obstacle | None:
        capacity, settings, fits = self.capacity, self._settings, self._fits(need)
        if need.stored_tokens:
            return "no_room" if not fits else "disk_read" if capacity.reads_s > settings.lookahead_s else None
        if not capacity.turns:
            return None
        if not fits and (capacity.disk_keeps or not self.is_due):
            return "no_room"
        hbm = capacity.rank.tiers["hbm"]
        if not self.is_due and hbm.locked_tokens > settings.thresholds.theta_crit * hbm.capacity_tokens:
            return "hbm_locked"
        if need.price_s(fits=fits) and not self._budget.allows(on_credit=self._on_credit):
            return "swap_budget"
        if capacity.backlog_s > _BACKLOG_SHARE * settings.target_wait_s:
            return "prefill_backlog"
        return self._engine_obstacle(need)

    def _engine_obstacle(self, need: Need) -> Obstacle | None:
        if self._is_capped(need):
            return "class_cap"
        is_flooding = need.is_miss and need.account.small_s > _BACKLOG_SHARE * self._settings.target_wait_s
        if is_flooding and need.is_warm and self.capacity.turns:
            return "prefill_backlog"
        # KV that queues in the engine cannot go to disk, and so keeps the line from its room.
        rank, fill = self.capacity.rank, 1.0 if self.capacity.disk_keeps else self._settings.engine_fill
        fill *= max(_LEAST_FAVOUR, need.account.favour)
        is_full = rank.queued and self.capacity.engine_tokens >= fill * rank.tiers["hbm"].capacity_tokens
        return "engine_full" if is_full else None

    def _is_capped(self, need: Need) -> bool:
        traffic_class = need.turn.terms.traffic_class
        cap = traffic_class.max_running
        return cap is not None and self.capacity.class_turns[traffic_class.name] >= cap

    def _fits(self, need: Need) -> bool:
        return need.missing_tokens <= self.capacity.room_tokens

    def _admit(self, need: Need, grounds: Grounds) -> Admission:
        capacity, turn = self.capacity, need.turn
        self._budget.spend(need.price_s(fits=need.is_warm or self._fits(need)))
        self._shares.charge(need.account, need.prefill_s)
        capacity.room_tokens -= need.missing_tokens
        if not need.is_warm:
            capacity.backlog_s += need.prefill_s
            self._shares.rest_after(need.account, need.prefill_s)
        elif need.is_miss:
            self._shares.count_small(need.account, need.prefill_s)
        capacity.enter(turn, need.missing_tokens + min(need.cached_tokens, turn.repeated_tokens))
        return Admission(turn, grounds, need.cached_tokens)

    def _read(self, need: Need) -> None:
        self.capacity.room_tokens -= need.missing_tokens
        self.capacity.reads_s += need.read_s
        self.reading[need.turn] = need


def _engine_order(need: Need) -> tuple[float, float]:
    """Who gets the room in a full engine, warm or cold."""
    return -need.account.favour, need.turn.queued_at
