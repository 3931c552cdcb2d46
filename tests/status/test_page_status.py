import asyncio

import httpx
import pytest
from starlette.exceptions import HTTPException

from aginfer.link.reader import Mismatch
from aginfer.protocol import Support
from aginfer.proxy.errors import ReplyCut, failure_of
from aginfer.scheduler.programs import Outcome, Terms, TrafficClass
from aginfer.status.page.figures import is_wear_limit_reached
from page_world import PageWorld

HEALTHY, BUSY, GONE = ("Healthy", "good"), ("Busy", "warning"), ("The engine is not answering", "bad")


@pytest.fixture
def world():
    return PageWorld()


@pytest.mark.parametrize(
    ("has_work", "silent_s", "error", "status"),
    [
        (True, 1, None, HEALTHY),
        (True, 5, None, BUSY),
        (True, 40, httpx.ReadTimeout(""), BUSY),
        (True, 150, httpx.ReadTimeout(""), GONE),
        (True, 5, httpx.ConnectError(""), GONE),
        (False, 40, httpx.ReadTimeout(""), GONE),
        (False, 1, Mismatch("refuses the token"), ("The daemon cannot work with this engine", "bad")),
    ],
)
def test_a_silent_engine_is_busy_only_while_it_has_work_and_listens(world, has_work, silent_s, error, status):
    if has_work:
        world.run("a", 100)
    world.clock.now += silent_s
    if error:
        world.reader.error = error
        world.loop.on_failed_reading(is_lasting=isinstance(error, Mismatch))
    assert world.status() == [status]


def test_orders_that_fail_are_named_unless_a_busy_engine_explains_them(world):
    world.sender.consecutive_failures, world.sender.recent_errors = 2, [{"endpoint": "hints", "error": "HTTP 500"}]
    assert "2 failures in a row, the latest on `hints`: HTTP 500" in world.read()["status"][0].detail
    world.run("a", 100)
    world.clock.now += 7
    assert world.status() == [BUSY]


@pytest.mark.parametrize(("failed", "tone"), [(1, "good"), (3, "warning"), (10, "bad")])
def test_failing_turns_are_told_until_others_are_served_or_five_minutes_pass(world, failed, tone):
    turn = world.run("a", 100)
    for number in range(10):
        world.count_turn(turn, *((None, "the engine answered 500") if number < failed else (Outcome(), None)))
    for seconds, expected in ((1, tone), (200, tone), (110, "good")):
        world.elapse(seconds)
        assert world.status()[0][1] == expected


def test_old_failures_give_way_to_turns_that_are_served(world):
    turn = world.run("a", 100)
    world.count_turn(turn, None, "the engine answered 500")
    world.elapse(70)
    world.count_turn(turn, Outcome(), None)
    world.elapse(1)
    assert world.status() == [HEALTHY]


@pytest.mark.parametrize(
    ("times", "status", "error", "failure"),
    [
        ((0, None), 500, None, "the engine answered 500"),
        ((0, 1), 200, None, "the engine's reply reported an error"),
        ((0, 1), 200, ReplyCut(), "the engine's reply broke off"),
        ((None, None), None, HTTPException(429, "too many wait"), "too many wait"),
        ((None, None), None, asyncio.CancelledError(), "the client gave up at the gate"),
        ((0, None), None, asyncio.CancelledError(), "the client gave up before the reply"),
        ((0, 1), 200, asyncio.CancelledError(), None),
    ],
)
def test_why_a_turn_failed(world, times, status, error, failure):
    turn = world.arrive("a", 100)
    turn.admitted_at, turn.first_token_at = times
    assert failure_of(turn, status, error) == failure


def test_a_class_at_its_cap_is_late_against_its_own_target_and_is_told_so(world):
    capped = TrafficClass("capped", target_wait_s=2, max_running=1)
    world.classes.append(capped)
    first = world.run("first", 100, terms=Terms(capped))
    world.send("second", 100, terms=Terms(capped))
    world.elapse(5)
    assert world.status() == [("Waits are over target", "warning")]
    assert [(each["held"], each["longest_s"], each["is_late"]) for each in world.read()["classes"]] == [
        (0, 0, False),
        (1, 5, True),
    ]
    world.loop.finish(first, Outcome())
    world.elapse(1)
    assert world.read()["classes"][1]["on_time_share"] == 0 and world.steps() == ["Raise `max_running`"]


def overload(world):
    world.crowd()
    for number in range(20):
        world.send(f"cold-{number}", 9000)
    world.elapse(3)


@pytest.mark.parametrize(
    ("disk_tokens", "used_tokens", "allowance_tokens", "step"),
    [
        (0, 0, None, "Add a disk tier"),
        (1000, 990, None, "Give the disk tier more room"),
        (10**6, 500, 10, "Allow the disk more writes"),
        (1000, 0, None, "Give the cache more DRAM"),
    ],
)
def test_the_next_step_for_want_of_memory(world, disk_tokens, used_tokens, allowance_tokens, step):
    world.disk_tokens, world.reported["disk_allowance_tokens"] = disk_tokens, allowance_tokens
    if used_tokens:
        world.serve("stored", used_tokens, "disk")
    assert world.steps() == []
    overload(world)
    assert world.status() == [("Overloaded", "warning")] and world.steps() == [step, "Use a KV codec"]
    world.codec = "q6"
    world.decide()
    assert world.steps() == [step]


def test_an_allowance_that_covers_a_program_is_not_the_limit_however_large_memory_is(world):
    for number in range(10):
        world.serve(f"p{number}", 100)
    world.disk_tokens = 10**6
    for allowance_tokens, is_reached in ((500, False), (50, True)):
        world.reported["disk_allowance_tokens"] = allowance_tokens
        world.decide()
        assert is_wear_limit_reached(world.loop.last_view) == is_reached


def test_an_overload_names_a_wait_only_if_one_is_expected(world):
    world.run("resident", 900_000)
    world.elapse(1)
    assert world.read()["status"][0].detail.endswith("within the target wait.")
    overload(world)
    assert "A cold turn can expect to wait" in world.read()["status"][0].detail


def test_a_gated_engine_is_not_offered_what_it_cannot_have(world):
    overload(world)
    world.loop.view.state.support = Support("gated")
    assert world.steps() == ["Give the engine a larger cache"]


def test_a_full_gpu_is_not_blamed_on_the_cache():
    world = PageWorld(target_wait_s=5)
    world.queued = 1
    world.run("long", 14_000)
    world.serve("warm", 2000)
    world.send("warm", 2100)
    world.elapse(8)
    assert world.read()["obstacles"] == {"engine_full": 1} and world.steps() == ["Add a replica, or run fewer agents"]


def test_an_observer_that_sees_rebuilds_is_told_to_schedule(world):
    world.loop.mode = "observe"
    world.metrics.history.open.totals["rebuild_s"] = 3
    world.elapse(10)
    assert world.read()["load"]["ratio"] is None and world.steps() == ["Start scheduling"]


@pytest.mark.parametrize(("allowance_tokens", "steps"), [(None, ["Limit the disk's wear"]), (10**6, [])])
def test_heavy_wear_is_told_once_it_has_lasted_and_has_no_limit(world, allowance_tokens, steps):
    world.disk_tokens = 10**6
    world.reported.update(disk_written_bytes=15 * 10**9, disk_allowance_tokens=allowance_tokens)
    world.elapse(10)
    assert world.steps() == []
    world.elapse(290)
    assert world.read()["wear"]["bytes_per_day"] == pytest.approx(4.32e12) and world.steps() == steps


def test_one_compaction_is_no_broken_prefix_but_a_habit_is(world):
    for text, steps in (("a", []), ("b", []), ("c", ["Fix a client that breaks its own prefix"])):
        world.serve("agent", 1000, None, text=text)
        assert world.steps() == steps
