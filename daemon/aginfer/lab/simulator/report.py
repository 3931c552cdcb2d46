"""Simulated figures as JSON, as a table with bars and as a plot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import msgspec
from rich import box
from rich.bar import Bar
from rich.table import Table

from aginfer.lab.bench.result import Summary
from aginfer.lab.simulator.gateway import FleetSummary

VERSION = 1
_BAR_CELLS = 10


@dataclass(frozen=True)
class Run:
    policy: str
    programs: int | None
    """None for a trace that sets its own load."""
    seed: int
    summary: Summary
    fleet: FleetSummary | None = None


@dataclass(frozen=True)
class _Point:
    """One policy at one load, over all seeds."""

    policy: str
    programs: int | None
    summaries: list[Summary]

    def mean(self, figure: str) -> float:
        return fmean(getattr(summary, figure) or 0.0 for summary in self.summaries)

    @property
    def wait_max_s(self) -> float:
        return max(summary.wait_max_s or 0.0 for summary in self.summaries)


def to_json(runs: Sequence[Run]) -> bytes:
    """A list with a run on each line."""
    head = {"format": "aginfer-simulate", "version": VERSION, "simulated": True}
    rows = (
        head
        | {"policy": run.policy, "programs": run.programs, "seed": run.seed}
        | msgspec.to_builtins(run.summary)
        | ({"fleet": msgspec.to_builtins(run.fleet)} if run.fleet else {})
        for run in runs
    )
    return b"[\n" + b",\n".join(msgspec.json.encode(_rounded(row)) for row in rows) + b"\n]\n"


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value


def figures_table(runs: Sequence[Run]) -> Table:
    table = Table("Policy", box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    rates = "Output\ntok/s", "New\ntok/s", "Turns\na min"
    for heading in ("Programs", *rates, "Pace", "Pace\np10", "Hits", "Wait\np50", "Wait\np90", "Wait\nmax"):
        table.add_column(heading, justify="right")
    for point in _points(runs):
        waits_s = point.mean("wait_p50_s"), point.mean("wait_p90_s"), point.wait_max_s
        table.add_row(
            point.policy,
            str(point.programs or "-"),
            *(
                f"{point.mean(rate):,.0f}"
                for rate in ("output_tokens_per_s", "new_prompt_tokens_per_s", "turns_per_min")
            ),
            *(f"{point.mean(pace):.2f}" for pace in ("pace_mean", "pace_p10")),
            f"{point.mean('hit_rate'):.0%}",
            *(f"{wait_s:.{int(wait_s < 100)}f}s" for wait_s in waits_s),
        )
    return table


def job_table(runs: Sequence[Run]) -> Table:
    table = Table("Policy", box=box.SIMPLE, pad_edge=False)
    for heading in ("Programs", "Job done", "Mean slot done", "Each output token, p90"):
        table.add_column(heading, justify="right")
    for point in _points(runs):
        ends = (f"{point.mean(figure):,.1f} s" for figure in ("job_done_s", "job_mean_done_s"))
        token_s = point.mean("time_per_output_token_p90_s")
        table.add_row(point.policy, str(point.programs or "-"), *ends, f"{token_s:.3f} s")
    return table


def fleet_table(runs: Sequence[Run]) -> Table:
    table = Table("Policy", box=box.SIMPLE, pad_edge=False)
    for heading in ("Programs", "Seed", "A replica's turns", "Programs moved", "Moved twice"):
        table.add_column(heading, justify="right")
    for run in runs:
        if fleet := run.fleet:
            turns = f"{min(fleet.turns_by_replica):,} to {max(fleet.turns_by_replica):,}"
            cells = run.programs or "-", run.seed, turns, fleet.programs_moved, fleet.programs_moved_twice
            table.add_row(run.policy, *map(str, cells))
    return table


def sweep_chart(runs: Sequence[Run]) -> Table:
    points = _points(runs)
    most_output = max(point.mean("output_tokens_per_s") for point in points) or 1.0
    longest_s = max(point.wait_max_s for point in points) or 1.0
    table = Table(
        "Policy", "Programs", "Output tokens a second", "Longest wait", box=box.SIMPLE, pad_edge=False, expand=True
    )
    for column in table.columns[2:]:
        column.ratio, column.min_width = 1, _BAR_CELLS
    for point in points:
        output = Bar(most_output, 0, point.mean("output_tokens_per_s"), color="green")
        table.add_row(point.policy, str(point.programs), output, Bar(longest_s, 0, point.wait_max_s, color="red"))
    return table


def save_plot(runs: Sequence[Run], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    output, waits = figure.subplots(1, 2, sharex=True)
    points = _points(runs)
    for policy in dict.fromkeys(point.policy for point in points):
        line = [point for point in points if point.policy == policy]
        loads = [point.programs or 1 for point in line]
        output.plot(loads, [point.mean("output_tokens_per_s") for point in line], marker=".", label=policy)
        waits.plot(loads, [point.wait_max_s for point in line], marker=".")
    ticks = sorted({point.programs or 1 for point in points})
    output.set(ylabel="Output tokens a second", xlabel="Programs", xscale="log", ylim=(0, None))
    waits.set(ylabel="Longest wait, s", xlabel="Programs", yscale="log")
    output.set_xticks(ticks, [str(tick) for tick in ticks])
    for axes in (output, waits):
        axes.tick_params(labelsize=8)
    output.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)


def _points(runs: Sequence[Run]) -> list[_Point]:
    grouped: defaultdict[tuple[str, int | None], list[Summary]] = defaultdict(list)
    for run in runs:
        grouped[run.policy, run.programs].append(run.summary)
    return [_Point(policy, programs, summaries) for (policy, programs), summaries in grouped.items()]
