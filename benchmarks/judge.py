"""Judges the policy in the simulator: each scene beside the best stock flags, and what each rule adds.

A ratio is the mean over the seeds, and the range in brackets is theirs. Every arm of a seed replays the same draws.
"""

import argparse
import functools
import json
import math
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from msgspec.structs import asdict
from msgspec.structs import replace as changed
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from aginfer.lab.bench.result import Summary
from aginfer.lab.bench.settings import Group, Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.agents import Clients
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.run import Setup, run
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import Trace, TraceError
from aginfer.lab.traces.synthetic import synthetic_trace
from aginfer.protocol import DEFAULT_THRESHOLDS
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.settings import PolicySettings

PEERS = "write-back", "hrrn", "tuned-stock"
INTERACTIVE = TrafficClass("interactive", target_wait_s=2, weight=10)


@dataclass(frozen=True)
class Scene:
    name: str
    programs: int
    job_s: float | None = None
    """Without one, the scene is a steady window."""
    window_s: float = 1200
    gap_cap_s: float = 300
    interactive: int = 0
    reply_scale: int = 1
    time_scale: int = 1
    """Multiplies all costs, gaps and targets."""


@dataclass(frozen=True)
class Arm:
    policy: str = "aginfer"
    label: str = ""
    tuning: tuple[tuple[str, object], ...] = ()
    levers_off: tuple[str, ...] = ()
    has_classes: bool = False


@dataclass(frozen=True)
class Case:
    scene: Scene
    arm: Arm = Arm()
    rivals: tuple[Arm, ...] = tuple(map(Arm, PEERS))
    """The best of these is what it is set beside."""


def tuned(label: str, **tuning: object) -> Arm:
    return Arm(label=label, tuning=tuple(tuning.items()))


JOB = Scene("Job, 96", 96, job_s=400)
BUSY_JOB = Scene("Job, 96, short gaps", 96, job_s=200, gap_cap_s=5)
MIXED = Scene("136 and 8 interactive", 136, window_s=600, interactive=8)
WITHOUT = (
    Arm(label="the gate", levers_off=("gate",)),
    tuned("a limit on the fill", full_fill=math.inf),
    tuned("warm turns passing the line", warm_share=math.inf),
    tuned("small prompts passing it", small_share=0),
    tuned("entering where there is room", memory_share=0),
    tuned("one cold prefill at a time", prefill_lead_s=math.inf),
    tuned("earning what the batch leaves", fed_fill=1e-9),
    tuned("earning for the target", line_share=0),
    tuned("`--theta-crit`", thresholds=changed(DEFAULT_THRESHOLDS, theta_crit=1)),
    *(Arm(label=lever, levers_off=(lever,)) for lever in ("hints", "migrations", "pacing")),
)
PARTS = {
    "jobs": [Case(replace(JOB, name=f"Job, {programs}", programs=programs)) for programs in (48, 96, 144)],
    "busy": [Case(BUSY_JOB), Case(BUSY_JOB, tuned("target 1,000 s", target_wait_s=1000))],
    "light": [Case(Scene(f"Steady, {programs}", programs)) for programs in (12, 24)],
    "targets": [Case(JOB, tuned(f"target {target:,} s", target_wait_s=target)) for target in (20, 300, 1000)],
    "classes": [
        Case(scene, Arm(label="classes", has_classes=True), (Arm(),))
        for scene in (MIXED, replace(MIXED, name=f"{MIXED.name}, long replies", reply_scale=8))
    ],
    "slower": [Case(replace(JOB, name="Job, 96, times 5", time_scale=5))],
    "gated": [Case(JOB, Arm("gated"))],
    "rules": [Case(JOB, replace(arm, label=f"without {arm.label}"), (Arm(),)) for arm in WITHOUT],
}
SHORT_SHARE = 0.1
"""Of each job and window, in the short form."""


@functools.cache
def trace_of(paths: tuple[Path, ...], reply_scale: int) -> Trace:
    trace = load_trace(paths) if paths else synthetic_trace(0, 12_000, 30)

    def scaled(program):
        turns = (changed(turn, output_tokens=turn.output_tokens * reply_scale) for turn in program.turns)
        return changed(program, turns=tuple(turns))

    return changed(trace, programs=tuple(map(scaled, trace.programs)))


def simulate(paths: tuple[Path, ...], share: float, scene: Scene, arm: Arm, seed: int) -> Summary:
    slow, standard = scene.time_scale, Settings() if paths else Settings(token_divisor=1, time_divisor=0.25)
    settings = changed(
        standard,
        programs=scene.programs,
        seed=seed,
        gap_cap_s=scene.gap_cap_s,
        group=(Group(programs=scene.interactive, traffic_class=INTERACTIVE.name),) if scene.interactive else (),
        job_s=scene.job_s and scene.job_s * share * slow,
        warmup_s=200 * math.sqrt(share) * slow,
        window_s=scene.window_s * share * slow,
        ramp_s=standard.ramp_s * slow,
        **{name: getattr(standard, name) / slow for name in standard.__struct_fields__ if name.endswith("_per_s")},
        time_divisor=standard.time_divisor / slow,
    )
    costs = {name: value * slow for name, value in asdict(Hardware()).items() if name.endswith("_s")}
    policy = PolicySettings(**dict(arm.tuning))
    policy.target_wait_s *= slow
    setup = Setup(
        hardware=Hardware(**costs),
        policy_settings=policy,
        levers_off=arm.levers_off,
        clients=Clients(classes={INTERACTIVE.name: INTERACTIVE} if arm.has_classes else {}),
    )
    return run(arm.policy, Workload(trace_of(paths, scene.reply_scale), settings), setup)


def speed(summary: Summary) -> float:
    return 1 / summary.job_done_s if summary.job_done_s else summary.output_tokens_per_s


def verdict(case: Case, runs: dict[tuple[Scene, Arm], list[Summary]]) -> dict[str, object]:
    ours = runs[case.scene, case.arm]
    rival = max(case.rivals, key=lambda arm: fmean(map(speed, runs[case.scene, arm])))
    theirs = runs[case.scene, rival]
    # Waits are set beside those of the first rival, which serves first come, first served.
    first = runs[case.scene, case.rivals[0]]
    return {
        "scene": case.scene.name,
        "arm": case.arm.label or case.arm.policy,
        "rival": rival.policy,
        "unit": "s" if case.scene.job_s else "tok/s",
        "figures": [round(each.job_done_s or each.output_tokens_per_s, 1) for each in ours],
        "rival_figures": [round(each.job_done_s or each.output_tokens_per_s, 1) for each in theirs],
        "ratios": [round(speed(one) / speed(other), 4) for one, other in zip(ours, theirs, strict=True)],
        "wait_max_s": [round(each.wait_max_s, 1) for each in ours],
        "rival_wait_max_s": [round(each.wait_max_s, 1) for each in theirs],
        "first_rival_wait_max_s": [round(each.wait_max_s, 1) for each in first],
        "interactive_wait_p90_s": [round(each.groups[1].summary.wait_p90_s, 2) for each in ours if each.groups],
    }


def table_of(rows: list[dict]) -> Table:
    headings = "Scene", "Arm", "Result", "Rival", "Its result", "Speed ratio", "Longest wait", "The rival's"
    table = Table(*headings, "Interactive p90", box=box.MARKDOWN)
    for row in rows:
        ratios, p90s_s = row["ratios"], row["interactive_wait_p90_s"]
        table.add_row(
            row["scene"],
            row["arm"],
            f"{fmean(row['figures']):,.0f} {row['unit']}",
            row["rival"],
            f"{fmean(row['rival_figures']):,.0f} {row['unit']}",
            f"{fmean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{max(row['wait_max_s']):,.0f} s",
            f"{max(row['rival_wait_max_s']):,.0f} s",
            f"{max(p90s_s):.1f} s" if p90s_s else "",
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--trace", type=Path, action="append", default=[], help="without one, programs are synthetic")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--short", action="store_true", help="a tenth of each job and window")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--json", type=Path, help="also write each seed's figures to this file")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part named {min(unknown)}")
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    paths = tuple(options.trace)
    try:
        source = trace_of(paths, 1).name
    except TraceError as error:
        parser.error(str(error))

    cases = [case for part in options.parts or PARTS for case in PARTS[part]]
    arms = dict.fromkeys((case.scene, arm) for case in cases for arm in (case.arm, *case.rivals))
    one_run, status = functools.partial(simulate, paths, SHORT_SHARE if options.short else 1), Console(stderr=True)
    with ProcessPoolExecutor(options.jobs) as pool:
        pending = {key: [pool.submit(one_run, *key, seed) for seed in range(options.seeds)] for key in arms}
        waiting = track(pending.items(), "Simulating", console=status, transient=True, disable=not status.is_terminal)
        runs = {key: [future.result() for future in futures] for key, futures in waiting}
    rows = [verdict(case, runs) for case in cases]
    if options.json:
        head = {"format": "aginfer-judge", "version": 1, "simulated": True, "trace": source, "short": options.short}
        options.json.write_text("[\n" + ",\n".join(json.dumps(head | row) for row in rows) + "\n]\n")
    Console(highlight=False, width=200).print(
        f"Simulated: {source}, {options.seeds} seeds", table_of(rows), markup=False
    )


if __name__ == "__main__":
    main()
