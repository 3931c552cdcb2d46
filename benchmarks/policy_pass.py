"""Times one pass of the policy, and how that grows with the number of programs.

Each timed pass has a new reading to plan migrations from, and HBM is full. A quarter of the programs are in the
engine, a quarter are held, and the rest are idle. The worst case also refits return times, and admits all the held.
"""

import json
import platform
import sys
import time

from aginfer.lab.bench.score import percentile
from aginfer.lab.simulator.request import BlockPrompt
from aginfer.protocol import PROTOCOL, EngineState, RankState, TierUsage, Unit
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.programs import Outcome
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S, PolicySettings
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.view import EngineView

SIZES = 256, 2560
PASSES = 200
TOKENS = 24_000
NOW = 100.0


def populate(programs: int) -> tuple[Tracker, EngineState]:
    tracker, units = Tracker(3600, programs, DEFAULT_TARGET_WAIT_S), []
    for number in range(programs):
        name, tokens = f"p{number}", TOKENS + 64 * (number % 100)
        prompt = BlockPrompt((range(number << 20, (number << 20) + tokens // 64),), 64, tokens)
        for at in (0.0, NOW * number / programs):
            turn = tracker.arrive(name, prompt, at)
            tracker.admit(turn, 0, at)
            tracker.finish(turn, Outcome("tool_calls", f"tool{number % 8}"), at)
        running, held = number % 4 == 0, number % 4 == 1
        if running or held:
            turn = tracker.arrive(name, prompt, NOW)
        if running:
            tracker.admit(turn, 0, NOW)
        if not held:
            tier = "dram" if number % 4 == 3 else "hbm"
            units.append(Unit(f"{name}-head", None, tokens - 4096, (tier,), (name,), running))
            units.append(Unit(f"{name}-tail", f"{name}-head", 4096, (tier,), (name,), running))
    hbm, dram = (sum(unit.tokens for unit in units if tier in unit.tiers) for tier in ("hbm", "dram"))
    locked = sum(unit.tokens for unit in units if unit.locked)
    tiers = {"hbm": TierUsage(hbm, hbm, locked, 0), "dram": TierUsage(dram * 5 // 4, dram, 0, 0)}
    rank = RankState(0, programs // 4, 0, tiers, units)
    rank.prefill.add([(0, TOKENS)], 1.5)
    return tracker, EngineState(PROTOCOL, "epoch", 64, 1, 0, [], [rank])


def measure(programs: int, case: str) -> dict[str, object]:
    tracker, state = populate(programs)
    worst = case == "worst"
    policy, times_ms = Policy(PolicySettings(max_wait_s=0.0 if worst else None), tracker), []
    # With no costs known every prefill is free, and nobody would stay held.
    policy.costs.observe(state.ranks[0])
    for number in range(1, PASSES + 1):
        now = NOW + number * (2.5 if worst else 0.001)
        view = EngineView(state, now)
        # The thread's own clock leaves out other work on the machine.
        started = time.thread_time()
        tracker.review(now)
        decisions = policy.decide(view, now)
        times_ms.append((time.thread_time() - started) * 1000)
    times_ms.sort()
    return {
        "case": case,
        "programs": programs,
        "admitted": len(decisions.admissions),
        "migrations": len(decisions.migrations),
        "p50_ms": round(percentile(times_ms, 50), 2),
        "p99_ms": round(percentile(times_ms, 99), 2),
    }


if __name__ == "__main__":
    rows = [measure(programs, case) for case in ("usual", "worst") for programs in SIZES]
    result = {"format": "aginfer-policy-pass", "version": 1, "python": platform.python_version(), "rows": rows}
    sys.stdout.write(json.dumps(result, indent=2) + "\n")
