"""One pass of the policy."""

from dataclasses import dataclass

from aginfer.policy.announcer import Announcer
from aginfer.policy.gate import Admission, GateDecision, decide_gate
from aginfer.policy.line import line_up
from aginfer.policy.migrations import plan_migrations
from aginfer.policy.needs import needs_of
from aginfer.policy.ranking import IN_ENGINE_VALUE, disk_pays, in_engine_value, open_value, rank
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Turn
from aginfer.programs.tracker import Tracker
from aginfer.protocol import Hint, Mark, Migration


@dataclass(frozen=True)
class Decisions:
    gate: GateDecision
    marks: list[Mark]
    migrations: list[Migration]
    hints: list[Hint]


class Policy:
    """It remembers only what it has already said, so as not to repeat it, and which ranks it has closed."""

    def __init__(self, settings: PolicySettings) -> None:
        self.settings = settings
        self._announcer = Announcer()
        self._view: EngineView | None = None
        self._arrivals: set[str] = set()
        self._closed_ranks: set[int] = set()

    def on_arrival(self, turn: Turn, view: EngineView | None) -> Admission | None:
        """None leaves the turn held until a pass admits it. With no view the gate is open."""
        self._arrivals.add(turn.program.id)
        if view is None:
            return Admission(turn, "open", turn.prompt_tokens - turn.repeated_tokens)
        needs = needs_of(turn, view, self.settings)
        if needs.is_warm and view.home(turn.program).rank not in self._closed_ranks:
            return Admission(turn, "warm", needs.missing_tokens)
        return None

    def decide(self, view: EngineView | None, tracker: Tracker, ended: list[str], now: float) -> Decisions:
        arrivals, self._arrivals = self._arrivals, set()
        earlier, self._view = self._view, view
        if view is None:
            return self._decide_blind(tracker, arrivals, now)
        if earlier is None or earlier.state.epoch != view.state.epoch:
            self._announcer.start_over(view.state.max_stamp, view.state.paused)
        self._announcer.keep_above(view.state.max_stamp)

        line = line_up(view, tracker, self.settings)
        ranking = rank(view, tracker, line.front, self.settings, now)
        gate = decide_gate(view, tracker, line, ranking, self.settings, now)
        self._closed_ranks = gate.closed_ranks
        for program in gate.parked:
            if disk_pays(program.tokens, view.home(program), tracker):
                ranking.spillable.add(program.id)
        for admission in gate.admissions:
            ranking.values[admission.turn.program.id] = in_engine_value(admission.turn, tracker)
        migrations = []
        # A second plan from one reading would repeat the first.
        if view is not earlier:
            for state in view.state.ranks:
                migrations += plan_migrations(state, ranking, gate.fetches, self.settings)
        paused = {turn.program.id: None for turn in line.front if ranking.values[turn.program.id] < IN_ENGINE_VALUE}
        marks = self._announcer.marks(paused, ended, now)
        # Where nobody comes back there is nothing to rank, and with 0 the engine evicts and copies as stock does.
        values = dict.fromkeys(ranking.values, 0.0) if tracker.is_one_shot else ranking.values
        return Decisions(gate, marks, migrations, self._announcer.hints(values, now))

    def _decide_blind(self, tracker: Tracker, arrivals: set[str], now: float) -> Decisions:
        """The gate opens, and only traffic makes orders. That is how a dead engine matters only if it is needed."""
        gate = GateDecision([admission for turn in tracker.held if (admission := self.on_arrival(turn, None))])
        values = dict.fromkeys(arrivals, IN_ENGINE_VALUE)
        values |= {program.id: open_value(program) for program in tracker.open_programs.values()}
        self._announcer.forget(arrivals)
        return Decisions(gate, [], [], self._announcer.hints(values, now))
