"""Simulates a fleet behind the gateway: a fixed job, a replica that joins, and one that dies.

Each scene runs under both of the simulator's placements. It prints a JSON line for each run.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.gateway import Fleet, moves
from aginfer.lab.simulator.run import Setup, replay_fleet, summarise
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import Trace, TraceError
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S

EVENT_S = 150.0
"""When a replica joins or dies. The loads have settled by then."""
AFTER_S = 3 * DEFAULT_TARGET_WAIT_S


def simulate(trace: Trace, fleet: Fleet, **settings):
    workload, setup = Workload(trace, Settings(**settings)), Setup(fleet=fleet)
    replayed = replay_fleet("aginfer", workload, setup)
    return summarise(replayed, workload, setup), replayed


def job(trace: Trace, rule: str, seed: int, replicas: int, programs: int, job_s: float) -> dict[str, float]:
    fleet = Fleet(replicas=replicas, rule=rule)
    summary, replayed = simulate(trace, fleet, programs=replicas * programs, seed=seed, job_s=job_s)
    return {
        "job_done_s": summary.job_done_s,
        "job_mean_done_s": summary.job_mean_done_s,
        "wait_max_s": summary.wait_max_s,
        "moved": len(moves(replayed.stays)),
    }


def after_event(trace: Trace, fleet: Fleet, programs: int, seed: int):
    return simulate(trace, fleet, programs=programs, seed=seed, warmup_s=EVENT_S, window_s=AFTER_S)


def join(trace: Trace, rule: str, seed: int, programs: int) -> dict[str, float]:
    """A slot is on the replica that served its latest turn."""
    summary, replayed = after_event(trace, Fleet(replicas=4, rule=rule, join_s=EVENT_S), 3 * programs, seed)
    slots = {record.program: record.slot for record in replayed.records}
    homes = list({slots[stay.program]: stay.replica for stay in replayed.stays}.values())
    moved = moves(replayed.stays).values()
    return {
        "of_its_share": homes.count(3) / (len(homes) / 4),
        "moved": len(moved),
        "moved_twice": sum(len(left) > 1 for left in moved),
        "output_tokens_per_s": summary.output_tokens_per_s,
        "wait_max_s": summary.wait_max_s,
    }


def death(trace: Trace, rule: str, seed: int, programs: int) -> dict[str, float]:
    """The output is set beside that of three replicas which had all the programs from the start."""
    summary, replayed = after_event(trace, Fleet(replicas=4, rule=rule, fail_s=EVENT_S), 4 * programs, seed)
    settled, _ = after_event(trace, Fleet(replicas=3, rule=rule), 4 * programs, seed)
    left = [before for each in moves(replayed.stays).values() for before, after in each if after.done_s > EVENT_S]
    return {
        "moved_from_it": sum(stay.replica == 0 for stay in left),
        "moved_from_others": sum(stay.replica != 0 for stay in left),
        "of_settled_output": summary.output_tokens_per_s / settled.output_tokens_per_s,
    }


SCENES = {
    "job-1": (job, 12, {"replicas": 1, "programs": 48, "job_s": 200}),
    "job-4": (job, 3, {"replicas": 4, "programs": 48, "job_s": 200}),
    "short-job-1": (job, 12, {"replicas": 1, "programs": 48, "job_s": 60}),
    "short-job-64": (job, 1, {"replicas": 64, "programs": 48, "job_s": 60}),
    "join-64": (join, 3, {"programs": 64}),
    "join-96": (join, 3, {"programs": 96}),
    "death": (death, 3, {"programs": 48}),
}
"""With the seeds to run. Programs are for each replica that is there at the start."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=f"of {', '.join(SCENES)} (default: all)")
    parser.add_argument("--trace", type=Path, action="append", required=True)
    parser.add_argument("--placement", choices=("room", "requests"), help="only this one")
    options = parser.parse_args()
    if unknown := set(options.scenes) - SCENES.keys():
        parser.error(f"there is no scene named {min(unknown)}")
    try:
        trace = load_trace(tuple(options.trace))
    except TraceError as error:
        parser.error(str(error))
    for name in options.scenes or SCENES:
        scene, seeds, sizes = SCENES[name]
        rules = [options.placement] if options.placement else ["room", "requests"]
        for rule in rules[:1] if sizes.get("replicas") == 1 else rules:
            runs = [scene(trace, rule, seed, **sizes) for seed in range(seeds)]
            figures = {figure: [round(run[figure], 3) for run in runs] for figure in runs[0]}
            means = {figure: round(fmean(values), 3) for figure, values in figures.items()}
            head = {"format": "aginfer-fleet", "version": 1, "simulated": True, "scene": name, "placement": rule}
            print(json.dumps(head | {"means": means, "seeds": figures}), flush=True)


if __name__ == "__main__":
    main()
