"""The outbound queue's recent past as a log line, for those who have no Prometheus."""

import asyncio
import math
import time

import structlog

from aginfer.link.queue import IntentQueue

log = structlog.get_logger()

_SAMPLES_A_LINE = 240


async def log_summaries(queue: IntentQueue, interval_s: float = 60.0) -> None:
    while True:
        depths, ages_ms = [], []
        started = time.monotonic()
        try:
            for _ in range(_SAMPLES_A_LINE):
                depths.append(len(queue))
                ages_ms.append(round(queue.oldest_age_s(time.monotonic()) * 1000))
                await asyncio.sleep(interval_s / _SAMPLES_A_LINE)
        finally:
            # Also when cancelled, since the last seconds before an exit are the ones that get read.
            log.info(
                "daemon_obs_summary",
                window_s=round(time.monotonic() - started, 1),
                **_spread("outbound_depth", depths),
                **_spread("outbound_oldest_age_ms", ages_ms),
            )


def _spread(name: str, samples: list[int]) -> dict[str, int]:
    ordered = sorted(samples)
    shares = {"p50": 0.5, "p99": 0.99, "max": 1.0}
    return {f"{name}_{label}": ordered[math.ceil(share * len(ordered)) - 1] for label, share in shares.items()}
