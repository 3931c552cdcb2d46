"""The judge, in its short form and on synthetic programs: the policy holds its own beside the best stock flags."""

import json
import subprocess
import sys
from pathlib import Path

from harness.processes import scratch
from harness.stages import main

JUDGE = [sys.executable, Path(__file__).parents[2] / "benchmarks/judge.py"]


async def stage_every_scene_and_rule_is_judged():
    out = scratch() / "judge.json"
    done = subprocess.run([*JUDGE, "--short", "--seeds=1", "--jobs=1", "--json", out], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("Simulated"), done.stderr
    rows = {(row["scene"], row["arm"]): row for row in json.loads(out.read_text())}
    assert all(scene in done.stdout and arm in done.stdout for scene, arm in rows)
    ratios = {key: row["ratios"][0] for key, row in rows.items()}

    # One seed of a short job is noisy, and largely a cold start, so these bounds catch only a real loss.
    assert all(ratio > 0.88 for (_, arm), ratio in ratios.items() if not arm.startswith("without")), ratios
    for programs in (48, 96, 144):
        row = rows[f"Job, {programs}", "aginfer"]
        assert row["wait_max_s"][0] < 3 * programs
    assert abs(ratios["Job, 96, times 5", "aginfer"] / ratios["Job, 96", "aginfer"] - 1) < 0.1
    assert rows["136 and 8 interactive", "classes"]["interactive_wait_p90_s"][0] < 3
    assert ratios["Job, 96", "without the gate"] < 0.7
    return f"a job of 96 programs ends {ratios['Job, 96', 'aginfer']:.2f} times sooner than with the best stock flags"


async def stage_a_part_that_does_not_exist_is_refused():
    done = subprocess.run([*JUDGE, "best"], capture_output=True, text=True)
    assert done.returncode == 2 and "no part named best" in done.stderr


if __name__ == "__main__":
    main(globals())
