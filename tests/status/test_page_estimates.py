"""The estimates against simulated runs. `benchmarks/page_error.py` measures their error on real traces."""

import functools

import pytest
from msgspec.structs import replace

from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.run import Setup
from aginfer.lab.traces.synthetic import synthetic_trace
from aginfer.scheduler.programs import Outcome
from aginfer.scheduler.settings import PolicySettings
from harness.watched import Watched
from page_world import PageWorld

SMALL = Hardware(hbm_tokens=100_000, dram_tokens=200_000)
FEW, MANY, TARGET_S, RUN_S = 4, 24, 20, 300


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
