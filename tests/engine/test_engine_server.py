import asyncio
from unittest import mock

from starlette.applications import Starlette

from aginfer.protocol import DEFAULT_THRESHOLDS, SIDE_MARK, RankState, Support, TierUsage
from aginfer.scheduler.settings import READ_INTERVAL_S
from aginfer_sglang.rank.crossings import Crossings
from aginfer_sglang.server.control import Control
from aginfer_sglang.server.routes import routes


def test_a_level_is_left_only_at_the_threshold_below():
    levels, seen = Crossings(), []
    for used in (85, 91, 85, 91, 98, 91, 98, 89, 81, 80, 85):
        state = RankState(0, 0, 0, {"hbm": TierUsage(100, used, 0, 0), "dram": TierUsage(100, 100, 0, 100)}, [])
        seen += [(used, event.level) for event in levels.since_last(state, DEFAULT_THRESHOLDS)]
    assert seen == [(91, "high"), (98, "critical"), (89, "high"), (80, "ok")]


def test_with_no_rank_named_programs_spread_and_stay_with_their_side_calls():
    def control(ranks):
        return Control(mock.Mock(ranks=ranks), mock.Mock(), Support())

    ranks = [control(2).rank_of(f"agent-{number}") for number in range(100)]
    assert 40 <= sum(ranks) <= 60 and ranks == [control(2).rank_of(f"agent-{n}{SIDE_MARK}7") for n in range(100)]
    assert control(1).rank_of("a") is None


def test_an_engine_outlasts_sigterm_by_several_of_the_daemons_readings():
    link, slept = mock.Mock(stopping=False), []

    async def sleep(seconds):
        slept.append(seconds * link.stopping)
        link.stopping = len(slept) >= 100

    with mock.patch("asyncio.sleep", sleep):
        asyncio.run(Control(link, mock.Mock(), Support()).until_it_may_stop())
    assert link.stopping and sum(slept) >= 8 * READ_INTERVAL_S


def test_a_caller_that_leaves_in_mid_request_raises_nothing():
    app = Starlette(routes=routes(mock.Mock(), token="t"))
    scope = {"type": "http", "method": "PUT", "path": "/aginfer/hints", "headers": [(b"x-aginfer-token", b"t")]}
    sent = []

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive, send))
    assert sent[0]["status"] == 400
