"""What docs/policy.md guarantees: on default settings, for every seed, against the simulator's engine."""

import random
from collections import Counter
from importlib import import_module
from itertools import pairwise
from statistics import fmean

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
from aginfer.scheduler import returns
from aginfer.scheduler.programs import Terms, TrafficClass
from aginfer.scheduler.settings import PolicySettings
from policy_world import prompt

SEEDS = range(4)
pytestmark = pytest.mark.slow
TIMERS = {
    "aginfer.scheduler.loop": ["STALE_AFTER_S", "_LONGEST_SLEEP_S", "_PAUSE_S"],
    "aginfer.scheduler.values": ["HINT_TTL_S", "_RENEW_S"],
    "aginfer.scheduler.tracker": ["_REVIEW_INTERVAL_S", "_TOMBSTONE_S", "_END_REPEAT_S"],
    "aginfer.scheduler.returns": ["_FINAL_AFTER_S"],
    "aginfer.scheduler.view": ["_UNTIMED_REFILL_S"],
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
        policy_settings = PolicySettings(**policy)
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
def test_in_overload_a_job_does_not_collapse_and_nobody_starves(seed):
    scene = Scene(seed, programs=50, job_s=25)
    scene.hardware = replace(scene.hardware, disk_tokens=0)
    ours, first_come, tuned = (scene.summary(policy) for policy in ("aginfer", "write-back", "tuned-stock"))
    assert ours.job_done_s < min(first_come.job_done_s / 1.3, 1.05 * tuned.job_done_s)
    assert ours.wait_max_s < tuned.wait_max_s / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_no_turn_is_held_past_the_hard_limit(seed):
    scene = Scene(seed, window_s=10).play(max_wait_s=2)
    holds_s = [each.turn.admitted_at - each.turn.arrived_at for each in scene.admissions]
    assert max(holds_s) == pytest.approx(2)
    assert all(scene.clock.now - turn.arrived_at <= 2 for turn in scene.front.loop.tracker.held)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_head_of_the_line_is_passed_by_no_younger_turn_but_a_warm_one_that_it_could_not_replace(seed):
    scene, passed = Scene(seed, window_s=60).start(), Counter()

    def check(admission):
        (gate,), turn = scene.front.loop.policy.gates, admission.turn
        if (head := next(iter(gate.line), None)) and head.queued_at < turn.queued_at:
            passed[admission.grounds] += 1

    scene.front.on_admission = check
    scene.clock.run_until(90)
    assert list(passed) == ["warm"]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_held_turn_has_a_reason_and_an_empty_engine_is_given_one(seed):
    scene = Scene(seed).start()
    loop, reasons = scene.front.loop, Counter()
    for tenth in range(1, 600):
        scene.clock.run_until(tenth / 10)
        obstacles = Counter(map(loop.policy.obstacle, loop.tracker.held))
        reasons += obstacles
        assert not obstacles or obstacles.keys() - {"in_line"}, "nothing holds the head of the line"
        assert loop.tracker.in_engine or not obstacles or loop.policy.gates[0].reading
    assert reasons["no_room"] and reasons["in_line"] and not reasons["no_state"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_first_step_that_compiles_for_minutes_leaves_no_debt(seed):
    scene = Scene(seed, programs=20, window_s=20)
    scene.hardware, scene.trace = Hardware(), synthetic_trace(seed, 9000, 3)
    scene.start().front.loop.policy.costs.observe(RankState(1, 0, 0, {}, [], prefill=Work(1, 300, 45_000, 120.0)))
    scene.clock.run_until(50)
    assert max((record.first_token_s or 50) - record.sent_s for record in scene.records) < 10


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("memory_share", [0.25, 0.55])
def test_agents_that_fit_wait_about_as_long_as_with_no_gate(seed, memory_share):
    scene = Scene(seed, programs=8)
    context_tokens = fmean(turn.prompt_tokens for program in scene.trace.programs for turn in program.turns)
    hbm_tokens = round(8 * context_tokens / memory_share / 3)
    scene.hardware = Hardware(hbm_tokens=hbm_tokens, dram_tokens=2 * hbm_tokens)
    assert scene.summary().wait_max_s < scene.summary("write-back").wait_max_s + 2


@pytest.mark.parametrize("seed", SEEDS)
def test_streaming_changes_no_decision(seed):
    scene = Scene(seed, window_s=20)
    assert scene.summary() == scene.summary(clients=Clients(streamed=False))


@pytest.mark.parametrize("seed", SEEDS)
def test_slower_time_changes_no_decision(seed, monkeypatch):
    """By four, which floats do exactly. The loop's own timers are all that is in seconds, so they are slowed too."""
    scene = Scene(seed, window_s=40)
    scene.hardware = replace(scene.hardware, disk_tokens=0)
    plain = scene.summary()
    for module, names in TIMERS.items():
        for name in names:
            monkeypatch.setattr(f"{module}.{name}", 4 * getattr(import_module(module), name))
    for name in ("_EDGES", "_WIDTHS"):
        monkeypatch.setattr(returns, name, [4 * seconds for seconds in getattr(returns, name)])
    costs = {name: 4 * value for name, value in asdict(scene.hardware).items() if name.endswith("_s")}
    scene.hardware = replace(scene.hardware, **costs)
    scene.settings = replace(scene.settings, time_divisor=0.25, ramp_s=20, warmup_s=120, window_s=160)
    slow = scene.summary(target_wait_s=240, prefill_lead_s=4 * PolicySettings.prefill_lead_s)
    assert (slow.turns, slow.wait_max_s) == (plain.turns, 4 * plain.wait_max_s)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_heavier_class_waits_less_and_the_lighter_is_still_served(seed):
    scene = Scene(seed, window_s=60, group=(Group(programs=3, traffic_class="interactive"),))
    classes = {"interactive": TrafficClass("interactive", target_wait_s=2, weight=10)}
    batch, interactive = (group.summary for group in scene.summary(clients=Clients(classes=classes)).groups)
    assert interactive.wait_p90_s < 2 and 2 * interactive.wait_max_s < batch.wait_max_s
    assert interactive.pace_mean > 2 * batch.pace_mean and batch.pace_p10 > 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("requests", "tokens", "ids"), [(120, 20_000, 1), (400, 7000, 400)])
def test_a_flood_under_another_key_leaves_the_agents_half_of_their_output(seed, requests, tokens, ids):
    def turns_beside(flood):
        scene = Scene(seed, programs=8)
        scene.hardware = Hardware()
        scene.start().clock.run_until(10)
        for number in range(flood):
            record = TurnRecord(program=f"f{number % ids}", prompt_tokens=tokens, output_tokens=20, sent_s=10)
            request = Request(record, prompt(f"f{number}", tokens), "", "", None, lambda: None, terms=Terms(key="b"))
            scene.front.send(request)
        scene.clock.run_until(50)
        return sum((record.done_s or 0) > 10 for record in scene.records)

    assert turns_beside(requests) > 0.5 * turns_beside(0)


@pytest.mark.parametrize("seed", SEEDS)
def test_load_is_steady_and_rises_with_the_agents(seed):
    ranges = []
    for programs in (12, 30, 75):
        scene, ratios = Scene(seed, programs=programs).start(), []
        for now in range(30, 70, 2):
            scene.clock.run_until(now)
            ratios.append(scene.front.loop.load().ratio)
        assert all(0.8 < after / before < 1.25 for before, after in pairwise(ratios))
        ranges.append((min(ratios), max(ratios)))
    assert all(fewer[1] < more[0] for fewer, more in pairwise(ranges))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("target_wait_s", [60, 3600])
def test_the_expected_wait_is_within_a_factor_of_two(seed, target_wait_s):
    scene, expected_s = Scene(seed, programs=70).start(target_wait_s=target_wait_s), []
    for now in range(40, 70):
        scene.clock.run_until(now)
        expected_s.append(scene.front.loop.load().expected_wait_s)
    scene.clock.run_until(120)
    cold = (each.turn for each in scene.admissions if each.grounds != "warm" and 40 <= each.turn.arrived_at < 70)
    assert 0.5 < fmean(expected_s) / fmean(turn.admitted_at - turn.arrived_at for turn in cold) < 2
