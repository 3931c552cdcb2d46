"""What docs/policy.md promises, on seeded random workloads against the simulator's engine."""

import random
from collections import defaultdict
from importlib import import_module
from itertools import pairwise

import pytest
from msgspec.structs import asdict, replace

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.settings import Group
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator import run
from aginfer.lab.simulator.agents import Agents, Clients
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.command import SYNTHETIC
from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.request import Request
from aginfer.lab.traces.synthetic import synthetic_trace
from aginfer.protocol import RankState, Work
from aginfer.scheduler.classes import Terms, TrafficClass
from aginfer.scheduler.settings import PolicySettings
from policy_world import prompt

TARGET_S = 10
SEEDS = range(4)
TIMERS = {
    "aginfer.scheduler.loop": ["STALE_AFTER_S", "_LONGEST_SLEEP_S"],
    "aginfer.scheduler.announcer": ["HINT_TTL_S", "_RENEW_S"],
    "aginfer.scheduler.tracker": ["_REVIEW_INTERVAL_S", "_TOMBSTONE_S", "_END_REPEAT_S"],
    "aginfer.lab.simulator.agents": ["_CLIENT_DELAY_S"],
    "aginfer.lab.simulator.daemon": ["READ_INTERVAL_S"],
    "aginfer.lab.simulator.run": ["_IDLE_EXPIRY_S"],
}


class Scene:
    """Between two and six times the programs that fit."""

    def __init__(self, seed, **changes):
        draw = random.Random(seed)
        memory = {"hbm_tokens": draw.randrange(50_000, 70_000), "dram_tokens": draw.randrange(70_000, 100_000)}
        self.hardware = Hardware(**memory, disk_tokens=draw.choice((0, 0, 200_000)))
        self.trace = synthetic_trace(seed, draw.randrange(4000, 7000), 10)
        load = {"programs": draw.randrange(35, 70), "ramp_s": 5, "warmup_s": 30, "window_s": 120, "seed": seed}
        self.settings = replace(SYNTHETIC, **load | changes)

    def setup(self, clients=None, **policy):
        policy_settings = PolicySettings(**{"target_wait_s": TARGET_S} | policy)
        return run.Setup(hardware=self.hardware, policy_settings=policy_settings, clients=clients or Clients())

    def summary(self, policy="aginfer", **setup):
        return run.run(policy, Workload(self.trace, self.settings), self.setup(**setup))

    def start(self, **setup):
        setup, self.clock, self.admissions = self.setup(**setup), Clock(), []
        self.front = run.front_for(
            "aginfer", self.clock, Engine(self.clock, self.hardware, run.POLICIES["aginfer"]), setup
        )
        self.front.on_admission = self.admissions.append
        self.records = Agents(self.clock, self.front, Workload(self.trace, self.settings), setup.clients).records
        return self

    def play(self, **setup):
        self.start(**setup).clock.run_until(self.settings.window.end_s)
        return self


@pytest.mark.parametrize("seed", SEEDS)
def test_overload_neither_collapses_nor_starves(seed):
    scene = Scene(seed, programs=100)
    ours, peer = scene.summary(), scene.summary("tuned-stock")
    assert ours.output_tokens_per_s > 0.65 * peer.output_tokens_per_s
    assert ours.pace_p10 > 0 and ours.wait_max_s < 120 < peer.wait_max_s


@pytest.mark.parametrize("seed", SEEDS)
def test_no_turn_is_held_past_the_hard_limit(seed):
    scene = Scene(seed, window_s=30).play(max_wait_s=3)
    holds_s = [each.turn.admitted_at - each.turn.arrived_at for each in scene.admissions]
    assert max(holds_s) == pytest.approx(3)
    assert all(scene.clock.now - turn.arrived_at <= 3 for turn in scene.front.loop.tracker.held)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cold_turn_that_is_due_is_not_passed_by_a_younger_one(seed):
    swaps = [
        each.turn
        for each in Scene(seed).play().admissions
        if each.grounds == "deadline"
        or (each.grounds == "room" and each.turn.admitted_at >= each.turn.queued_at + TARGET_S)
    ]
    assert len(swaps) > 10 and all(first.queued_at <= second.queued_at for first, second in pairwise(swaps))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_held_turn_has_a_reason_and_an_empty_engine_is_given_one(seed):
    scene = Scene(seed).start()
    loop, reasons, idle = scene.front.loop, defaultdict(int), [False]
    for tenth in range(1, 900):
        scene.clock.run_until(tenth / 10)
        waiting = [turn for turn in loop.tracker.held if turn.arrived_at < scene.clock.now - 1]
        for turn in waiting:
            reasons[loop.policy.obstacle(turn)] += 1
        is_reading = any(loop.policy.obstacle(turn) == "disk_read" for turn in loop.tracker.held)
        idle.append(bool(waiting) and not loop.tracker.in_engine and not is_reading)
    assert reasons and None not in reasons
    assert not any(map(all, pairwise(idle)))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_first_step_that_compiles_for_minutes_leaves_no_debt(seed):
    scene = Scene(seed, programs=20, window_s=40)
    scene.hardware, scene.trace = Hardware(), synthetic_trace(seed, 2000, 3)
    scene.start().front.loop.policy.costs.observe(RankState(1, 0, 0, {}, [], prefill=Work(1, 300, 45_000, 120.0)))
    scene.clock.run_until(70)
    assert max((record.first_token_s or 70) - record.sent_s for record in scene.records) < TARGET_S


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_waits_while_everything_fits(seed):
    scene = Scene(seed, programs=4).play()
    assert max(each.turn.admitted_at - each.turn.arrived_at for each in scene.admissions) < 1


@pytest.mark.parametrize("seed", SEEDS)
def test_streaming_changes_no_decision(seed):
    scene = Scene(seed, window_s=40)
    assert scene.summary() == scene.summary(clients=Clients(streamed=False))


@pytest.mark.parametrize("seed", SEEDS)
def test_slower_time_changes_no_decision(seed, monkeypatch):
    """By four, which floats do exactly. The loop's own timers are all that is in seconds, so they are slowed too."""
    scene = Scene(seed)
    scene.hardware = replace(scene.hardware, disk_tokens=0)
    plain = scene.summary()
    for module, names in TIMERS.items():
        for name in names:
            monkeypatch.setattr(f"{module}.{name}", 4 * getattr(import_module(module), name))
    costs = {name: 4 * value for name, value in asdict(scene.hardware).items() if name.endswith("_s")}
    scene.hardware = replace(scene.hardware, **costs)
    scene.settings = replace(scene.settings, time_divisor=0.25, ramp_s=20, warmup_s=120, window_s=480)
    slow = scene.summary(target_wait_s=4 * TARGET_S)
    assert (slow.turns, slow.wait_max_s) == (plain.turns, 4 * plain.wait_max_s)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_heavier_class_waits_less_and_the_lighter_is_still_served(seed):
    scene = Scene(seed, group=(Group(programs=3, traffic_class="interactive"),))
    classes = {"interactive": TrafficClass("interactive", target_wait_s=1, weight=10)}
    batch, interactive = (group.summary for group in scene.summary(clients=Clients(classes=classes)).groups)
    assert interactive.wait_max_s < TARGET_S < batch.wait_max_s
    assert interactive.pace_mean > 2 * batch.pace_mean and batch.pace_p10 > 0


@pytest.mark.parametrize(("requests", "tokens", "ids"), [(60, 20_000, 1), (200, 7000, 200)])
def test_a_flood_under_another_key_leaves_the_agents_their_share(requests, tokens, ids):
    def turns_beside(flood):
        scene = Scene(0, programs=8)
        scene.hardware = Hardware()
        scene.start(target_wait_s=60).clock.run_until(30)
        for number in range(flood):
            record = TurnRecord(program=f"f{number % ids}", prompt_tokens=tokens, output_tokens=20, sent_s=30)
            request = Request(record, prompt(f"f{number}", tokens), "", "", None, lambda: None, terms=Terms(key="b"))
            scene.front.send(request)
        scene.clock.run_until(90)
        return sum((record.done_s or 0) > 30 for record in scene.records)

    assert turns_beside(requests) > 0.5 * turns_beside(0)
