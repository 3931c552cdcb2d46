"""The one ranking that the gate, the hints and the migrations all follow."""

from dataclasses import dataclass

from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Program
from aginfer.programs.prefill import relative_work
from aginfer.programs.tracker import Tracker

IN_ENGINE_VALUE = 2e6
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


def rank(view: EngineView, tracker: Tracker, settings: PolicySettings, now: float) -> Ranking:
    values, yielding, committed = {}, set(), 0.0
    yield_after_s = settings.yield_after * settings.max_wait_s
    for program in tracker.programs.values():
        if program.turns:
            values[program.id] = open_value(program)
        elif tokens := view.cached_tokens(program):
            rate = tracker.return_rate_per_s(program, now)
            values[program.id] = rate * relative_work(0, tokens) / tokens
            if rate * yield_after_s < 1:
                yielding.add(program.id)
                continue
        else:
            continue
        committed += view.footprint_tokens(program)
    return Ranking(values, yielding, committed)
