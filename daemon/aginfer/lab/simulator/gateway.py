"""SGLang's gateway before several replicas. `verify/t23_replicas` checks the same rules on the real one."""

import copy
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Literal

from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.daemon import Daemon
from aginfer.lab.simulator.fronts import Front
from aginfer.lab.simulator.request import BlockPrompt, Request
from aginfer.scheduler.placement import REVIEW_INTERVAL_S, Report
from aginfer.scheduler.programs import landmarks

Rule = Literal["room", "requests"]
"""`room` is deploy/gateway/launch. `requests` pins a program where the fewest are open, and never asks for loads."""
_REQUEST_TOKENS = 1024
_MATCH_SHARE = 0.3
_HOT_RATIO, _LEAST_HOT_MARGIN = 1.5, 4
_RETRY_S = 0.01


@dataclass(frozen=True, kw_only=True)
class Fleet:
    replicas: int = 1
    rule: Rule = "room"
    join_s: float | None = None
    """When the last replica joins, if it is not there from the start."""
    fail_s: float | None = None
    """When the first one dies."""


@dataclass(frozen=True, slots=True)
class Stay:
    """A turn, and the replica that served it."""

    program: str
    replica: int
    done_s: float


@dataclass(eq=False)
class _Replica:
    number: int
    front: Front
    is_up: bool = True
    open: dict[Request, Request] = field(default_factory=dict)
    """Each client's request, and the attempt at it."""
    report: Report | None = None
    sent_since: int = 0
    """New programs since that report."""

    @property
    def queued_tokens(self) -> int:
        if (report := self.report) is None:
            return len(self.open) * _REQUEST_TOKENS
        unreported = max(self.sent_since, len(self.open) - report.running - report.held)
        return report.queued_tokens + (report.running + unreported) * _REQUEST_TOKENS


class Gateway:
    def __init__(self, clock: Clock, fleet: Fleet, fronts: list[Front], seed: int) -> None:
        self._clock = clock
        self._rule = fleet.rule
        self._rng = random.Random(seed)
        self._replicas = [_Replica(number, front) for number, front in enumerate(fronts)]
        self._pins: dict[str, _Replica] = {}
        self._holders: defaultdict[int, set[_Replica]] = defaultdict(set)
        """Where the prompts that it has placed went, by a hash of each prefix."""
        self.stays: list[Stay] = []
        if fleet.join_s is not None:
            self._replicas[-1].is_up = False
            clock.call_later(fleet.join_s, partial(setattr, self._replicas[-1], "is_up", True))
        if fleet.fail_s is not None:
            clock.call_later(fleet.fail_s, partial(self._fail, self._replicas[0]))
        if fleet.rule == "room":
            self._poll()

    def send(self, request: Request, tried: tuple[_Replica, ...] = ()) -> None:
        if request.has_left:
            return
        replica = self._pins.get(request.program)
        if replica is None or not replica.is_up or replica in tried:
            up = [each for each in self._replicas if each.is_up]
            replica = self._pins[request.program] = self._place(request, [r for r in up if r not in tried] or up)
        on_done, on_refused = partial(self._done, replica, request), partial(self._retry, replica, request, tried)
        replica.open[request] = attempt = replace(request, on_done=on_done, on_refused=on_refused)
        replica.front.send(attempt)

    def leave(self, request: Request) -> None:
        request.has_left = True
        replica = self._pins[request.program]
        if attempt := replica.open.pop(request, None):
            replica.front.leave(attempt)

    def disclose_return(self, program: str, at: float) -> None:
        if replica := self._pins.get(program):
            replica.front.disclose_return(program, at)

    def disclose_end(self, program: str) -> None:
        if replica := self._pins.pop(program, None):
            replica.front.disclose_end(program)

    def _place(self, request: Request, replicas: list[_Replica]) -> _Replica:
        """Among those that have had the start of the prompt, unless they have far more requests open than most."""
        self._rng.shuffle(replicas)
        if self._rule == "requests":
            return min(replicas, key=lambda replica: len(replica.open))
        mean = fmean(len(replica.open) for replica in replicas)
        most = max(_HOT_RATIO * mean, mean + max(_LEAST_HOT_MARGIN, 2 * mean**0.5))
        cool, holders = [each for each in replicas if len(each.open) <= most], self._holders_of(request.prompt)
        chosen = min([each for each in cool if each in holders] or cool, key=lambda replica: replica.queued_tokens)
        chosen.sent_since += 1
        for mark in request.prompt.marks():
            self._holders[mark].add(chosen)
        return chosen

    def _holders_of(self, prompt: BlockPrompt) -> set[_Replica]:
        matched = [mark for mark in prompt.marks() if mark in self._holders]
        blocks = landmarks(prompt.tokens)[len(matched) - 1] if matched else 0
        return self._holders[matched[-1]] if blocks * prompt.block_tokens > _MATCH_SHARE * prompt.tokens else set()

    def _done(self, replica: _Replica, request: Request) -> None:
        del replica.open[request]
        self.stays.append(Stay(request.program, replica.number, self._clock.now))
        request.on_done()

    def _retry(self, replica: _Replica, request: Request, tried: tuple[_Replica, ...]) -> None:
        del replica.open[request]
        self._clock.call_later(_RETRY_S, partial(self.send, request, (*tried, replica)))

    def _fail(self, replica: _Replica) -> None:
        """The gateway sends its open requests again, or their clients do."""
        replica.is_up = False
        for request, attempt in list(replica.open.items()):
            attempt.record = copy.copy(attempt.record)
            replica.front.leave(attempt)
            self._retry(replica, request, ())

    def _poll(self) -> None:
        daemons = {each: each.front for each in self._replicas if each.is_up and isinstance(each.front, Daemon)}
        for replica, daemon in daemons.items():
            replica.report, replica.sent_since = daemon.placement.report(), 0
        loads = [replica.report.load for replica in daemons if replica.report]
        for daemon in daemons.values():
            # Each daemon reads the gateway's table at a moment of its own.
            self._clock.call_later(self._rng.random() * REVIEW_INTERVAL_S, partial(daemon.placement.review, loads))
        self._clock.call_later(REVIEW_INTERVAL_S, self._poll)


def moves(stays: list[Stay]) -> dict[str, list[tuple[Stay, Stay]]]:
    """For each program that moved, its turns before and after each move."""
    latest: dict[str, Stay] = {}
    found: defaultdict[str, list[tuple[Stay, Stay]]] = defaultdict(list)
    for stay in stays:
        if (earlier := latest.get(stay.program)) and earlier.replica != stay.replica:
            found[stay.program].append((earlier, stay))
        latest[stay.program] = stay
    return found


@dataclass(frozen=True)
class FleetSummary:
    """Of the whole run."""

    turns_by_replica: list[int]
    programs_moved: int
    programs_moved_twice: int

    @classmethod
    def of(cls, stays: list[Stay], replicas: int) -> "FleetSummary":
        turns, moved = Counter(stay.replica for stay in stays), moves(stays).values()
        return cls([turns[number] for number in range(replicas)], len(moved), sum(len(each) > 1 for each in moved))
