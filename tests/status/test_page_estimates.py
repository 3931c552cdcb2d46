"""The estimates against simulated runs. `benchmarks/page_error.py` measures their error on real traces."""

import functools

import pytest
from msgspec.structs import replace

from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.agents import Clients
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.run import Setup
from aginfer.lab.traces.synthetic import synthetic_trace
from aginfer.protocol import Work
from aginfer.scheduler.programs import Outcome, TrafficClass
from aginfer.scheduler.settings import PolicySettings
from harness.watched import Watched
from page_world import PageWorld

SMALL = Hardware(hbm_tokens=100_000, dram_tokens=200_000)
FEW, MANY, TARGET_S, RUN_S = 4, 24, 20, 300
BATCH = TrafficClass("batch", target_wait_s=600)


def workload(programs):
    settings = Settings(programs=programs, token_divisor=1, time_divisor=0.25, ramp_s=5, window_s=RUN_S)
    return Workload(synthetic_trace(0, 12_000, 30), settings)


@functools.cache
def page_after(programs, mode="active", hardware=SMALL, codec="none"):
    """And the output, and the longest wait."""
    setup = Setup(hardware=hardware.coded(codec), policy_settings=PolicySettings(TARGET_S))
    reading = Watched(workload(programs), setup, mode, codec).run(RUN_S).read()
    return reading, reading["throughput"]["tokens_per_s"], reading["classes"][0]["longest_s"]


def steps(reading):
    return {step.title: step.detail for step in reading["next_steps"]}


@pytest.mark.parametrize(("mode", "codec"), [("active", "none"), ("observe", "none"), ("active", "q6")])
def test_the_gain_under_overload_is_within_a_quarter_of_the_truth(mode, codec):
    true_gain = page_after(MANY, codec=codec)[1] / page_after(MANY, "observe")[1]
    estimates = page_after(MANY, mode, codec=codec)[0]["estimates"]
    assert true_gain > 1.5 and estimates.gain == pytest.approx(true_gain, rel=0.25)
    assert estimates.agents == pytest.approx(MANY, rel=0.2)


@pytest.mark.parametrize("mode", ["active", "observe"])
def test_agents_that_fit_gain_nothing_and_are_given_no_step(mode):
    reading, *_ = page_after(FEW, mode)
    assert reading["estimates"].gain == pytest.approx(1, abs=0.04) and steps(reading) == {}


@pytest.mark.parametrize("mode", ["active", "observe"])
def test_the_agents_that_fit_are_the_same_seen_from_below_and_from_above(mode):
    fewer, more = 9, 18
    assert page_after(fewer)[2] < TARGET_S < page_after(more)[2]
    for programs in (FEW, MANY):
        assert fewer < page_after(programs, mode)[0]["estimates"].most_agents < more


def test_plain_overload_is_put_down_to_memory_and_an_observer_is_told_to_schedule():
    assert list(steps(page_after(MANY)[0])) == ["Add a disk tier", "Use a KV codec"]
    assert list(steps(page_after(MANY, "observe")[0])) == ["Start scheduling"]


def test_a_disk_that_is_too_small_is_to_be_made_larger():
    assert "Give the disk tier more room" in steps(page_after(MANY, hardware=replace(SMALL, disk_tokens=300_000))[0])


def test_a_limit_on_wear_that_binds_is_given_with_what_more_would_buy():
    disk = replace(SMALL, disk_tokens=4_000_000)
    reading, output, _ = page_after(MANY, hardware=replace(disk, disk_write_gb_per_day=1000))
    detail = steps(reading)["Allow the disk more writes"]
    assert "its limit of 1.0 TB a day" in detail and "TB a day more" in detail
    assert f"about {reading['estimates'].memory_gain:.1f} times" in detail
    assert reading["estimates"].memory_gain == pytest.approx(page_after(MANY, hardware=disk)[1] / output, rel=0.25)


@pytest.mark.parametrize("mode", ["active", "observe"])
def test_rebuilds_that_memory_does_not_explain_are_no_gain_and_no_want_of_memory(mode):
    watched = Watched(workload(FEW), Setup(hardware=SMALL), mode).run(60)
    watched.metrics.history.open.totals["rebuild_s"] += 30
    reading = watched.run(1).read()
    assert reading["estimates"].gain == pytest.approx(1, abs=0.04) and steps(reading) == {}


def test_what_was_measured_in_one_mode_is_not_taken_for_the_other():
    watched = Watched(workload(MANY), Setup(hardware=SMALL), "observe").run(90)
    assert list(steps(watched.read())) == ["Start scheduling"]
    watched.loop.mode = "active"
    reading = watched.run(1).read()
    assert reading["estimates"] is None and steps(reading) == {}


def test_estimates_say_what_they_lack():
    world = PageWorld()
    assert "30 turns" in world.read()["estimates_unknown"]
    for _ in range(40):
        turn = world.send("agent", 1000)
        world.loop.finish(turn, outcome := Outcome(prompt_tokens=1000, output_tokens=5, cached_tokens=1000))
        world.count_turn(turn, outcome)
        world.elapse(1)
    reading = world.read()
    assert reading["estimates"] is None and "decode steps" in reading["estimates_unknown"]


@pytest.mark.parametrize("away_s", [280, 3000])
def test_agents_that_come_back_from_a_long_break_count_once_each(away_s):
    world, names = PageWorld(), [f"agent-{number}" for number in range(8)]
    world.reported["decode"] = Work(1000, 8000, 10**6, 10.0)

    def work(rounds):
        for _ in range(rounds):
            for name in names:
                turn = world.run(name, 1000)
                world.loop.finish(turn, outcome := Outcome(prompt_tokens=1000, output_tokens=5, cached_tokens=1000))
                world.count_turn(turn, outcome)
            world.elapse(5)

    work(2)
    world.elapse(away_s)
    work(8)
    assert world.read()["estimates"].agents == pytest.approx(len(names), rel=0.15)


def test_nothing_is_estimated_while_a_cap_and_not_the_engine_sets_the_pace():
    def reading(cap):
        clients = Clients(classes={"default": TrafficClass(max_running=cap)})
        setup = Setup(hardware=SMALL, policy_settings=PolicySettings(TARGET_S), clients=clients)
        return Watched(workload(MANY), setup).run(120).read()

    capped = reading(1)
    assert capped["estimates"] is None and "`max_running`" in capped["estimates_unknown"]
    assert "Raise `max_running`" in steps(capped) and reading(MANY)["estimates"]


def test_the_agents_that_fit_come_with_the_wait_that_they_were_counted_for():
    watched = Watched(workload(FEW), Setup(hardware=SMALL, clients=Clients(classes={"batch": BATCH}))).run(120)
    assert watched.read()["estimates"].longest_target_s is None
    watched.metrics.history.open.waits[BATCH.name].turns += 1
    assert watched.run(1).read()["estimates"].longest_target_s == BATCH.target_wait_s
