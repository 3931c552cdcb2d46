"""The agents that a plan is for."""

from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.traces.model import Trace, TraceError

MOST_AGENTS = 48
"""No trial simulates more."""
_SEEDS = 32


@dataclass(frozen=True)
class Demand:
    workload: Workload
    peak_tokens: int
    context_tokens: float
    new_tokens: float
    output_tokens: float
    gap_s: float
    """These four are means over all turns."""


def workload_of(trace: Trace, context_tokens: int) -> Workload:
    """The programs whose contexts fit, at their true sizes and pace."""
    if trace.open_loop:
        raise PlanError(f"{trace.name} has single requests, and no agents to count. `aginfer simulate` replays it.")
    settings = Settings(token_divisor=1, time_divisor=1.0, max_context_tokens=context_tokens + 1, subagents=True)
    try:
        return Workload(trace, settings)
    except TraceError:
        raise PlanError(
            f"Every program in {trace.name} outgrows {context_tokens:,} tokens, the most that the model and HBM allow."
        ) from None


def demand_of(workload: Workload) -> Demand:
    """A trial has few agents, so it takes the draw whose contexts are nearest to the whole workload's."""
    settings, programs = workload.settings, workload.programs
    turns = [turn for program in programs for turn in program.turns]
    mean_tokens = max(1.0, fmean(turn.prompt_tokens for turn in turns))
    draws = (workload.redrawn(MOST_AGENTS, seed) for seed in range(_SEEDS))
    grown_tokens = sum(max(turn.prompt_tokens for turn in program.turns) for program in programs)
    return Demand(
        min(draws, key=lambda draw: _oddness(draw, mean_tokens)),
        peak_tokens=workload.peak_context_tokens,
        context_tokens=max(1.0, mean_tokens / settings.token_divisor),
        new_tokens=grown_tokens / len(turns) / settings.token_divisor,
        output_tokens=max(1.0, fmean(turn.output_tokens for turn in turns) / settings.token_divisor),
        gap_s=fmean(min(turn.gap_s, settings.gap_cap_s) for turn in turns) / settings.time_divisor,
    )


def _oddness(draw: Workload, mean_tokens: float) -> float:
    """A load of N runs the first N slots, so every N counts."""
    firsts = (next(slot.instances) for slot in draw.slots())
    excesses = (first.program.turns[first.first_turn].prompt_tokens - mean_tokens for first in firsts)
    return sum(excess**2 / agents for agents, excess in enumerate(accumulate(excesses), 1))
