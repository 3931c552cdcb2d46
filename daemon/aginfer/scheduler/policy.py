"""One pass of the policy, and what it does between passes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from aginfer.protocol import Hint, Mark, Migration, RankState
from aginfer.scheduler.announcer import Announcer
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.disk import DiskWatch
from aginfer.scheduler.gate import Admission, Gate, Obstacle
from aginfer.scheduler.load import Load, load_of
from aginfer.scheduler.migrations import plan_migrations
from aginfer.scheduler.model import Context, Outcome, Turn
from aginfer.scheduler.needs import WARM_SHARE, Estimator
from aginfer.scheduler.ranking import IN_ENGINE_VALUE, Ranking
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shares import Shares
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.view import EngineView


@dataclass
class Decisions:
    admissions: list[Admission] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    migrations: list[Migration] = field(default_factory=list)
    hints: list[Hint] = field(default_factory=list)


@dataclass
class _Rank:
    """What is kept for one data-parallel rank."""

    gate: Gate
    disk: DiskWatch
    estimator: Estimator = field(init=False)


class Policy:
    def __init__(self, settings: PolicySettings, tracker: Tracker) -> None:
        self.settings = settings
        self.tracker = tracker
        self.costs = CostModel()
        self.shares = Shares(settings.target_wait_s)
        self._announcer = Announcer()
        self._view: EngineView | None = None
        self._ranks: list[_Rank] = []
        self._arrivals: set[str] = set()
        self._reports_hits = False

    def decide(self, view: EngineView | None, now: float) -> Decisions:
        tracker, earlier, self._view = self.tracker, self._view, view
        arrivals, self._arrivals, ended = self._arrivals, set(), tracker.take_ended()
        if view is None:
            return self._decide_blind(arrivals, now)
        if earlier is None or earlier.state.epoch != view.state.epoch or len(self._ranks) != len(view.state.ranks):
            self._announcer.start_over(view.state.max_stamp, view.state.paused)
            self._ranks = [_Rank(Gate(self.settings, self.shares), DiskWatch(self.settings)) for _ in view.state.ranks]
        self._announcer.keep_above(view.state.max_stamp)
        self.shares.review((turn.terms for turn in (*tracker.held, *tracker.in_engine)), now)

        decisions, paused = Decisions(), []
        values: dict[str, float] = {}
        for rank, state, contexts in zip(self._ranks, view.state.ranks, self._contexts_by_rank(view), strict=True):
            if view is not earlier:
                self.costs.observe(state)
            ranking = self._plan(rank, view, state, contexts, now)
            decisions.admissions += rank.gate.release()
            ranking.rank_open(rank.gate)
            self._clear_the_way(rank, ranking)
            # A second plan from one reading would repeat the first.
            if view is not earlier and view.state.support.level == "managed":
                decisions.migrations += plan_migrations(state, ranking, rank.gate.reading, self.settings)
            values |= {context.owner: value for context, value in ranking.values.items()}
            paused += [turn.context.owner for turn in (*rank.gate.warm, *rank.gate.reading)]
        decisions.marks = self._announcer.marks(dict.fromkeys(paused), ended, now)
        decisions.hints = self._announcer.hints(values, now)
        return decisions

    def on_arrival(self, turn: Turn, *, is_blind: bool) -> list[Admission] | None:
        """None if the turn is cold, and so needs a pass."""
        if is_blind:
            self._arrivals.add(turn.context.owner)
            return [Admission(turn, "open")]
        if self._view is None:
            return None
        rank = self._ranks[self._view.home(turn.context)]
        if not (need := rank.estimator.need(turn)).is_warm:
            return None
        rank.gate.add_warm(need)
        return rank.gate.release()

    def on_finish(self, turn: Turn, outcome: Outcome | None, now: float) -> list[Admission]:
        unforeseen_s = 0.0
        if outcome and turn.admitted_at is not None:
            tokens = turn.prompt_tokens
            self.shares.charge(self.shares.account(turn.terms), self.costs.hit_s(tokens, outcome.output_tokens or 0))
            self._reports_hits |= bool(outcome.cached_tokens)
            unforeseen_s = self._unforeseen_s(turn, outcome.cached_tokens)
        for rank in self._ranks:
            rank.gate.remove(turn, unforeseen_s)
        return [admission for rank in self._ranks for admission in rank.gate.release()]

    @property
    def gates(self) -> list[Gate]:
        """One for each data-parallel rank, and none while the gate is open."""
        return [rank.gate for rank in self._ranks]

    def obstacle(self, turn: Turn) -> Obstacle | None:
        return next(filter(None, (rank.gate.obstacle(turn) for rank in self._ranks)), None)

    def load(self, now: float) -> Load:
        loads = [load_of(rank.gate, self.costs, self.settings, now) for rank in self._ranks] or [Load()]
        return Load(sum(load.ratio for load in loads) / len(loads), max(load.expected_wait_s for load in loads))

    def _unforeseen_s(self, turn: Turn, found_tokens: int | None) -> float:
        """Of a miss that the gate took for a hit, as it may where the cache is only estimated."""
        expected_tokens = round(min(turn.cached_tokens, turn.repeated_tokens) * turn.context.reuse)
        if not self._reports_hits or found_tokens is None or found_tokens >= WARM_SHARE * expected_tokens:
            return 0.0
        return self.costs.prefill_s(found_tokens, expected_tokens)

    def _contexts_by_rank(self, view: EngineView) -> list[list[Context]]:
        """Those that are open or have KV. Most of the others ended long ago."""
        tracker = self.tracker
        contexts: dict[Context, None] = {}
        for owner, dp_rank in view.dp_ranks.items():
            if context := tracker.contexts.get(owner):
                context.dp_rank, contexts[context] = dp_rank, None
        contexts |= dict.fromkeys(tracker.idle_from(view.read_at))
        contexts |= dict.fromkeys(turn.context for turn in (*tracker.held, *tracker.in_engine))
        by_rank: list[list[Context]] = [[] for _ in view.state.ranks]
        for context in contexts:
            by_rank[view.home(context)].append(context)
        return by_rank

    def _plan(self, rank: _Rank, view: EngineView, state: RankState, contexts: list[Context], now: float) -> Ranking:
        tracker, has_disk, here = self.tracker, rank.disk.is_usable(state, now), set(contexts)
        ranking = Ranking(view, state, self.costs, self.shares, self.settings, now)
        in_engine = [turn for turn in tracker.in_engine if turn.context in here]
        capacity = ranking.count(contexts, in_engine, tracker, has_disk=has_disk)
        rank.disk.follow_reads(rank.gate.reading, view.being_read, now)

        def may_read(turn: Turn) -> bool:
            return has_disk and capacity.room_contexts >= 1 and turn not in rank.disk.unreadable

        rank.estimator = Estimator(view, state, tracker.prefixes, self.costs, self.shares, self.settings, may_read)
        rank.gate.plan([rank.estimator.need(turn) for turn in tracker.held if turn.context in here], capacity, now)
        return ranking

    def _clear_the_way(self, rank: _Rank, ranking: Ranking) -> None:
        """When the line is due, have the disk make room for its front, as far ahead as it should have work."""
        gate, front, seconds = rank.gate, [], 0.0
        for need in gate.cold.values() if gate.is_due else ():
            if seconds >= self.settings.lookahead_s or not (gate.capacity.disk_keeps or need.stored_tokens):
                break
            front.append(need)
            seconds += need.read_s + need.prefill_s
        if front and (short_tokens := sum(need.missing_tokens for need in front) - gate.capacity.room_tokens) > 0:
            ranking.make_room(short_tokens, {turn.context for turn in (*gate.reading, *(n.turn for n in front))})
        rank.disk.is_awaited = bool(gate.reading or (front and gate.obstacle(front[0].turn) == "no_room"))

    def _decide_blind(self, arrivals: Iterable[str], now: float) -> Decisions:
        """The gate opens, and only traffic makes orders. That is how a dead engine matters only if it is needed."""
        tracker, self._ranks = self.tracker, []
        owners = [*arrivals, *(turn.context.owner for turn in (*tracker.held, *tracker.in_engine))]
        self._announcer.forget(arrivals)
        hints = self._announcer.hints(dict.fromkeys(owners, IN_ENGINE_VALUE), now)
        return Decisions([Admission(turn, "open") for turn in tracker.held], hints=hints)
