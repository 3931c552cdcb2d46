
import pytest

from aginfer.protocol import Unit, Work
from aginfer.scheduler.model import Outcome
from aginfer.status.page.overview import overview
from aginfer.status.page.sampler import Sampler
from aginfer.telemetry.history import SLOTS, SPANS_S, History, Tally
from page_world import PageWorld
from policy_world import HBM


@pytest.fixture
def world():
    return PageWorld()


def test_the_history_is_bounded_and_each_span_covers_its_time():
    history = History()
    for _ in range(100_000):
        history.open.totals["output_tokens"] += 7
        history.close(1.002)
    for span_s in SPANS_S:
        whole = Tally.of(history.slots[span_s])
        assert len(history.slots[span_s]) == SLOTS and whole.seconds == pytest.approx(span_s, rel=0.02)
        assert whole.per_s("output_tokens") == pytest.approx(7 / 1.002)


def test_the_engines_counters_count_from_first_contact_and_through_its_restart(world):
    world.disk_tokens, world.sampler = 1000, Sampler(world.loop, world.metrics.history)
    for written_bytes in (500, 800, 100):
        world.reported["disk_written_bytes"] = written_bytes
        world.elapse(1)
    assert world.read()["wear"]["bytes_per_day"] == pytest.approx(400 / 3 * 86_400)


@pytest.mark.parametrize(
    ("output_tokens", "decoded_tokens", "expected"), [(50, 49, (5, 0)), (None, 49, (4.9, 0)), (None, 0, (0, 1))]
)
def test_throughput_goes_by_the_engine_when_replies_give_no_usage(world, output_tokens, decoded_tokens, expected):
    world.metrics.count_turn(world.run("a", 100), Outcome(output_tokens=output_tokens), None)
    world.reported["decode"] = Work(1, decoded_tokens)
    world.elapse(10)
    throughput = world.read()["throughput"]
    assert (throughput["tokens_per_s"], throughput["uncounted_turns"]) == expected


@pytest.mark.parametrize(
    ("reported", "was_gated", "found_tokens"),
    [([1000], True, 1000), ([5000, 0], True, 0), ([0], True, 4000), ([None], True, 4000), ([0], False, 5000)],
)
def test_a_rebuild_is_what_a_turn_repeated_and_did_not_find(world, reported, was_gated, found_tokens):
    world.serve("a", 5000)
    turn = world.arrive("a", 9000)
    turn.cached_tokens = 4000
    if not was_gated:
        world.policy.decide(None, world.clock.now)
    for cached_tokens in reported:
        outcome = Outcome(prompt_tokens=9000, cached_tokens=cached_tokens)
        world.metrics.count_rebuild(turn, outcome, world.policy, world.loop.view)
    world.elapse(10)
    assert world.read()["rebuilds"]["share"] == pytest.approx(world.policy.costs.prefill_s(found_tokens, 5000) / 10)


def test_the_time_to_first_token_is_the_mean_of_the_streams_that_gave_one(world):
    assert world.read()["classes"][0]["first_token_s"] is None
    for outcome, wait_s in (("served", 1), ("served", 4), ("unstreamed", 30), ("abandoned", 60)):
        world.metrics.count_wait(world.run("a", 100), outcome, world.clock.now + wait_s)
    world.elapse(1)
    assert world.read()["classes"][0]["first_token_s"] == 2.5


def test_room_is_promised_until_the_kv_has_come(world):
    def promised():
        world.decide()
        return {tier["name"]: tier["tokens"]["promised"] for tier in world.read()["tiers"]}

    world.locked_tokens = 0
    world.send("a", 14_000)
    assert promised() == {"hbm": HBM, "dram": 14_000 - HBM}
    world.units.append(Unit("a", None, 8000, ("hbm",), ("a",), True))
    assert promised() == {"hbm": HBM - 8000, "dram": 14_000 - HBM}
    world.units.append(Unit("b", "a", 6000, ("dram",), ("a",), True))
    assert promised() == {"hbm": 0, "dram": 0}


def test_a_time_with_no_report_is_a_gap_in_the_charts(world):
    world.elapse(3)
    world.loop.on_failed_reading(is_lasting=False)
    world.clock.run_until(world.clock.now)
    world.sampler.sample(world.clock.now, 3.0)
    world.elapse(3)
    reading = world.read()
    assert reading["load"]["series"] == [0, None, 0] and reading["tiers"][0]["series"]["locked"] == [0.6, None, 0.6]


def test_the_overview_is_bounded_puts_held_first_and_sums_ranks(world):
    world.tracker.reconcile({f"idle-{number}": 96 for number in range(500)}, now=0)
    world.run("running", 96)
    world.units += [
        Unit("a", None, 32, ("dram", "hbm"), ("held", "running"), False),
        Unit("b", "a", 64, ("disk",), ("held",), False),
    ]
    world.reported.update(prompt_tokens=5, hit_tokens={"hbm": 2})
    world.ranks = lambda: [world.rank(), world.rank()]
    world.decide()
    world.arrive("held", 96)

    reading = overview(world.loop, now=3)

    held, running, *idle = reading["programs"]
    assert (held["id"], held["held_s"], held["kv_tokens"]) == ("held", 3, {"hbm": 64, "disk": 128})
    assert (running["id"], running["kv_tokens"]) == ("running", {"hbm": 64})
    assert len(idle) == 58 and reading["states"] == {"acting": 500, "reasoning": 1, "paused": 1}
    hbm = {"capacity_tokens": 2 * HBM, "used_tokens": 64, "live_tokens": 64, "locked_tokens": 12_000, "hit_tokens": 4}
    assert (reading["tiers"]["hbm"], reading["prompt_tokens"]) == (hbm, 10)
    assert {"mode", "epoch", "held_requests", "held_for"} <= reading.keys()
