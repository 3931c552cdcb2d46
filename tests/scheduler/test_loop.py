import pytest

from aginfer.lab.simulator.clock import Clock
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.programs import Terms, TrafficClass
from aginfer.scheduler.settings import PolicySettings
from policy_world import World


def test_one_failed_reading_releases_nobody_and_a_long_silence_opens_the_gate():
    full = World().crowd(owed_s=100)
    for number in range(4):
        full.send(f"cold{number}", 400)
    full.decide()
    full.loop.on_failed_reading(is_lasting=False)
    full.clock.run_until(14)
    assert full.entered == []
    full.clock.run_until(16)
    assert [grounds for _, grounds in full.entered] == ["open"] * 4


@pytest.mark.parametrize("steps", [("dismiss", "pass"), ("pass", "dismiss")])
def test_a_turn_is_admitted_or_dismissed_and_never_both(full, steps):
    full.decide()
    verdicts, turn = [], full.arrive("cold", 5000)
    full.loop.submit(turn, verdicts.append)
    actions = {"dismiss": lambda: full.loop.dismiss_held("aborted"), "pass": lambda: full.play(100)}
    for step in steps:
        actions[step]()
    assert verdicts == ["admitted" if steps[0] == "pass" else "aborted"]
    assert (turn in full.tracker.in_engine) == (steps[0] == "pass")
    full.loop.finish(turn, None)
    assert len(full.tracker.in_engine) == 1 and not full.tracker.held


def restarted(**settings):
    """A daemon that has yet to hear from the engine, and thirty turns that are retrying."""
    world = World()
    world.clock, world.policy = Clock(), Policy(PolicySettings(**settings), world.tracker)
    world.loop = ControlLoop(world.policy, world.clock, world)
    for number in range(30):
        world.send(f"p{number}", 5000)
    world.clock.run_until(1.5)
    return world


def test_turns_are_held_until_the_engine_has_been_asked():
    world = restarted()
    assert world.entered == [] and set(world.obstacles().values()) == {"no_state"}
    assert world.admitted() == [("p0", "idle")]


def test_the_gate_opens_if_the_first_reading_fails_or_never_ends():
    failed, silent = restarted(), restarted()
    failed.loop.on_failed_reading(is_lasting=False)
    for world, at in ((failed, 1.6), (silent, 16)):
        world.clock.run_until(at)
        assert [grounds for _, grounds in world.entered] == ["open"] * 30


def test_the_hard_limit_holds_before_the_engine_has_been_asked():
    assert [grounds for _, grounds in restarted(max_wait_s=1).entered] == ["deadline"] * 30


@pytest.mark.parametrize("was_reading", [False, True])
@pytest.mark.parametrize("had_line", [False, True])
def test_a_daemon_that_was_stopped_does_not_take_that_for_the_engines_silence(full, had_line, was_reading):
    if had_line:
        full.send("early", 400)
    full.decide()
    full.clock.now += 16
    if was_reading:
        full.loop.on_failed_reading(is_lasting=False)
    for number in range(30):
        full.send(f"p{number}", 400)
    full.loop._pass()
    assert "open" not in dict(full.entered).values() and len(full.tracker.held) > 20


def test_a_stop_within_a_pass_delays_the_next_by_little(full, monkeypatch):
    full.send("cold", 400)
    decide = full.policy.decide

    def stopped(view, now):
        full.clock.now += 16
        return decide(view, now)

    with monkeypatch.context() as patch:
        patch.setattr(full.policy, "decide", stopped)
        full.clock._events.clear()
        full.loop._pass()
    passes = len(full.passes)
    full.clock.run_until(full.clock.now + 2.1)
    assert len(full.passes) > passes and "open" not in dict(full.entered).values()


@pytest.mark.parametrize(("failures", "entering"), [(1, 0), (2, 30)])
def test_with_nobody_held_the_gate_opens_at_the_second_failed_reading(full, failures, entering):
    for _ in range(failures):
        full.loop.on_failed_reading(is_lasting=False)
    for number in range(30):
        full.send(f"p{number}", 400)
    assert len(full.entered) == entering


@pytest.mark.parametrize("reloaded", [[TrafficClass("capped", max_running=100)], []], ids=["raised", "removed"])
def test_a_reload_applies_to_the_turns_that_are_held(reloaded):
    world = World()
    world.decide()
    for number in range(12):
        world.send(f"p{number}", 100, terms=Terms(TrafficClass("capped", max_running=2)))
    assert len(world.admitted()) == 2
    world.loop.set_classes(reloaded)
    assert len(world.admitted()) == 10


@pytest.mark.parametrize("has_traffic", [False, True])
def test_only_traffic_makes_work_for_an_engine_that_has_died(has_traffic):
    world = World()
    world.serve("idle", 1000)
    world.decide()
    world.passes.clear()
    world.clock.now += 11
    world.loop.on_failed_reading(is_lasting=False)
    if has_traffic:
        world.loop.finish(world.send("caller", 100), None)
    world.clock.run_until(world.clock.now + 0.25)
    world.loop.on_failed_reading(is_lasting=False)
    world.clock.run_until(world.clock.now + 1)
    assert [hint.context for each in world.passes for hint in each.hints] == ["caller"] * has_traffic
