"""The one ranking that the gate, the hints and the migrations all follow."""

from collections import defaultdict
from dataclasses import dataclass, field

from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView, locked_share
from aginfer.programs.model import Program, Turn
from aginfer.programs.tracker import Tracker
from aginfer.protocol import RankState

IN_ENGINE_VALUE = 2e6
"""The least that a program with a turn in the engine is worth."""
HELD_VALUE = 1e6
"""The least for one with a held turn. Among those too, the cheapest to rebuild is evicted first."""
_WRITE_REBUILDS = 3
"""A disk whose writes take longer than this many rebuilds cannot make room as fast as the gate hands it out."""


@dataclass(frozen=True)
class Ranking:
    values: dict[str, float] = field(default_factory=dict)
    """What a token of each program's KV is worth. Programs with nothing in memory may be left out."""
    spillable: set[str] = field(default_factory=set)
    """Programs that may go to disk."""
    committed_tokens: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """On each rank, the memory of the programs that do not yield their place to a held turn."""
    busy_ranks: set[int] = field(default_factory=set)


def open_value(program: Program) -> float:
    return IN_ENGINE_VALUE if program.in_engine else HELD_VALUE


def in_engine_value(turn: Turn, tracker: Tracker) -> float:
    """When the engine's queue outgrows memory, LRU would evict its head. This evicts the cheapest to rebuild."""
    return IN_ENGINE_VALUE * tracker.prefill.cost_per_token(turn.prompt_tokens)


def read_pays(tokens: int, home: RankState, tracker: Tracker) -> bool:
    """A read delays its own turn alone, and a rebuild every turn on its rank as well."""
    rebuild_delay_s = tracker.prefill.seconds(0, tokens) * (1 + home.running + home.queued)
    return "disk" in home.tiers and tokens * home.disk_read_token_s < rebuild_delay_s


def disk_pays(tokens: int, home: RankState, tracker: Tracker) -> bool:
    """Whether a program of this size is worth writing, to be read later."""
    write_s = tokens * home.disk_write_token_s
    return read_pays(tokens, home, tracker) and write_s < _WRITE_REBUILDS * tracker.prefill.seconds(0, tokens)


def rank(view: EngineView, tracker: Tracker, held: list[Turn], settings: PolicySettings, now: float) -> Ranking:
    ranking = Ranking()
    values, committed = ranking.values, ranking.committed_tokens
    for program in dict.fromkeys(turn.program for turn in (*tracker.in_engine, *held)):
        home = view.home(program)
        committed[home.rank] += view.footprint_tokens(program)
        if program.in_engine:
            values[program.id] = in_engine_value(program.turns[0], tracker)
            ranking.busy_ranks.add(home.rank)
        else:
            values[program.id] = HELD_VALUE * (2 - 1 / tracker.prefill.cost_per_token(view.cached_tokens(program)))

    # Most tracked programs ended long ago and own nothing, so the owners are the shorter list.
    for idle in (*map(tracker.programs.get, view.owned_tokens), *tracker.idle_from(view.read_at)):
        if idle is None or idle.id in values or not (tokens := view.cached_tokens(idle)):
            continue
        home, rate = view.home(idle), tracker.return_rate_per_s(idle, now)
        values[idle.id] = rate * tracker.prefill.cost_per_token(tokens)
        is_slack = locked_share(home) < settings.slack_locked_share
        spill_after_s = settings.spill_after_s + settings.spill_after_reads * tokens * home.disk_read_token_s
        if 0 < rate * spill_after_s < 1 and disk_pays(tokens, home, tracker):
            ranking.spillable.add(idle.id)
        elif rate * (settings.slack_yield_after_s if is_slack else settings.yield_after_s) >= 1:
            committed[home.rank] += view.footprint_tokens(idle)
    return ranking
