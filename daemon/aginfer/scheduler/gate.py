"""Which held turns enter one data-parallel rank. Warm ones pass, and cold ones wait in line for room or a swap."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from aginfer.scheduler.budget import Outlook, SwapBudget
from aginfer.scheduler.capacity import Capacity
from aginfer.scheduler.classes import TrafficClass
from aginfer.scheduler.forecast import forecast
from aginfer.scheduler.line import Line
from aginfer.scheduler.model import Turn
from aginfer.scheduler.needs import Need
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shares import Shares
from aginfer.scheduler.spacing import Spacing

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
        self._spacing = Spacing(settings.target_wait_s)
        self._was_idle = self._on_credit = self._may_pass = False
        self._now, self._outlook = 0.0, Outlook()
        self._head: Need | None = None
        self._overdue: list[Need] = []
        self._late: dict[TrafficClass, set[Turn]] = defaultdict(set)
        self.warm: dict[Turn, Need] = {}
        self.cold: dict[Turn, Need] = {}
        """The line, in order."""
        self.reading: dict[Turn, Need] = {}
        """Those that have left the line, and pass as warm once they have been read from disk."""
        self.expected_at: dict[Turn, float] = {}

    @property
    def is_due(self) -> bool:
        """Whether the line must move now, for all of it to be served by its deadlines."""
        return any(turns and not self._is_capped(each) for each, turns in self._late.items())

    def plan(self, needs: list[Need], capacity: Capacity, now: float) -> None:
        waiting_share = min(1.0, len(self.cold) / max(1, capacity.contexts))
        was_full = any(self._engine_obstacle(need) == "engine_full" for need in self.warm.values())
        part = self._shares.part_of({need.account for need in self.cold.values()}) or 1.0
        self._budget.earn(now, self._outlook, waiting_share, part, was_idle=self._was_idle, was_full=was_full)
        self._spacing.advance(now)
        self.capacity, self._now, was_reading, cold = capacity, now, self.reading, []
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
        self.cold = {need.turn: need for need in self._line.order(cold, now)}
        self._look_ahead()

    def _look_ahead(self) -> None:
        """Turns whose class is at its cap take no part, but are late as soon as it is not."""
        moving = [need for need in self.cold.values() if not self._is_capped(need.turn.terms.traffic_class)]
        expected_at, self._outlook = forecast(moving, self.capacity, self._budget, self._now)
        self.expected_at = dict.fromkeys(self.cold, self._now) | expected_at
        self._late.clear()
        for turn, need in self.cold.items():
            if self.expected_at[turn] >= need.deadline:
                self._late[turn.terms.traffic_class].add(turn)
        self._may_pass = not self.is_due
        # A class that is late borrows against the waits of a lighter one.
        lightest = min((need.account.weight for need in moving), default=math.inf)
        self._on_credit = any(each.weight > lightest and not self._is_capped(each) for each in self._late)

    def add_warm(self, need: Need) -> None:
        self.warm[need.turn] = need

    def remove(self, turn: Turn, unforeseen_s: float = 0.0) -> None:
        """`unforeseen_s` went to rebuilding what the turn was expected to find."""
        if turn in self.capacity.turns:
            self._budget.spend_on_warm(unforeseen_s)
        for waiting in (self.warm, self.cold, self.reading):
            waiting.pop(turn, None)
        self._late[turn.terms.traffic_class].discard(turn)
        self.capacity.leave(turn)

    def release(self) -> list[Admission]:
        admissions = [self._admit(need, grounds) for need, grounds in self._ready()]
        self._was_idle, self._may_pass = not self.capacity.turns, False
        self._head = next(self._front(), None)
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
        return "in_line" if self.is_due and need is not self._head else self._obstacle(need)

    def _ready(self) -> Iterator[tuple[Need, Grounds]]:
        while self._overdue:
            yield self._overdue.pop(0), "deadline"
        warm, head = sorted(self.warm.values(), key=self._engine_order), next(self._front(), None)
        ahead = bisect_left(warm, self._engine_order(head), key=self._engine_order) if head else 0
        yield from self._passing(warm[:ahead])
        while need := next((need for need in self._front() if self._obstacle(need) is None), None):
            self._line.note_served(self.cold.pop(need.turn))
            self._late[need.turn.terms.traffic_class].discard(need.turn)
            if need.stored_tokens:
                self._read(need)
            else:
                yield need, "idle" if not self.capacity.turns else "room" if self.capacity.fits(need) else "deadline"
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
        if self._is_capped(need.turn.terms.traffic_class):
            return "class_cap"
        return "fair_share" if need.account in self._spacing.rest_s and self.capacity.turns else None

    def _obstacle(self, need: Need) -> Obstacle | None:
        capacity, settings, fits = self.capacity, self._settings, self.capacity.fits(need)
        if need.stored_tokens:
            may_swap = self.is_due and capacity.rank.disk_allowance_tokens is not None and not capacity.disk_keeps
            if not fits and not may_swap:
                return "no_room"
            return "disk_read" if capacity.reads_s > settings.lookahead_s else None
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
        if self._is_capped(need.turn.terms.traffic_class):
            return "class_cap"
        is_flooding = self._spacing.small_s.get(need.account, 0.0) > _BACKLOG_SHARE * self._settings.target_wait_s
        if is_flooding and need.is_warm and need.is_miss and self.capacity.turns:
            return "prefill_backlog"
        # KV that queues in the engine cannot go to disk, and so keeps the line from its room.
        rank, fill = self.capacity.rank, 1.0 if self.capacity.disk_keeps else self._settings.engine_fill
        fill *= max(_LEAST_FAVOUR, need.account.favour)
        is_full = rank.queued and self.capacity.engine_tokens >= fill * rank.tiers["hbm"].capacity_tokens
        return "engine_full" if is_full else None

    def _is_capped(self, traffic_class: TrafficClass) -> bool:
        cap = traffic_class.max_running
        return cap is not None and self.capacity.class_turns[traffic_class.name] >= cap

    def _admit(self, need: Need, grounds: Grounds) -> Admission:
        capacity, turn = self.capacity, need.turn
        if need.is_warm:
            self._budget.spend_on_warm(need.rebuild_s)
        else:
            self._budget.spend(need.price_s(fits=self.capacity.fits(need)))
            capacity.backlog_s += need.prefill_s
        self._shares.charge(need.account, need.prefill_s)
        self._spacing.count(need)
        capacity.take_room(need)
        capacity.enter(turn, need.missing_tokens + min(need.cached_tokens, turn.repeated_tokens))
        return Admission(turn, grounds, need.cached_tokens)

    def _read(self, need: Need) -> None:
        self.capacity.take_room(need)
        self.capacity.reads_s += need.read_s
        self.reading[need.turn] = need

    def _engine_order(self, need: Need) -> tuple[float, float, float]:
        """Who gets the room in a full engine, warm or cold. No priority passes a turn that is past its deadline."""
        priority = math.inf if self._now >= need.deadline else need.turn.terms.priority
        return -need.account.favour, -priority, need.turn.queued_at
