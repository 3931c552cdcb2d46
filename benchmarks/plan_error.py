"""Compares the estimates of `aginfer plan` with results of `aginfer bench`, as Markdown tables.

Every result is taken to be from the rig in docs/results.md, with no disk, and with FP8 KV if its folder's name ends
in `-fp8`. The costs come from the model's shape and the card alone. Seeds of one load in one folder are averaged.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec.structs import replace

from aginfer.lab.bench.result import Result
from aginfer.lab.bench.workload import Workload
from aginfer.lab.plan.cards import find_card
from aginfer.lab.plan.costs import estimate_costs
from aginfer.lab.plan.demand import demand_of
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.memory import lay_out
from aginfer.lab.plan.model import Figures, model_of
from aginfer.lab.plan.trial import Arm, run_trial
from aginfer.lab.simulator.run import POLICIES, Setup, run
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import Trace, TraceError
from aginfer.protocol import CODEC_BITS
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


def read_runs(folder: Path, source: str) -> dict[tuple[int, str, Path], list[Result]]:
    runs = defaultdict(list)
    for path in sorted(folder.rglob("*.json")):
        try:
            result = msgspec.convert(json.loads(path.read_bytes()), Result)
        except ValueError:
            print(f"Left out {path}: it is not a result of `aginfer bench`.", file=sys.stderr)
            continue
        if result.label not in (*POLICIES, *CODEC_BITS):
            print(f"Left out {path}: the label {result.label!r} names no policy or codec.", file=sys.stderr)
        elif result.workload.source != source:
            print(f"Left out {path}: its trace is {result.workload.source}.", file=sys.stderr)
        else:
            runs[result.settings.programs, result.label, path.parent].append(result)
    return dict(sorted(runs.items()))


def arm_of(result: Result, context_tokens: float, backend: str | None, *, is_fp8: bool = False) -> Arm:
    layout = lay_out(find_card(result.hardware or ""), model_of(RIG, Figures()), 1, None, backend)
    hardware = replace(estimate_costs(layout, context_tokens), **POOLS)
    hardware = hardware.in_fp8() if is_fp8 else hardware
    if result.label in CODEC_BITS:
        return Arm("aginfer", hardware.coded(result.label, 8 if is_fp8 else 16))
    return Arm(result.label, hardware)


def against(estimate: float, measured: float, digits: int = 0) -> str:
    return f"{estimate:,.{digits}f} ({estimate / measured - 1:+.0%})" if measured else f"{estimate:,.{digits}f}"


def run_row(results: list[Result], trace: Trace, folder: Path, backend: str | None) -> list[str]:
    """The same window is simulated from cold, as it was measured. The plan's own trial starts warm."""
    workloads, is_fp8 = [Workload(trace, result.settings) for result in results], folder.name.endswith("-fp8")
    first, demand = results[0], demand_of(workloads[0])
    arm = arm_of(first, demand.context_tokens, backend, is_fp8=is_fp8)
    measured = [result.summary for result in results]
    replayed = [run(arm.policy, workload, Setup(hardware=arm.hardware)) for workload in workloads]
    trial = run_trial(arm, demand, first.settings.programs, DEFAULT_TARGET_WAIT_S)
    output, same_window = (fmean(each.output_tokens_per_s for each in runs) for runs in (measured, replayed))
    waits_s = (max(each.wait_max_s or 0 for each in runs) for runs in (measured, replayed))
    return [
        f"`{first.label}`, {first.settings.programs}{', FP8' * is_fp8}",
        f"{output:,.0f}",
        against(same_window, output),
        against(trial.output_tokens_per_s, output),
        *(f"{wait_s:,.0f} s" for wait_s in waits_s),
    ]


def cost_rows(result: Result, backend: str | None) -> list[list[str]]:
    """For one request on the idle engine, at the largest size that was probed."""
    tokens, timed = result.idle_costs.probed_tokens, result.idle_costs
    both = timed, arm_of(result, tokens, backend).hardware.idle_costs
    prefills_s = [each.first_token_s(tokens, 0) for each in both]
    steps_ms = [1000 * each.decode_step_s(tokens) for each in both]
    figures = {f"Prefill of {tokens:,} tokens, s": prefills_s, "A decode step after it, ms": steps_ms}
    return [[name, f"{measured:.2f}", against(estimate, measured, 2)] for name, (measured, estimate) in figures.items()]


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def main(folder: Path, trace_path: Path, backend: str | None = None) -> None:
    trace = load_trace([trace_path])
    if not (runs := read_runs(folder, trace.name)):
        sys.exit(f"{folder} has no result to compare.")
    rows = [run_row(results, trace, parent, backend) for (*_, parent), results in runs.items()]
    print_table(["Run", "Measured output", "Same window", "Plan's trial", "Measured wait", "Same window"], rows)
    results = (result for results in runs.values() for result in results)
    if probed := next((each for each in results if each.idle_costs and each.idle_costs.probed_tokens), None):
        print()
        print_table([f"Alone on the {probed.hardware}", "Measured", "Estimated"], cost_rows(probed, backend))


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
