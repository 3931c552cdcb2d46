"""The one ranking that the gate, the hints and the migrations all follow."""

from dataclasses import dataclass

from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Program, Turn
from aginfer.programs.tracker import Tracker

IN_ENGINE_VALUE = 2e6
"""The least that a program with a turn in the engine is worth."""
HELD_VALUE = 1e6


@dataclass(frozen=True)
class Ranking:
    values: dict[str, float]
    """What a token of each program's KV is worth. Programs with no KV and no request are left out."""
    yielding: set[str]
    """Idle programs that are worth less than a held turn."""
    committed_tokens: float
    """The memory taken by all the others."""


def open_value(program: Program) -> float:
    return IN_ENGINE_VALUE if program.in_engine else HELD_VALUE


def in_engine_value(turn: Turn, tracker: Tracker) -> float:
    """When the engine's queue outgrows memory, LRU would evict its head. This evicts the cheapest to rebuild."""
    return IN_ENGINE_VALUE * tracker.prefill.cost_per_token(turn.prompt_tokens)


def rank(view: EngineView, tracker: Tracker, settings: PolicySettings, now: float) -> Ranking:
    values, yielding, committed = {}, set(), 0.0
    for program in tracker.open_programs.values():
        values[program.id] = in_engine_value(program.turns[0], tracker) if program.in_engine else HELD_VALUE
        committed += view.footprint_tokens(program)

    is_slack = view.locked_share < settings.slack_locked_share
    yield_after_s = settings.slack_yield_after_s if is_slack else settings.yield_after_s
    # Most tracked programs ended long ago and own nothing, so the owners are the shorter list.
    for idle in (*map(tracker.programs.get, view.owned_tokens), *tracker.idle_from(view.read_at)):
        if idle is None or idle.id in values or not (tokens := view.cached_tokens(idle)):
            continue
        rate = tracker.return_rate_per_s(idle, now)
        values[idle.id] = rate * tracker.prefill.cost_per_token(tokens)
        if rate * yield_after_s < 1:
            yielding.add(idle.id)
        else:
            committed += view.footprint_tokens(idle)
    return Ranking(values, yielding, committed)
