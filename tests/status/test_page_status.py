import asyncio
import re

import httpx
import pytest
from starlette.exceptions import HTTPException

from aginfer.link.reader import Mismatch
from aginfer.proxy.errors import ReplyCut, failure_of
from aginfer.scheduler.programs import Outcome, Terms, TrafficClass
from aginfer.status.page.notices import Status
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
    world.elapse(3)
    for _ in range(20):
        world.count_turn(turn, Outcome(), None)
    world.elapse(1)
    assert world.status() == [HEALTHY]


def test_failures_end_with_their_outage_though_no_turn_follows(world):
    turn = world.run("a", 100)
    world.reader.error = httpx.ConnectError("")
    for _ in range(10):
        world.count_turn(turn, None, "the engine cannot be reached")
        world.go_silent(1)
    assert world.status() == [GONE] and world.steps() == []
    world.reader.error = None
    world.elapse(1)
    assert world.status() == [HEALTHY]
    world.elapse(3)
    world.count_turn(turn, None, "the engine answered 500")
    world.elapse(1)
    assert world.status() == [("Turns are failing", "bad")]


def test_clients_that_leave_are_no_failures_and_are_told_of_only_while_others_wait(world):
    turns = [world.arrive(f"agent-{number}", 100) for number in range(10)]

    def leave(turns):
        for turn in turns:
            world.loop.finish(turn, None)
            world.count_turn(turn, None, failure_of(turn, None, asyncio.CancelledError()))
        world.elapse(1)
        return world.status()

    assert leave(turns[1:]) == [("Clients are giving up", "warning")]
    assert leave(turns[:1]) == [HEALTHY]


def test_a_classes_file_that_cannot_be_used_is_named(world):
    status = Status(world.loop, world.reader, world.sender, world.metrics, lambda: "classes.toml, line 3: no name")
    (notice,) = status.notices([], 0)
    assert (notice.title, notice.tone) == ("The classes file cannot be used", "warning") and "line 3" in notice.detail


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


def test_of_many_late_classes_the_latest_few_are_named(world):
    for number in range(50):
        world.classes.append(each := TrafficClass(f"team-{number}", target_wait_s=100 - number))
        world.arrive(each.name, 100, terms=Terms(each))
    world.clock.now += 101
    (notice,) = (each for each in world.read()["status"] if each.title == "Waits are over target")
    assert re.findall(r"team-(\d+)", notice.detail) == ["49", "48", "47"] and "47 more classes" in notice.detail
