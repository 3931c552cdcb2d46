"""`aginfer simulate` as a user runs it, on synthetic programs, and the promises that the policy keeps there."""

import json
import subprocess
import sys

from harness.stages import main

POLICIES = "aginfer", "gated", "stock", "tuned-stock", "hrrn", "thunder-style", "mori-style", "oracle", "unlimited"
FIGURES = {"turns_per_min", "output_tokens_per_s", "hit_rate", "wait_p50_s", "wait_p90_s", "wait_max_s"}


def command(*flags):
    return subprocess.run(
        [sys.executable, "-m", "aginfer", "simulate", *map(str, flags)], capture_output=True, text=True, check=False
    )


def simulate(policies, *flags):
    done = command("--json", *(f"--policy={policy}" for policy in policies), *flags)
    assert done.returncode == 0, done.stderr
    return {row["policy"]: row for row in json.loads(done.stdout)}


def each_seed(*flags):
    done = command("--json", "--policy=aginfer", "--seeds=3", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


async def stage_every_policy_reports_and_repeats_itself():
    rows = simulate(POLICIES, "--programs", 40, "--warmup-s", 30, "--window-s", 20)
    assert tuple(rows) == POLICIES
    assert all(row["programs"] == 40 and row["simulated"] for row in rows.values())
    assert all(row[figure] > 0 for row in rows.values() for figure in FIGURES)
    assert rows == simulate(POLICIES, "--programs", 40, "--warmup-s", 30, "--window-s", 20)


async def stage_overload_keeps_throughput_and_bounds_the_wait():
    rows = simulate(("aginfer", "stock", "tuned-stock", "unlimited"), "--programs", 48, "--max-wait-s", 60)
    turns = {policy: row["turns_per_min"] for policy, row in rows.items()}
    assert 2 * turns["stock"] < turns["aginfer"] <= turns["unlimited"]
    assert rows["aginfer"]["wait_max_s"] <= 75 < rows["tuned-stock"]["wait_max_s"]
    return "simulated turns a minute: " + ", ".join(f"{policy} {rate:.0f}" for policy, rate in turns.items())


async def stage_a_disk_meets_a_target_that_rebuilds_cannot():
    # Long programs with large contexts. The default ones end too soon to be rebuilt often.
    # Their first prompts alone take longer than the target, so the warm-up is long too.
    flags = "--programs", 30, "--synthetic-tokens", 25_000, "--synthetic-turns", 30, "--warmup-s", 300
    # The codec alone would nearly meet the target, and a shorter window varies by more than the disk adds.
    flags += "--kv-codec", "none", "--window-s", 400
    for without, having in zip(*(each_seed(*flags, "--disk-tokens", size) for size in (0, 2_000_000)), strict=True):
        assert having["wait_max_s"] <= 75 < without["wait_max_s"]
        assert having["turns_per_min"] > without["turns_per_min"]
    return f"simulated turns a minute: {without['turns_per_min']:.0f}, and {having['turns_per_min']:.0f} with a disk"


async def stage_with_no_lever_it_is_the_engine_alone():
    rows = simulate(
        ("aginfer", "write-back"),
        *(f"--without={lever}" for lever in ("gate", "hints", "migrations")),
        "--kv-codec=none",
    )
    # The daemon's events cut decode runs at other steps, and near collapse small differences grow.
    assert all(abs(rows["aginfer"][figure] / rows["write-back"][figure] - 1) < 0.2 for figure in FIGURES)


async def stage_no_harm_when_everything_fits():
    rows = simulate(("aginfer", "stock"), "--programs", 8)
    assert rows["aginfer"]["turns_per_min"] >= 0.97 * rows["stock"]["turns_per_min"]
    assert rows["aginfer"]["wait_max_s"] < rows["stock"]["wait_max_s"] + 1


async def stage_more_host_memory_carries_more_agents():
    small, large = (simulate(["stock"], "--dram-tokens", tokens)["stock"] for tokens in (500_000, 4_000_000))
    assert large["hit_rate"] > 0.85 > small["hit_rate"]


async def stage_a_sweep_draws_bars():
    done = command("--policy", "stock", "--programs", "8,48")
    assert done.returncode == 0 and done.stdout.startswith("Simulated") and "█" in done.stdout


if __name__ == "__main__":
    main(globals())
