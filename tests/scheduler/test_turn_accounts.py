"""What the scheduler notes on a turn for its record."""

import math
import random

import pytest

from aginfer.protocol import Unit, Work
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.programs import Outcome, Terms, TrafficClass
from policy_world import World


def test_a_wait_is_divided_among_its_reasons_and_an_outage_is_none_of_the_gates():
    world = World().crowd(owed_s=100)
    first, second = world.send("first", 5000), world.send("second", 5000)
    start, reason = world.clock.now, world.policy.obstacle(first)
    world.decide(start + 1)
    world.loop.finish(first, None)
    world.decide(start + 1)
    world.clock.now = start + 1.5
    world.loop.on_failed_reading(is_lasting=False)
    world.clock.run_until(start + 30)
    assert first.held_s == {reason: pytest.approx(1)} and second.grounds == "open"
    outage_s = second.admitted_at - start - 1.5
    assert second.held_s == pytest.approx({"in_line": 1, reason: 0.5, "no_state": outage_s}) and outage_s > 10


@pytest.mark.parametrize("seed", range(5))
def test_the_reasons_of_all_turns_are_those_of_each(seed):
    rng, world = random.Random(seed), World().crowd()
    classes = TrafficClass(), TrafficClass("capped", max_running=1)
    world.run("at the cap", 100, terms=Terms(classes[1]))
    for number in range(40):
        world.send(f"p{number}", rng.choice((50, 4000)), terms=Terms(rng.choice(classes)))
    world.decide()
    reasons = {turn: world.policy.obstacle(turn) for turn in world.tracker.held}
    assert reasons == world.policy.obstacles() == {turn: turn.held_for for turn in reasons}
    assert len(set(reasons.values())) >= 3


@pytest.mark.parametrize(
    ("path", "starts"),
    [
        ([("hbm",), ("hbm", "dram")], (math.inf, math.inf)),
        ([("hbm",), ("dram", "disk")], (500, math.inf)),
        ([("hbm",), ("dram",), ("disk",)], (500, 1000)),
        ([("hbm",), ("disk",)], (500, 500)),
    ],
)
def test_where_a_contexts_kv_passes_from_tier_to_tier(path, starts):
    world = World()
    world.serve("a", 500 * len(path), tier=None)
    world.units = [Unit(str(index), None, 500, tiers, ("a",), False) for index, tiers in enumerate(path)]
    world.decide()
    assert world.loop.view.tier_starts(world.tracker.contexts["a"]) == starts


def test_kv_that_the_gate_had_read_ahead_still_came_from_disk():
    world = World()
    world.disk_tokens = 100_000
    world.serve("a", 5000, tier="disk")
    turn = world.send("a", 5100)
    world.decide(world.clock.now + 0.25)
    world.units[0].tiers = "dram", "disk"
    world.decide(world.clock.now + 0.25)
    assert (turn.dram_from, turn.disk_from, turn.held_s) == (0, 0, {"disk_read": pytest.approx(0.5)})


@pytest.mark.parametrize(("has_first_token", "dram_from"), [(False, 0), (True, math.inf)])
def test_kv_that_leaves_hbm_in_the_engines_queue_came_from_dram(has_first_token, dram_from):
    world = World()
    world.serve("a", 5000, tier="hbm")
    world.decide(world.clock.now + 0.25)
    turn = world.send("a", 5100)
    assert turn.dram_from == math.inf
    if has_first_token:
        world.loop.first_token(turn)
    for tier in ("dram", "hbm"):
        world.units[0].tiers = (tier,)
        world.decide(world.clock.now + 0.25)
    assert turn.dram_from == dram_from


def decoding_world(step_s, request_s):
    world, work = World(), Work()
    for batch in (1, 8, 3, 20):
        work = Work(work.steps + 100, work.tokens + 100 * batch, 0, work.seconds + 100 * (step_s + request_s * batch))
        world.reported = {"decode": work}
        world.decide()
    return world


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("outcome", [Outcome(output_tokens=1001), Outcome(), None], ids=["counted", "no usage", "left"])
def test_the_gpu_seconds_of_a_batch_of_turns_sum_to_the_engines_time(batch, outcome):
    world = decoding_world(step_s=0.01, request_s=0.001)
    turns = [world.run(f"p{number}", 100) for number in range(batch)]
    busy_s = batch * world.policy.costs.prefill_s(0, 100) + 1000 * (0.01 + 0.001 * batch)
    world.clock.now += busy_s
    for turn in turns:
        turn.events = 0 if outcome and outcome.output_tokens else 1001
        world.loop.finish(turn, outcome)
    assert [turn.gpu_s for turn in turns] == pytest.approx([busy_s / batch] * batch, rel=1e-3)


def test_gpu_seconds_are_unknown_until_both_kinds_of_step_have_been_timed():
    world = World()
    turn = world.run("a", 100)
    world.clock.now += 1
    world.loop.finish(turn, Outcome(output_tokens=50))
    assert turn.gpu_s is None and CostModel().gpu_s(turn, Outcome(output_tokens=1), world.clock.now) is None
    assert world.policy.costs.gpu_s(turn, Outcome(output_tokens=1), world.clock.now) > 0


def test_a_stream_with_no_usage_draws_on_its_keys_share_like_any_other():
    world = decoding_world(step_s=0.01, request_s=0.001)
    counted, silent = (world.run(key, 100, terms=Terms(key=key)) for key in ("counted", "silent"))
    world.clock.now, silent.events = world.clock.now + 20, 1000
    world.loop.finish(counted, Outcome(output_tokens=1000))
    world.loop.finish(silent, Outcome())
    assert world.policy.shares.account(silent.terms).used_s == world.policy.shares.account(counted.terms).used_s > 1
