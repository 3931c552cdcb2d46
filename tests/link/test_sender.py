import asyncio
import itertools

from structlog.testing import capture_logs

from aginfer.link.sender import log_summaries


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
