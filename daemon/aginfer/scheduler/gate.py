"""Which held turns enter one data-parallel rank, and why the others wait.

1. The *fill* is the KV of the turns in the engine, over HBM. Nothing enters an engine that is full.
2. A *warm* turn, whose KV is in memory, needs nothing more. What it misses is charged to the budget.
3. *Cold* turns wait in one *line*. Its head enters if memory has room for it, or else if the budget is not in debt.
   One cold prefill runs at a time. Turns on disk pass a head for which no tier has room.
4. The *budget* is GPU time. It earns what the batch leaves unused, or what the line needs to meet its target.

`_obstacle` has every reason for which a turn is held.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.needs import Need
from aginfer.scheduler.programs import Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shares import Account, FairQueue, Shares
from aginfer.scheduler.view import Snapshot, memory_tokens

Grounds = Literal["open", "warm", "room", "budget", "idle", "deadline"]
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
    "no_state",
]
_LEAST_MISS_SHARE = 0.5
"""Of the GPU, what an account's misses may take however small its share is, since others seldom use all of theirs."""


@dataclass(frozen=True, slots=True)
class Admission:
    turn: Turn
    grounds: Grounds
    cached_tokens: int = 0


class Budget:
    """Seconds of GPU time for turns that push others out of memory."""

    def __init__(self) -> None:
        self.balance_s = 0.0
        self._most_s = 0.0
        self._for_warm_s = 0.0
        """What warm turns may still be charged. They do not ask first, so the line is left half of all earnings."""

    def earn(self, seconds: float, most_s: float) -> None:
        self._most_s = most_s
        self._for_warm_s = min(most_s, self._for_warm_s + seconds / 2)
        self.spend(-seconds)

    def allows(self, *, on_credit: bool) -> bool:
        """Whatever the next turn costs, so that a large one is never passed over."""
        return self.balance_s >= -self._most_s * on_credit

    def spend(self, seconds: float) -> float:
        """Returns what was taken. Debt is bounded too, since a young cost model can be far out."""
        before_s, self.balance_s = self.balance_s, max(-2 * self._most_s, min(self._most_s, self.balance_s - seconds))
        return before_s - self.balance_s

    def spend_on_warm(self, seconds: float) -> None:
        seconds = min(seconds, self._for_warm_s)
        self._for_warm_s -= seconds
        self.spend(seconds)


class Batch:
    """The turns that are in the engine."""

    def __init__(self, snapshot: Snapshot, earlier: "Batch | None") -> None:
        self._rank = snapshot.rank
        self._turns: dict[Turn, tuple[float, str]] = {}
        self.by_class: Counter[str] = Counter()
        self.tokens = 0.0
        for turn in snapshot.in_engine:
            self.add(turn, snapshot.working_set[turn.context] / len(turn.context.turns))
        # Replies that outgrow what was expected show only in the engine's own count, and so do other clients' requests.
        self._unexpected_tokens: float = max(0.0, self._rank.tiers["hbm"].locked_tokens - self.tokens)
        if earlier is not None and earlier._rank is self._rank:
            self._unexpected_tokens = earlier._unexpected_tokens

    def __len__(self) -> int:
        return len(self._turns)

    def __iter__(self) -> Iterator[Turn]:
        return iter(self._turns)

    @property
    def fill(self) -> float:
        by_tokens = (self.tokens + self._unexpected_tokens) / self._rank.tiers["hbm"].capacity_tokens
        return max(by_tokens, len(self._turns) / (self._rank.max_running or math.inf))

    def add(self, turn: Turn, prompt_tokens: float) -> None:
        tokens, name = self._turns[turn] = prompt_tokens + turn.expected_output_tokens, turn.terms.traffic_class.name
        self.tokens += tokens
        self.by_class[name] += 1

    def discard(self, turn: Turn) -> None:
        if turn in self._turns:
            tokens, name = self._turns.pop(turn)
            self.tokens -= tokens
            self.by_class[name] -= 1


class Gate:
    """Each pass gives it a new snapshot. Until the next, it keeps the accounts itself as turns come and go."""

    def __init__(self, settings: PolicySettings, costs: CostModel, shares: Shares, snapshot: Snapshot) -> None:
        self._settings = settings
        self._costs = costs
        self._shares = shares
        self._queue = FairQueue(shares)
        self._prefills: dict[Turn, tuple[float, int]] = {}
        """The cold prefills that may still be running: when each starts, and from which token."""
        self._rests_until: dict[Account, float] = {}
        """When each account's next miss may start."""
        self._paid_s: dict[Turn, float] = {}
        self._rested_s: dict[Turn, float] = {}
        """The GPU time that open turns were charged to the budget, and to their accounts' rests."""
        self._overdue: list[Need] = []
        self._on_credit = False
        self._sated: bool | None = None
        """What `_is_sated` found, until a turn comes or goes."""
        self.snapshot = snapshot
        self.budget = Budget()
        self.batch = Batch(snapshot, None)
        self.room_tokens = snapshot.room_tokens
        self._disk_room_tokens = 0.0
        """With `room_tokens`, the room in all tiers."""
        self.warm: dict[Turn, Need] = {}
        self.line: dict[Turn, Need] = {}
        """In order."""
        self.reading: dict[Turn, Need] = {}
        """Those that have left the line, and pass as warm once they have been read from disk."""
        self.served_s = 0.0
        """The reads and prefills of all the turns that have left the line."""

    def update(self, snapshot: Snapshot, needs: Iterable[Need], disk_room_tokens: float = 0.0) -> None:
        now, was_reading, cold = snapshot.now, self.reading, []
        self._sated = None
        self.budget.earn((now - self.snapshot.now) * self._earning_share(now), snapshot.refill_s)
        self.snapshot, self.batch, self.room_tokens = snapshot, Batch(snapshot, self.batch), snapshot.room_tokens
        self._disk_room_tokens = disk_room_tokens
        self._prefills = {turn: begun for turn, begun in self._prefills.items() if self._prefill_ends_at(turn) > now}
        self._rests_until = {account: at for account, at in self._rests_until.items() if at > now}
        self.warm, self.reading, self._overdue, self._sated = {}, {}, [], None
        for need in needs:
            if now >= self._settings.deadline(need.turn):
                self._overdue.append(need)
            elif self.is_warm(need):
                self.warm[need.turn] = need
            elif need.stored_tokens and need.turn in was_reading:
                self._read(need)
            else:
                cold.append(need)
        self.line = {need.turn: need for need in self._queue.order(cold, lambda need: self._is_late(need, now))}
        # A class that is late borrows against the waits of a lighter one.
        lightest = self._shares.lightest_weight
        self._on_credit = any(
            need.turn.terms.traffic_class.weight > lightest and self._is_late(need, now) for need in self.moving()
        )

    def add(self, need: Need, now: float) -> list[Admission]:
        """For a turn that has just arrived, which frees nobody else. A cold one is last in line until a pass."""
        self._sated = None
        if self.is_warm(need):
            self.warm[need.turn] = need
            return [] if self._obstacle(need, now) else [self._admit(need, "warm", now)]
        self.line[need.turn] = need
        return list(self._move_line(now)) if len(self.line) == 1 else []

    def remove(self, turn: Turn, missed_s: float, now: float) -> None:
        """`missed_s` went to rebuilding what the turn was expected to find."""
        # A turn cannot have cost more than its time in the engine, so one that is refused there costs nothing.
        spent_s = 0.0 if turn.admitted_at is None else now - turn.admitted_at
        self.budget.spend(min(0.0, spent_s - self._paid_s.pop(turn, 0.0)))
        if (unspent_s := self._rested_s.pop(turn, 0.0) - spent_s) > 0:
            self._rest(turn, -unspent_s, now)
        self.budget.spend_on_warm(missed_s)
        for each in (self.warm, self.line, self.reading, self._prefills):
            each.pop(turn, None)
        self.batch.discard(turn)
        self._sated = None

    def release(self, now: float) -> list[Admission]:
        """Warm turns and the head of the line take the places in the engine in one order."""
        admissions = [self._admit(need, "deadline", now) for need in self._overdue]
        self._overdue, self._sated = [], None
        place = partial(self._place_in_full_engine, now=now)
        warm, head = sorted(self.warm.values(), key=place), self._head(now)
        ahead = bisect_left(warm, place(head), key=place) if head and warm else 0
        admissions += (self._admit(need, "warm", now) for need in warm[:ahead] if not self._obstacle(need, now))
        admissions += self._move_line(now)
        admissions += (self._admit(need, "warm", now) for need in warm[ahead:] if not self._obstacle(need, now))
        return admissions

    @property
    def is_open(self) -> bool:
        """Whether it has a place, and no turn of its own that waits for one."""
        return not self.warm and not self.line and self.batch.fill < self._settings.full_fill

    def obstacles(self, turns: Iterable[Turn]) -> Iterator[Obstacle]:
        """What holds each."""
        now, head = self.snapshot.now, None
        for turn in turns:
            if (need := self.line.get(turn)) and (aside := self._stands_aside(need, now)):
                yield aside
            elif need and need is not (head := head or self._head(now)):
                yield "in_line"
            elif need := need or self.warm.get(turn):
                yield self._obstacle(need, now) or "in_line"
            else:
                yield "disk_read" if turn in self.reading else "in_line"

    def line_obstacle(self) -> Obstacle | None:
        """What holds the head of the line, and with it every turn that is `in_line`."""
        now = self.snapshot.now
        return self._obstacle(head, now) if (head := self._head(now)) else None

    def moving(self) -> Iterator[Need]:
        """The line, without the turns that only their class's cap holds."""
        return (need for need in self.line.values() if not self._is_capped(need))

    def front(self) -> list[Need]:
        """The turns in line that a disk should make room for now."""
        front, seconds, is_sated = [], 0.0, self._is_sated()
        all_room_tokens = self.room_tokens + self._disk_room_tokens
        for need in self.moving():
            if seconds >= self._settings.disk_lead_s or (is_sated and not self._is_late(need, self.snapshot.now)):
                break
            all_room_tokens -= 0 if need.stored_tokens else need.room_tokens
            if need.stored_tokens or all_room_tokens >= 0:
                front.append(need)
                seconds += need.read_s + need.prefill_s
        return front

    # The rules

    def is_warm(self, need: Need) -> bool:
        settings, turn = self._settings, need.turn
        if need.hit_tokens < settings.warm_share * turn.repeated_tokens:
            return False
        if not need.is_miss:
            return True
        small_tokens = settings.small_share * memory_tokens(self.snapshot.rank)
        return max(need.room_tokens, turn.prompt_tokens - need.hit_tokens) <= small_tokens

    def _obstacle(self, need: Need, now: float) -> Obstacle | None:
        """For a warm turn, or the head of the line."""
        settings, hbm = self._settings, self.snapshot.rank.tiers["hbm"]
        if aside := self._stands_aside(need, now):
            return aside
        if not self.batch and not (need.stored_tokens and self.reading):
            return None
        if need.turn not in self.warm:
            is_late = self._is_late(need, now)
            if not self._has_room(need) and not self.budget.allows(on_credit=self._on_credit):
                return "swap_budget" if is_late else "no_room"
            if need.stored_tokens:
                reads_s = sum(each.read_s for each in self.reading.values())
                return "disk_read" if reads_s > settings.disk_lead_s else None
            if hbm.locked_tokens > settings.thresholds.theta_crit * hbm.capacity_tokens and not is_late:
                return "hbm_locked"
            if self._prefills_end_at(now) - now > settings.prefill_lead_s:
                return "prefill_backlog"
        return "engine_full" if self.batch.fill >= settings.full_fill else None

    def _stands_aside(self, need: Need, now: float) -> Obstacle | None:
        """What is its own class's or key's doing holds up nobody behind it."""
        settings, terms = self._settings, need.turn.terms
        if self._is_capped(need):
            return "class_cap"
        if not self.batch:
            return None
        # A lighter class leaves no queue for a heavier one to wait behind, unless it has had less than its share.
        is_light = terms.traffic_class.weight < settings.heaviest_weight
        if is_light and self.batch.fill >= settings.light_fill and not self._shares.is_behind(terms.traffic_class):
            return "engine_full"
        if self._rests_until and (need.is_miss or need.turn not in self.warm):
            rest_s = self._rests_until.get(self._shares.account(terms), now) - now
            return "fair_share" if rest_s > settings.prefill_lead_s else None
        return None

    @property
    def spare_share(self) -> float:
        """Of the GPU. A small batch takes nearly as long as a large one, so this much can go to prefills for little."""
        return 0.0 if self._is_sated() else max(0.0, 1 - self.batch.fill / self._settings.fed_fill)

    def _earning_share(self, now: float) -> float:
        settings, needed = self._settings, 0.0
        # A class at its cap saves nothing up. But it has a place only for a moment, so a debt must be gone by then.
        for need in self.moving() if self.budget.allows(on_credit=False) else self.line.values():
            if needed >= settings.line_share:
                break
            target_s = settings.target_s(need.turn.terms.traffic_class)
            needed += settings.line_share if self._is_late(need, now) else self._price_s(need) / target_s
        return max(self.spare_share, min(settings.line_share, needed))

    def _place_in_full_engine(self, need: Need, now: float) -> tuple[float, float, float]:
        """First the account that is furthest behind its share. No priority passes a turn that is late."""
        terms = need.turn.terms
        priority = math.inf if self._is_late(need, now) else terms.priority
        return -self._shares.boost(terms), -priority, need.turn.queued_at

    # What the rules go by

    def _is_late(self, need: Need, now: float) -> bool:
        """Whether its first token would come after its target, if it entered now."""
        wait_s = now - need.turn.queued_at + need.read_s + need.prefill_s
        return wait_s >= self._settings.target_s(need.turn.terms.traffic_class)

    def _has_room(self, need: Need) -> bool:
        """What a crowded disk has left in memory is kept for its own turns, which trade places and add nothing."""
        return need.room_tokens <= self.room_tokens + (0 if need.stored_tokens else min(0.0, self._disk_room_tokens))

    def _is_capped(self, need: Need) -> bool:
        traffic_class = need.turn.terms.traffic_class
        cap = traffic_class.max_running
        return cap is not None and self.batch.by_class[traffic_class.name] >= cap

    def _is_sated(self) -> bool:
        """Whether the engine has more warm turns than it can take."""
        if self._sated is None:
            self._sated = any(self._obstacle(need, self.snapshot.now) == "engine_full" for need in self.warm.values())
        return self._sated

    def _price_s(self, need: Need) -> float:
        """Of entering without room. What is read from disk pushes as much out, which may have to be rebuilt."""
        return need.prefill_s + need.stored_tokens * self.snapshot.rebuild_token_s

    def _prefill_ends_at(self, turn: Turn) -> float:
        """By the latest costs, since a young cost model can be far out."""
        starts_at, hit_tokens = self._prefills[turn]
        return starts_at + self._costs.prefill_s(hit_tokens, turn.prompt_tokens)

    def _prefills_end_at(self, now: float) -> float:
        """While prefills seem to take no time, a whole line enters in one pass, and each turn asks."""
        return max([now, *map(self._prefill_ends_at, self._prefills)]) if self._costs.knows_prefill else now

    def _head(self, now: float) -> Need | None:
        """While the first waits for the budget because no tier has room for it, the first that is on disk."""
        line = (need for need in self.line.values() if not self._stands_aside(need, now))
        first = next(line, None)
        if first is None or first.stored_tokens or "disk" not in self.snapshot.rank.tiers or not self.batch:
            return first
        fits = first.room_tokens <= self.room_tokens + self._disk_room_tokens
        if fits or self.budget.allows(on_credit=self._on_credit):
            return first
        return next((need for need in line if need.stored_tokens), first)

    # The accounts

    def _move_line(self, now: float) -> Iterator[Admission]:
        while (head := self._head(now)) and not self._obstacle(head, now):
            self._queue.note_served(self.line.pop(head.turn))
            self.served_s += head.read_s + head.prefill_s
            if not (has_room := self._has_room(head)):
                self._paid_s[head.turn] = self.budget.spend(self._price_s(head))
            if head.stored_tokens:
                self._read(head)
            else:
                yield self._admit(head, "idle" if not self.batch else "room" if has_room else "budget", now)

    def _read(self, need: Need) -> None:
        self.room_tokens -= need.room_tokens
        self._disk_room_tokens += need.stored_tokens
        self.reading[need.turn] = need
        need.turn.disk_from = min(need.turn.disk_from, need.hit_tokens)

    def _admit(self, need: Need, grounds: Grounds, now: float) -> Admission:
        turn = need.turn
        if self.warm.pop(turn, None):
            self.budget.spend_on_warm(need.rebuild_s)
        elif grounds != "deadline":
            self._prefills[turn] = self._prefills_end_at(now), need.hit_tokens
        # Misses that have room cost the budget nothing, yet a flood of them would leave other accounts no GPU.
        if need.is_miss and self.batch and self._shares.account(turn.terms).share < 1:
            self._rested_s[turn] = min(need.prefill_s, self.snapshot.refill_s)
            self._rest(turn, self._rested_s[turn], now)
        self.room_tokens -= need.room_tokens
        self.batch.add(turn, turn.prompt_tokens - max(0, need.cached_tokens - turn.repeated_tokens))
        return Admission(turn, grounds, need.cached_tokens)

    def _rest(self, turn: Turn, gpu_s: float, now: float) -> None:
        account = self._shares.account(turn.terms)
        rest_s = gpu_s / max(account.share, _LEAST_MISS_SHARE)
        self._rests_until[account] = max(now, self._rests_until.get(account, now)) + rest_s
