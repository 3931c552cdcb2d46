"""The daemon's memory while uploads stall and strangers call, under a limit on its address space.

It is a real process with an engine key and a shorter time limit, before the harnesses' fake engine.
"""

import asyncio
import contextlib
import json
import resource
from collections import Counter
from pathlib import Path

import psutil
import zstandard

from aginfer.cli.launch.host import raise_file_limit
from harness.daemons import run_daemon
from harness.fake_engine import CHAT, fake_engine
from harness.wire import connection, head, read_reply

LIMIT_MB = 768
FLAGS = "--upload-timeout-s", 10
KEY = b"authorization: Bearer key"
BOMB = zstandard.compress(bytes(1 << 24)) * 4096


def unfinished(size_bytes, *headers):
    return head(b"/generate", b"content-length: %d" % (size_bytes + 1), *headers), bytes(size_bytes)


CASES = {
    "12 unfinished uploads of 60 MB": (12, *unfinished(60_000_000, KEY)),
    "1,000 unfinished uploads of 1 MB": (1000, *unfinished(1_000_000, KEY)),
    "4,096 unfinished uploads of 200 KB, with no key": (4096, *unfinished(200_000)),
    "12 zstd bodies that each hold 64 GiB": (
        12,
        head(b"/generate", KEY, b"x-body-compressed: zstd", b"content-length: %d" % len(BOMB)),
        BOMB,
    ),
}


async def measure(count, request_head, body):
    async def upload(connections):
        reader, writer = await connections.enter_async_context(connection(daemon))
        writer.write(request_head)
        for start in range(0, len(body), 1 << 16):
            writer.write(body[start : start + (1 << 16)])
            await writer.drain()
        return reader

    async with fake_engine() as engine, run_daemon(engine.url, "--engine-api-key", "key", *FLAGS) as daemon:
        process = psutil.Process(daemon.process.popen.pid)
        process.rlimit(resource.RLIMIT_AS, (LIMIT_MB * 10**6,) * 2)
        before_mb = process.memory_info().rss // 10**6
        async with contextlib.AsyncExitStack() as connections:
            readers = await asyncio.gather(*(upload(connections) for _ in range(count)))
            turn = await daemon.post("/generate", json=CHAT, headers={"authorization": "Bearer key"})
            statuses = Counter(reply.status_code for reply in await asyncio.gather(*map(read_reply, readers)))
            peak_kib = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
            resident_mb = {"before": before_mb, "peak": int(peak_kib) * 1024 // 10**6}
            resident_mb["after"] = process.memory_info().rss // 10**6
        return {"statuses": statuses, "a_turn_meanwhile": turn.status_code, "resident_mb": resident_mb}


if __name__ == "__main__":
    raise_file_limit()
    for name, case in CASES.items():
        print(json.dumps({"case": name} | asyncio.run(measure(*case))), flush=True)
