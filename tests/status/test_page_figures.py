import asyncio

import pytest

from aginfer.protocol import Unit, Work
from aginfer.scheduler.load import Load
from aginfer.scheduler.programs import Outcome, TrafficClass
from aginfer.status.history import SLOTS, SPANS_S, History, Tally, Waits
from aginfer.status.page.routes import Query
from aginfer.status.programs import overview
from aginfer.status.sampler import Sampler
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


def test_a_peak_is_a_maximum_in_every_span_and_a_young_daemons_axis_is_its_age(world, monkeypatch):
    def elapse(seconds, load, tokens):
        monkeypatch.setattr(world.loop, "load", lambda: Load(load))
        for _ in range(seconds):
            world.metrics.history.open.totals["output_tokens"] += tokens
            world.elapse(1)
        readings = [world.read(span_s=span_s) for span_s in SPANS_S]
        return [(each["load"]["peak"], each["throughput"]["peak"], each["covered_s"]) for each in readings]

    elapse(30, 0.5, 10)
    elapse(1, 1.42, 100)
    elapse(20, 0.5, 100)
    assert elapse(25, 0.5, 10) == [(1.42, 100, 76)] * 3
    assert elapse(324, 0.5, 10) == [(0.5, 10, 298), (1.42, 100, 400), (1.42, 100, 400)]


def test_the_engines_counters_count_from_first_contact_and_through_its_restart(world):
    world.disk_tokens, world.sampler = 1000, Sampler(world.loop, world.metrics)
    for written_bytes in (500, 800, 100):
        world.reported["disk_written_bytes"] = written_bytes
        world.elapse(1)
    assert world.read()["wear"]["bytes_per_day"] == pytest.approx(400 / 3 * 86_400)


@pytest.mark.parametrize(
    ("output_tokens", "decoded_tokens", "expected"), [(50, 49, (5, 0)), (None, 49, (4.9, 0)), (None, 0, (None, 1))]
)
def test_throughput_goes_by_the_engine_when_replies_give_no_usage(world, output_tokens, decoded_tokens, expected):
    world.count_turn(world.run("a", 100), Outcome(output_tokens=output_tokens), None)
    world.reported["decode"] = Work(1, decoded_tokens)
    world.elapse(10)
    throughput = world.read()["throughput"]
    assert (throughput["tokens_per_s"], throughput["uncounted_turns"]) == expected


def test_a_stream_is_on_time_or_late_by_its_first_token_and_not_by_the_gate(world):
    def figures():
        world.elapse(1)
        (figures,) = world.read()["classes"]
        return figures["on_time_share"], figures["longest_s"], figures["mean_s"]

    turn = world.arrive("a", 100)
    world.metrics.count_stream(turn)
    world.loop.submit(turn, lambda _: None)
    world.elapse(83)
    assert figures() == (None, 84, 0) and ("Waits are over target", "warning") in world.status()
    world.metrics.count_wait(turn, "served", world.clock.now)
    assert figures() == (0, 84, 0) and ("Waits are over target", "warning") not in world.status()
    world.send("unstreamed", 100)
    assert figures() == (0.5, 84, 0)


@pytest.mark.parametrize(
    ("outcome", "wait_s", "share"), [("served", 60, 1), ("served", 61, 0), ("abandoned", 5, None), ("abandoned", 61, 0)]
)
def test_the_target_has_no_grace_and_a_client_that_left_in_time_is_neither(world, outcome, wait_s, share):
    world.metrics.count_wait(world.run("a", 100), outcome, world.clock.now + wait_s)
    world.elapse(1)
    assert world.read()["classes"][0]["on_time_share"] == share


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


@pytest.mark.parametrize("served_turns", [0, 200])
def test_the_history_of_many_classes_is_summed_in_slices_once_to_judge_and_once_to_show(
    world, monkeypatch, served_turns
):
    world.classes += [TrafficClass(f"team-{number}") for number in range(200)]
    for _ in range(2 * SLOTS):
        for each in world.classes:
            world.metrics.history.open.waits[each.name].turns += 1
        world.metrics.history.open.totals["served_turns"] += served_turns
        world.metrics.history.close(3)
    added, add = [0], Waits.add

    def counting(self, other):
        added[-1] += 1
        add(self, other)

    async def read():
        reading = asyncio.create_task(world.feed.read(Query(), world.clock.time))
        while not reading.done():
            await asyncio.sleep(0)
            added.append(0)

    monkeypatch.setattr(Waits, "add", counting)
    asyncio.run(read())
    assert sum(added) <= 2 * SLOTS * len(world.classes) and max(added) < SLOTS * len(world.classes) / 10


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

    reading = overview(world.loop, world.metrics.reuse, now=3)

    held, running, *idle = reading["programs"]
    assert (held["id"], held["held_s"], held["kv_tokens"]) == ("held", 3, {"hbm": 64, "disk": 128})
    assert (running["id"], running["kv_tokens"]) == ("running", {"hbm": 64})
    assert len(idle) == 58 and reading["states"] == {"acting": 500, "reasoning": 1, "paused": 1}
    hbm = {"capacity_tokens": 2 * HBM, "used_tokens": 64, "live_tokens": 64, "locked_tokens": 12_000, "hit_tokens": 4}
    assert (reading["tiers"]["hbm"], reading["prompt_tokens"]) == (hbm, 10)
    assert {"mode", "epoch", "held_requests", "held_for"} <= reading.keys()
