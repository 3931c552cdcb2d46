"""`python -m harness.sampler URL COUNT HZ`: read the engine's state on a schedule, and print each latency."""

import sys
import time

import httpx

from aginfer.protocol import TOKEN_HEADER
from harness.processes import TOKEN
from harness.round_trip import check_accounts

if __name__ == "__main__":
    url, count, hz = sys.argv[1:]
    with httpx.Client(base_url=url, headers={TOKEN_HEADER: TOKEN}, timeout=60, trust_env=False) as client:
        start = time.monotonic()
        for tick in range(int(count)):
            time.sleep(max(0, start + tick / float(hz) - time.monotonic()))
            asked = time.monotonic()
            reply = client.get("/aginfer/state")
            print(time.monotonic() - asked)
            check_accounts(reply.raise_for_status().json())
