import asyncio
import itertools
from types import SimpleNamespace

from structlog.testing import capture_logs

from aginfer.outbound.summary import log_summaries
from aginfer.page.overview import overview
from aginfer.policy.view import EngineView
from aginfer.programs.tracker import Tracker
from aginfer.protocol import EngineState, RankState, TierUsage, Unit
from aginfer.simulator.prompt import BlockPrompt


class CountingQueue:
    """One intent deeper, and one second older, at each look."""

    def __init__(self):
        self._looks = itertools.count(1)

    def __len__(self):
        self._depth = next(self._looks)
        return self._depth

    def oldest_age_s(self, now):
        return self._depth


def test_each_summary_covers_its_own_window_and_the_last_is_not_lost():
    async def run(lines):
        task = asyncio.create_task(log_summaries(CountingQueue(), interval_s=0))
        while len(lines) < 2:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    with capture_logs() as lines:
        asyncio.run(run(lines))
    first, second, last = lines
    assert first["event"] == "daemon_obs_summary"
    assert [first[f"outbound_depth_{name}"] for name in ("p50", "p99", "max")] == [120, 238, 240]
    assert [second[f"outbound_oldest_age_ms_{name}"] for name in ("p50", "p99", "max")] == [360_000, 478_000, 480_000]
    assert last["outbound_depth_p50"] > 480


def test_overview_is_bounded_puts_held_first_and_sums_ranks():
    tracker = Tracker(3600, 1000, 60)
    tracker.reconcile({f"idle-{number}": 96 for number in range(500)}, now=0)
    prompt = BlockPrompt((), 1, 96)
    tracker.admit(tracker.arrive("running", prompt, now=1), 96, now=1)
    tracker.arrive("held", prompt, now=2)
    tiers = {"hbm": TierUsage(100, 60, 10, 20), "dram": TierUsage(200, 0, 0, 0)}
    units = [
        Unit("a", None, 32, ("dram", "hbm"), ("held", "running"), False),
        Unit("b", "a", 64, ("disk",), ("held",), False),
    ]
    ranks = [RankState(0, 0, 0, tiers, units, 9, {"hbm": 4}), RankState(1, 0, 0, tiers, [], 1)]
    view = EngineView(EngineState(1, "e", 16, 1, 0, [], ranks), read_at=5)
    policy = SimpleNamespace(obstacle=lambda turn: "no_room")

    reading = overview(SimpleNamespace(tracker=tracker, mode="active", view=view, policy=policy), now=5)

    held, running, *idle = reading["programs"]
    assert (held["id"], held["held_s"], held["kv_tokens"]) == ("held", 3, {"hbm": 32, "disk": 64})
    assert (running["id"], running["kv_tokens"]) == ("running", {"hbm": 32})
    assert len(idle) == 58 and reading["states"] == {"acting": 500, "reasoning": 1, "paused": 1}
    hbm = reading["tiers"]["hbm"]
    assert (hbm["capacity_tokens"], hbm["live_tokens"], hbm["hit_tokens"], reading["prompt_tokens"]) == (200, 80, 4, 10)
