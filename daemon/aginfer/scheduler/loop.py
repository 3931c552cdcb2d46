"""The control loop: on any event, decide, then act. It does no I/O, so the simulator runs it too."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Literal, Protocol

from aginfer.protocol import Support
from aginfer.scheduler.gate import Admission
from aginfer.scheduler.load import Load
from aginfer.scheduler.policy import Decisions, Policy
from aginfer.scheduler.programs import Outcome, TrafficClass, Turn
from aginfer.scheduler.shadow import ShadowCache
from aginfer.scheduler.view import EngineView
from aginfer.settings import Mode

Verdict = Literal["admitted", "draining", "aborted", "moved"]

STALE_AFTER_S = 15.0
"""The engine answers between scheduler steps, and a step of a long prefill can take seconds."""
_LONGEST_SLEEP_S = 0.5
_PAUSE_S = 2.0
"""A pass that is this late or this long shows that the daemon itself was stopped."""
_REST_FACTOR = 9
"""The loop rests this many times as long as a pass took, so that relaying keeps nine tenths of the core."""


class Clock(Protocol):
    def time(self) -> float: ...

    def call_later(self, delay_s: float, action: Callable[[], object], /) -> object: ...


class Effects(Protocol):
    """Where the loop's decisions go, but for each turn's verdict."""

    def on_pass(self, decisions: Decisions, view: EngineView | None, took_s: float) -> None: ...

    def on_admission(self, admission: Admission) -> None: ...


class ControlLoop:
    def __init__(self, policy: Policy, clock: Clock, effects: Effects) -> None:
        self._clock = clock
        self._effects = effects
        self._view: EngineView | None = None
        self._failed_readings = 0
        """In a row."""
        self._silent_since = clock.time()
        """The latest reading, or when the daemon started or woke, since only the engine's own silence counts."""
        self._waiters: dict[Turn, Callable[[Verdict], None]] = {}
        self._next_pass_at, self._rests_until = math.inf, -math.inf
        self.policy = policy
        self.tracker = policy.tracker
        self.mode: Mode = "active"
        self.support = Support()
        """As of the latest view."""
        self.shadow = ShadowCache(policy.tracker)
        """Where the views come from, if the engine is only gated."""

    def wake(self, delay_s: float = 0.0) -> None:
        """Each pass sets the next, so the first call starts the loop."""
        now = self._clock.time()
        if (at := max(now + delay_s, self._rests_until)) < self._next_pass_at:
            self._next_pass_at = at
            self._clock.call_later(at - now, lambda: self._pass() if at == self._next_pass_at else None)

    def _pass(self) -> None:
        now = self._clock.time()
        if self._was_stopped(now):
            self._silent_since = now
        is_blind, self._next_pass_at = self._is_blind(now), math.inf
        self.tracker.review(now)
        view, deadline = None if is_blind else self._view, self.policy.settings.deadline
        # Orders from a view that a failed reading has put in doubt would be work for an engine that nobody needs.
        if is_blind or (view and (self._waiters or not self._failed_readings)):
            decisions = self.policy.decide(view, now)
        else:
            decisions = Decisions([Admission(turn, "deadline") for turn in self._waiters if deadline(turn) <= now])
        self._admit(decisions.admissions)
        self._note_obstacles()
        took_s = self._clock.time() - now
        self._effects.on_pass(decisions, view, took_s)
        if took_s > _PAUSE_S:
            self._silent_since = now + took_s
        self._rests_until = now + took_s + min(_PAUSE_S, took_s * _REST_FACTOR)
        self.wake(min(_LONGEST_SLEEP_S, min(map(deadline, self._waiters), default=math.inf) - now))

    def _note_obstacles(self) -> None:
        """Time for which the engine does not answer is not put down to any rule of the gate's."""
        now, is_answering = self._clock.time(), self.view is not None
        for turn, obstacle in self.policy.obstacles().items():
            if (reason := obstacle if is_answering else "no_state") != turn.held_for:
                turn.hold_for(reason, now)

    @property
    def takes_orders(self) -> bool:
        return self.support.level != "gated"

    @property
    def view(self) -> EngineView | None:
        """The engine's state, if the latest reading worked and is fresh."""
        view = self._view
        return (
            view if view and not self._failed_readings and self._clock.time() - view.read_at < STALE_AFTER_S else None
        )

    @property
    def last_view(self) -> EngineView | None:
        """However old. It is to be shown, and not acted on."""
        return self._view

    def _was_stopped(self, now: float) -> bool:
        return now - self._next_pass_at > _PAUSE_S

    def _is_blind(self, now: float) -> bool:
        """Whether the gate is open. It is shut until the engine has been asked, and then keeps to the last view.

        One failed reading may be chance. More open the gate at once, unless that would release a whole line.
        """
        if self.mode != "active" or (now - self._silent_since >= STALE_AFTER_S and not self._was_stopped(now)):
            return True
        if self._view is None:
            return self._failed_readings > 0
        return self._failed_readings > 1 and not self._waiters

    # Events from the engine and the operator

    def on_view(self, view: EngineView) -> None:
        self._view, self.support = view, view.state.support
        for rank in view.state.ranks:
            self.policy.costs.observe(rank)
        self._failed_readings, self._silent_since = 0, self._clock.time()
        self.tracker.reconcile(view.owned_tokens, self._clock.time())
        for turn in self.tracker.in_engine:
            # KV may leave HBM while its turn waits in the engine's queue.
            if turn.dram_from and turn.first_token_at is None:
                turn.dram_from = min(turn.dram_from, view.tier_starts(turn.context)[0])
        self.wake()

    def on_failed_reading(self, *, is_lasting: bool) -> None:
        self._view = None if is_lasting else self._view
        self._failed_readings += 1
        self.wake()

    def load(self) -> Load:
        return self.policy.load

    def set_classes(self, classes: Iterable[TrafficClass]) -> None:
        """Turns that are open take the new settings of their class, or the default one if theirs has gone."""
        by_name = {each.name: each for each in (TrafficClass(), *classes)}
        self.policy.settings.heaviest_weight = max(each.weight for each in by_name.values())
        for turn in (*self.tracker.held, *self.tracker.in_engine):
            traffic_class = by_name.get(turn.terms.traffic_class.name, by_name[TrafficClass().name])
            turn.terms = turn.context.terms = dataclasses.replace(turn.terms, traffic_class=traffic_class)

    def end_program(self, program_id: str) -> bool:
        self.wake()
        return self.tracker.end(program_id, self._clock.time())

    def dismiss_held(self, verdict: Verdict, which: Callable[[Turn], bool] = lambda _: True) -> int:
        dismissed = [self._waiters.pop(turn) for turn in list(filter(which, self._waiters))]
        for tell in dismissed:
            tell(verdict)
        return len(dismissed)

    def let_in(self, which: Callable[[Turn], bool]) -> None:
        """Admit held turns, whatever the gate would say."""
        self._admit([Admission(turn, "open") for turn in self._waiters if which(turn)])

    # The life of a turn

    def submit(self, turn: Turn, tell: Callable[[Verdict], None]) -> None:
        """`tell` is called once, at once if the turn is not held, and never if it finishes first."""
        now = self._clock.time()
        is_blind, turn.expected_output_tokens = self._is_blind(now), self.tracker.replies.expected_tokens(turn)
        self._waiters[turn] = tell
        self._admit(self.policy.on_arrival(turn, now, is_blind=is_blind, is_in_doubt=self._failed_readings > 0))
        if turn.admitted_at is None:
            turn.hold_for(self.policy.obstacle(turn) if self.view else "no_state", turn.arrived_at)
        # A cold turn needs a pass to get its place in line.
        if is_blind or self.policy.is_in_line(turn):
            self.wake()

    def first_token(self, turn: Turn) -> None:
        turn.first_token_at = self._clock.time()

    def finish(self, turn: Turn, outcome: Outcome | None) -> None:
        now = self._clock.time()
        self._waiters.pop(turn, None)
        if outcome and not self.takes_orders:
            self.shadow.on_served(turn, outcome)
        admissions = self.policy.on_finish(turn, outcome, now)
        self.tracker.finish(turn, outcome, now)
        turn.gpu_s = self.policy.costs.gpu_s(turn, outcome, now)
        self._admit(admissions)

    def _admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            # One that was dismissed stays among the held until its handler has closed the accounts.
            if tell := self._waiters.pop(turn := admission.turn, None):
                if turn.dp_rank is None and self.policy.gates:
                    turn.dp_rank = turn.context.dp_rank
                if self.takes_orders and (view := self.view):
                    turn.dram_from, disk_from = view.tier_starts(turn.context)
                    turn.disk_from = min(turn.disk_from, disk_from)
                turn.grounds = admission.grounds
                self.tracker.admit(turn, admission.cached_tokens, self._clock.time())
                self._effects.on_admission(admission)
                tell("admitted")
