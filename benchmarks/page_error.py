"""Sets the live page's estimates beside the simulator's truth.

The true gain is the output of a run with aginfer over that of a run that only observes, in stock's bytes of memory. The
true number of agents is where the 99th percentile of the wait reaches the target, between two loads of the sweep.
"""

import argparse
import functools
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

from msgspec.structs import replace

from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.run import Setup
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.synthetic import synthetic_trace
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S
from aginfer.status.history import SPANS_S
from harness.watched import Watched

WARMUP_S, WINDOW_S = 200, SPANS_S[0]
DISK = Hardware(disk_tokens=16_000_000)
WEAR_PROGRAMS, WEAR_GB_PER_DAY = 96, (2000, 15_000)


class Scene(NamedTuple):
    name: str
    programs: tuple[int, ...]
    settings: Settings = Settings()
    hardware: Hardware = Hardware()
    codec: str = "none"
    is_synthetic: bool = False


SCENES = (
    Scene("standard", (24, 48, 64, 96)),
    Scene("short pauses", (24, 36, 48, 64), Settings(gap_cap_s=5)),
    Scene("synthetic", (16, 32, 48), Settings(token_divisor=1, time_divisor=0.25), is_synthetic=True),
    Scene("q6", (48, 96, 128), codec="q6"),
    Scene("a disk", (48, 96, 144), hardware=DISK),
)


@functools.cache
def trace_of(paths):
    return load_trace(paths) if paths else synthetic_trace(0, 12_000, 30)


def simulate(paths, settings, hardware, codec, mode):
    """The output, the 99th percentile of the wait, and the page's estimates."""
    watched = Watched(Workload(trace_of(paths), settings), Setup(hardware=hardware.coded(codec)), mode, codec)
    watched.run(WARMUP_S + WINDOW_S)
    done = [record for record in watched.records if (record.done_s or 0) > WARMUP_S]
    wait_s = quantiles((record.first_token_s - record.sent_s for record in done), n=100)[-1]
    return sum(record.output_tokens for record in done), wait_s, watched.read()["estimates"]


def crossing(waits_s):
    """None if the sweep does not reach the target."""
    for (fewer, short_s), (more, long_s) in pairwise(waits_s.items()):
        if short_s <= DEFAULT_TARGET_WAIT_S < long_s:
            return fewer + (more - fewer) * (DEFAULT_TARGET_WAIT_S - short_s) / (long_s - short_s)
    return None


def compare(start, paths, seeds):
    """`start` begins a run, and gives its future. All are begun before the first is waited for."""

    def runs(scene, programs, hardware, codec, mode):
        settings = replace(scene.settings, programs=programs, warmup_s=WARMUP_S, window_s=WINDOW_S)
        chosen = () if scene.is_synthetic else paths
        return [start(chosen, replace(settings, seed=seed), hardware, codec, mode) for seed in seeds]

    pending = {
        (scene, n): (
            runs(scene, n, scene.hardware, scene.codec, "active"),
            runs(scene, n, Hardware(), "none", "observe"),
        )
        for scene in SCENES
        for n in scene.programs
    }
    limited = {
        limit: runs(SCENES[0], WEAR_PROGRAMS, replace(DISK, disk_write_gb_per_day=limit), "none", "active")
        for limit in WEAR_GB_PER_DAY
    }
    for (scene, programs), (active, observed) in pending.items():
        waits_s = {n: fmean(run.result()[1] for run in pending[scene, n][0]) for n in scene.programs}
        gain = sum(run.result()[0] for run in active) / sum(run.result()[0] for run in observed)
        # An observer estimates what scheduling alone would give.
        is_plain = (scene.hardware, scene.codec) == (Hardware(), "none")
        for mode, futures in {"active": active, "observe": observed if is_plain else []}.items():
            for said in (future.result()[2] for future in futures):
                head = {"scene": scene.name, "programs": programs}
                yield head | {"figure": f"gain, {mode}", "said": said.gain, "true": gain}
                if most := crossing(waits_s):
                    yield head | {"figure": f"agents that fit, {mode}", "said": said.most_agents, "true": most}
    unlimited = sum(run.result()[0] for run in pending[SCENES[-1], WEAR_PROGRAMS][0])
    for limit, futures in limited.items():
        head = {"scene": f"{limit} GB a day", "programs": WEAR_PROGRAMS, "figure": "gain from more writes"}
        gain = unlimited / sum(run.result()[0] for run in futures)
        yield from (head | {"said": run.result()[2].memory_gain, "true": gain} for run in futures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, action="append", required=True)
    parser.add_argument("--seed", type=int, action="append", help="repeatable (default: 2 and 3)")
    parser.add_argument("--jobs", type=int, help="processes")
    parser.add_argument("--json", type=Path, help="also write each estimate to this file")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        start = functools.cache(functools.partial(pool.submit, simulate))
        rows = list(compare(start, tuple(options.trace), options.seed or (2, 3)))
    if options.json:
        head = {"format": "aginfer-page-error", "version": 1, "simulated": True}
        lines = (json.dumps(head | row | {key: round(row[key], 2) for key in ("said", "true")}) for row in rows)
        options.json.write_text("[\n" + ",\n".join(lines) + "\n]\n")
    for figure in dict.fromkeys(row["figure"] for row in rows):
        errors = [row["said"] / row["true"] - 1 for row in rows if row["figure"] == figure]
        spread = f"from {min(errors):+.0%} to {max(errors):+.0%}"
        sys.stdout.write(
            f"{figure}: {len(errors)} estimates, a median error of {median(map(abs, errors)):.0%}, {spread}\n"
        )


if __name__ == "__main__":
    main()
