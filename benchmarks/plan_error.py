"""Compares the estimates of `aginfer plan` with results of `aginfer bench`, as Markdown tables.

Every result is taken to be from the rig in docs/results.md, with no disk, and with FP8 KV if its folder's name ends
in `-fp8`. The costs come from the model's shape and the card alone. Seeds of one load in one folder are averaged.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import msgspec
from arms import ENGINES
from msgspec.structs import replace

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.result import Result
from aginfer.lab.bench.score import percentile, score
from aginfer.lab.bench.workload import Workload
from aginfer.lab.plan.cards import find_card
from aginfer.lab.plan.costs import estimate_costs
from aginfer.lab.plan.demand import demand_of
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.hub import Checkpoint
from aginfer.lab.plan.memory import Layout
from aginfer.lab.plan.model import Figures, model_of
from aginfer.lab.plan.search import Goal, Search
from aginfer.lab.plan.trial import Arm, Trial, run_trial
from aginfer.lab.simulator.run import POLICIES, Setup, replay
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import Trace, TraceError
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S

RIG = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 49_152,
}
POOLS = {"hbm_tokens": 250_000, "dram_tokens": 500_000}
CODECS = {name: kind.codec or "auto" for name, kind in ENGINES.items() if kind.is_patched and not kind.disk}
"""By an arm's label."""
_MOST_AGENTS = 1000


def read_runs(folder: Path, source: str) -> dict[tuple[int, str, Path], list[Result]]:
    runs = defaultdict(list)
    for path in sorted(folder.rglob("*.json")):
        try:
            result = msgspec.convert(json.loads(path.read_bytes()), Result)
        except ValueError:
            print(f"Left out {path}: it is not a result of `aginfer bench`.", file=sys.stderr)
            continue
        if result.label not in (*POLICIES, *CODECS):
            print(f"Left out {path}: the label {result.label!r} names no policy or codec.", file=sys.stderr)
        elif result.workload.source != source:
            print(f"Left out {path}: its trace is {result.workload.source}.", file=sys.stderr)
        else:
            runs[result.settings.programs, result.label, path.parent].append(result)
    return dict(sorted(runs.items()))


def arm_of(result: Result, context_tokens: float, backend: str | None, *, is_fp8: bool = False) -> Arm:
    model, card = model_of(Checkpoint(RIG), Figures()), find_card(result.hardware or "")
    layout = Layout(card=card, model=model, kv_bits=16, attention_backend=backend)
    hardware = replace(estimate_costs(layout, context_tokens), **POOLS)
    hardware = hardware.in_fp8() if is_fp8 else hardware
    if codec := CODECS.get(result.label):
        return Arm("aginfer", hardware.coded(codec, 8 if is_fp8 else 16))
    return Arm(result.label, hardware)


def against(estimate: float, measured: float, digits: int = 0) -> str:
    error = f" ({estimate / measured - 1:+.0%})" if measured else ""
    return f"{estimate:,.{digits}f} for {measured:,.{digits}f}{error}"


class SpeedAlone(Goal):
    """A measured load may be past the target wait. Its speed still says how many agents the plan should count."""

    def is_met(self, trial: Trial) -> bool:
        return trial.agent_tokens_per_s >= self.min_tokens_per_s


def full_load_output(result: Result, records: list[TurnRecord]) -> float:
    """What was measured after the warm-up, and in a job before the first tenth of the agents had ended in `records`."""
    settings, summary = result.settings, result.summary
    if settings.job_s is None or not settings.interval_s:
        return summary.output_tokens_per_s
    ends_s = {record.slot: record.done_s or 0.0 for record in records}
    first = math.ceil(settings.warmup_s / settings.interval_s)
    last = int(percentile(sorted(ends_s.values()), 10) // settings.interval_s)
    return fmean(summary.output_tokens_per_s_by_interval[first:last] or [summary.output_tokens_per_s])


def run_row(results: list[Result], trace: Trace, folder: Path, backend: str | None) -> list[str]:
    """The same run is simulated from cold, as it was measured. The plan's own trial starts warm, and no agent ends."""
    workloads, is_fp8 = [Workload(trace, result.settings) for result in results], folder.name.endswith("-fp8")
    first, agents = results[0], results[0].settings.programs
    demand = demand_of(Workload(trace, replace(first.settings, job_s=None)))
    arm = arm_of(first, demand.context_tokens, backend, is_fp8=is_fp8)
    replays = [replay(arm.policy, workload, Setup(hardware=arm.hardware)) for workload in workloads]
    measured = [result.summary for result in results]
    replayed = [score(records, first.settings.window) for records in replays]
    output, same_run = (fmean(each.output_tokens_per_s for each in runs) for runs in (measured, replayed))
    wait_s, same_wait_s = (max(each.wait_max_s or 0 for each in runs) for runs in (measured, replayed))

    full_output = fmean(map(full_load_output, results, replays))
    # By Little's law, this many of the agents are in a turn and not in a pause.
    in_turn = max(1e-3, agents - full_output / demand.output_tokens * demand.gap_s)
    goal = SpeedAlone(DEFAULT_TARGET_WAIT_S, full_output / in_turn)
    trial = run_trial(arm, demand, agents, goal.target_wait_s)
    return [
        f"`{first.label}`, {agents}{', FP8' * is_fp8}",
        against(same_run, output),
        against(same_wait_s, wait_s),
        against(trial.output_tokens_per_s, full_output),
        against(trial.agent_tokens_per_s, goal.min_tokens_per_s, 1),
        against(Search(arm, demand, goal, _MOST_AGENTS, agents).agents, agents),
    ]


def cost_rows(result: Result, backend: str | None) -> list[list[str]]:
    """For one request on the idle engine, at the largest size that was probed."""
    tokens, timed = result.idle_costs.probed_tokens, result.idle_costs
    both = timed, arm_of(result, tokens, backend).hardware.idle_costs
    prefills_s = [each.first_token_s(tokens, 0) for each in both]
    steps_ms = [1000 * each.decode_step_s(tokens) for each in both]
    figures = {f"Prefill of {tokens:,} tokens, s": prefills_s, "A decode step after it, ms": steps_ms}
    return [[name, against(estimate, measured, 2)] for name, (measured, estimate) in figures.items()]


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def main(folder: Path, trace_path: Path, backend: str | None = None) -> None:
    trace = load_trace([trace_path])
    if not (runs := read_runs(folder, trace.name)):
        sys.exit(f"{folder} has no result to compare.")
    rows = [run_row(results, trace, parent, backend) for (*_, parent), results in runs.items()]
    whole_run, trial = (
        ("Output of the run", "Its longest wait, s"),
        ("Output at full load", "An agent's speed", "Agents"),
    )
    print_table(["Estimated, for measured", *whole_run, *trial], rows)
    results = (result for results in runs.values() for result in results)
    if probed := next((each for each in results if each.idle_costs and each.idle_costs.probed_tokens), None):
        print()
        print_table([f"Alone on the {probed.hardware}", "Estimated, for measured"], cost_rows(probed, backend))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, required=True, help="the trace that the runs replayed")
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "results" / "gpu", help="a folder")
    parser.add_argument("--attention-backend", choices=["triton"], help="if the runs did not use the default kernels")
    options = parser.parse_args()
    try:
        main(options.results, options.trace, options.attention_backend)
    except (PlanError, TraceError) as error:
        parser.error(str(error))
