"""One pass over the engine's data-parallel ranks, and what is decided between passes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from aginfer.protocol import Hint, Mark, Migration
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.disk import Disk
from aginfer.scheduler.gate import Admission, Gate, Obstacle
from aginfer.scheduler.load import Load, LoadMeter
from aginfer.scheduler.migrations import IN_ENGINE_VALUE, plan_migrations
from aginfer.scheduler.needs import Need, need_of
from aginfer.scheduler.programs import Context, Outcome, Turn
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shares import Shares
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.values import Announcer, value_contexts
from aginfer.scheduler.view import EngineView, Snapshot, take_snapshot, unowned_tokens


@dataclass
class Decisions:
    admissions: list[Admission] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    migrations: list[Migration] = field(default_factory=list)
    hints: list[Hint] = field(default_factory=list)


@dataclass(frozen=True)
class _Rank:
    gate: Gate
    disk: Disk
    meter: LoadMeter


class Policy:
    def __init__(self, settings: PolicySettings, tracker: Tracker) -> None:
        self.settings = settings
        self.tracker = tracker
        self.costs = CostModel()
        self.shares = Shares()
        self._announcer = Announcer()
        self._view: EngineView | None = None
        self._ranks: list[_Rank] = []
        """Empty while there is no view to act on."""
        self._rank_count = 1
        self._arrivals: set[str] = set()
        """The contexts whose turns came since the last pass, while the engine was not answering."""

    def decide(self, view: EngineView | None, now: float) -> Decisions:
        tracker, earlier, self._view = self.tracker, self._view, view
        arrivals, self._arrivals, ended = self._arrivals, set(), tracker.take_ended()
        if view is None:
            return self._decide_blind(arrivals, now)
        if len(view.state.ranks) != self._rank_count:
            self._rank_count, self._ranks = len(view.state.ranks), []
            for context in tracker.contexts.values():
                context.dp_rank = None
        snapshots = [
            take_snapshot(view, rank, contexts, tracker, self.costs, self.settings, now)
            for rank, contexts in zip(view.state.ranks, self._contexts_by_rank(view), strict=True)
        ]
        if not self._ranks or earlier is None or earlier.state.epoch != view.state.epoch:
            self._announcer.start_over(view.state.max_stamp, view.state.paused)
            self._ranks = list(map(self._new_rank, snapshots))
        self._announcer.keep_above(view.state.max_stamp)
        self.shares.review((turn.terms for turn in (*tracker.held, *tracker.in_engine)), snapshots[0].horizon_s, now)

        for rank, snapshot in zip(self._ranks, snapshots, strict=True):
            rank.disk.watch(snapshot, rank.gate.reading)
            needs = [self._need(turn, rank, snapshot) for turn in snapshot.held]
            rank.gate.update(snapshot, needs, rank.disk.room_tokens(snapshot))
        decisions = Decisions()
        if self._rank_count > 1:
            for turn in [turn for turn in tracker.held if turn.context.dp_rank is None]:
                decisions.admissions += self._take(turn, now)

        for gate in self.gates:
            decisions.admissions += gate.release(now)
        decisions.admissions += self._spread(now)

        values: dict[str, float] = {}
        for rank in self._ranks:
            rank.meter.observe(rank.gate)
            rank_values = value_contexts(rank.gate, self.costs, self.shares)
            values |= {context.id: value for context, value in rank_values.items()}
            # A second plan from one reading would repeat the first.
            if view is not earlier and view.state.support.level == "managed":
                decisions.migrations += self._plan_migrations(rank, rank_values)
        paused = (turn.context.id for gate in self.gates for turn in (*gate.warm, *gate.reading))
        decisions.marks = self._announcer.marks(dict.fromkeys(paused), ended, now)
        decisions.hints = self._announcer.hints(values, now)
        return decisions

    def on_arrival(self, turn: Turn, now: float, *, is_blind: bool, is_in_doubt: bool) -> list[Admission]:
        """The view `is_in_doubt` after a reading has failed."""
        if is_blind or is_in_doubt:
            self._arrivals.add(turn.context.id)
        if is_blind:
            return [Admission(turn, "open")]
        return self._take(turn, now) if self._ranks else []

    def on_finish(self, turn: Turn, outcome: Outcome | None, now: float) -> list[Admission]:
        missed_s = 0.0
        if turn.admitted_at is not None:
            if outcome:
                self.costs.observe_turn(turn, outcome, now)
            found_tokens = self.costs.found_tokens(turn, outcome)
            gpu_s = self.costs.prefill_s(found_tokens, turn.prompt_tokens)
            if outcome or turn.events:
                gpu_s += self.costs.hit_s(turn.prompt_tokens, turn.output_tokens(outcome))
            self.shares.charge(turn.terms, min(gpu_s, now - turn.admitted_at))
            expected_tokens = round(min(turn.cached_tokens, turn.repeated_tokens) * turn.context.reuse)
            if found_tokens < self.settings.warm_share * expected_tokens:
                missed_s = self.costs.prefill_s(found_tokens, expected_tokens)
        if (gate := self._gate_of(turn)) is None:
            return []
        gate.remove(turn, missed_s, now)
        return gate.release(now)

    @property
    def gates(self) -> list[Gate]:
        """One for each data-parallel rank, and none while there is no view to act on."""
        return [rank.gate for rank in self._ranks]

    def obstacle(self, turn: Turn) -> Obstacle:
        """Why a held turn is held."""
        gate = self._gate_of(turn)
        return next(gate.obstacles([turn])) if gate else "no_state"

    def obstacles(self) -> dict[Turn, Obstacle]:
        """The same for all of them, in far less time than it takes to ask for each."""
        found: dict[Turn, Obstacle] = dict.fromkeys(self.tracker.held, "no_state")
        for index, gate in enumerate(self.gates):
            turns = [turn for turn in found if (turn.context.dp_rank or 0) == index]
            found.update(zip(turns, gate.obstacles(turns), strict=True))
        return found

    def is_in_line(self, turn: Turn) -> bool:
        gate = self._gate_of(turn)
        return gate is None or turn in gate.line

    @property
    def load(self) -> Load:
        return Load.of_ranks([rank.meter.load for rank in self._ranks])

    def _new_rank(self, snapshot: Snapshot) -> _Rank:
        settings = self.settings
        return _Rank(
            Gate(settings, self.costs, self.shares, snapshot),
            Disk(settings, self.costs),
            LoadMeter(settings, snapshot.now),
        )

    def _gate_of(self, turn: Turn) -> Gate | None:
        return self._ranks[turn.context.dp_rank or 0].gate if self._ranks else None

    def _need(self, turn: Turn, rank: _Rank, snapshot: Snapshot) -> Need:
        return need_of(turn, snapshot, self.tracker, self.costs, rank.disk)

    def _take(self, turn: Turn, now: float) -> list[Admission]:
        if len(self._ranks) > 1:
            turn.context.dp_rank = self._place(turn)
        rank = self._ranks[turn.context.dp_rank or 0]
        return rank.gate.add(self._need(turn, rank, rank.gate.snapshot), now)

    def _place(self, turn: Turn) -> int:
        """A program starts where there is most room, and stays. A context moves only if it has little to lose."""
        gates, context = self.gates, turn.context
        if turn.dp_rank is not None:
            return turn.dp_rank % len(gates)
        if (home := context.dp_rank) is None:
            home = context.dp_rank = next((c.dp_rank for c in turn.program.contexts if c.dp_rank is not None), None)
        if home is not None:
            need = self._need(turn, self._ranks[home], gates[home].snapshot)
            if not _may_move(need) or gates[home].is_warm(need):
                return home
        rooms = [gate.room_tokens - sum(need.room_tokens for need in gate.line.values()) for gate in gates]
        # Memory that nobody owns counts too, since it is room even if the idle all come back.
        best = max(range(len(gates)), key=lambda index: rooms[index] + unowned_tokens(gates[index].snapshot.rank))
        return best if home is None or rooms[home] < turn.prompt_tokens <= rooms[best] else home

    def _spread(self, now: float) -> Iterator[Admission]:
        """A rank that would go unused takes the others' held turns that have little to lose."""
        for index, rank in enumerate(self._ranks):
            if not rank.gate.is_open:
                continue
            held = [(gate, need) for gate in self.gates for need in (*gate.warm.values(), *gate.moving())]
            for gate, need in held:
                has_room = rank.gate.room_tokens >= min(need.room_tokens, gate.room_tokens)
                if rank.gate.is_open and has_room and _may_move(need):
                    gate.remove(need.turn, 0.0, now)
                    need.turn.context.dp_rank = index
                    yield from rank.gate.add(self._need(need.turn, rank, rank.gate.snapshot), now)

    def _contexts_by_rank(self, view: EngineView) -> list[list[Context]]:
        """Those that are open or have KV, and whose rank is known. Most of the others ended long ago."""
        tracker, ranks = self.tracker, len(view.state.ranks)
        contexts = {tracker.contexts[each]: None for each in view.dp_ranks if each in tracker.contexts}
        contexts |= dict.fromkeys(tracker.idle_from(view.read_at))
        contexts |= dict.fromkeys(turn.context for turn in (*tracker.held, *tracker.in_engine))
        if ranks == 1:
            return [list(contexts)]
        by_rank: list[list[Context]] = [[] for _ in range(ranks)]
        for context in contexts:
            if context.dp_rank is None or not context.turns:
                context.dp_rank = view.dp_ranks.get(context.id, context.dp_rank)
            if context.dp_rank is not None:
                by_rank[context.dp_rank].append(context)
        return by_rank

    def _plan_migrations(self, rank: _Rank, values: dict[Context, float]) -> list[Migration]:
        gate, snapshot = rank.gate, rank.gate.snapshot
        front = gate.front() if "disk" in snapshot.rank.tiers else []
        room_tokens = gate.room_tokens - sum(need.room_tokens for need in front)
        coming = {need.turn.context: need.stored_tokens for need in (*gate.reading.values(), *front)}
        departures = rank.disk.departures(snapshot, values, coming, room_tokens)
        return plan_migrations(snapshot.rank, values, departures, gate.reading, self.settings)

    def _decide_blind(self, arrivals: Iterable[str], now: float) -> Decisions:
        """The gate opens, and only traffic makes orders. That is how a dead engine matters only if it is needed."""
        tracker, self._ranks = self.tracker, []
        context_ids = [*arrivals, *(turn.context.id for turn in (*tracker.held, *tracker.in_engine))]
        self._announcer.forget(arrivals)
        hints = self._announcer.hints(dict.fromkeys(context_ids, IN_ENGINE_VALUE), now)
        return Decisions([Admission(turn, "open") for turn in tracker.held], hints=hints)


def _may_move(need: Need) -> bool:
    """To another rank."""
    turn = need.turn
    has_kv = 2 * (need.cached_tokens + need.stored_tokens) >= turn.prompt_tokens
    return not has_kv and turn.dp_rank is None and len(turn.context.turns) == 1
