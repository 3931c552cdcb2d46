"""What the daemon leaves behind when it gives up. It holds no prompt and no key."""

import os
import time
from collections.abc import Mapping
from dataclasses import fields

import httpx
import msgspec
import structlog

from aginfer.link.queue import IntentQueue
from aginfer.link.sender import Sender
from aginfer.private import private_opener
from aginfer.settings import Settings

log = structlog.get_logger()


def write_dump(settings: Settings, counters: Mapping[str, object], queue: IntentQueue, sender: Sender) -> None:
    shown = {field.name: getattr(settings, field.name) for field in fields(settings) if field.repr}
    shown["engine_url"] = httpx.URL(settings.engine_url).copy_with(userinfo=b"")
    dump = {
        "format": "aginfer-dump",
        "version": 1,
        "reason": "sglang_sustained_unreachable",
        "time": time.time(),
        "counters": counters,
        "queue": {
            "depth": queue.depths(),
            "in_flight": queue.in_flight and queue.in_flight.endpoint,
            "coalesced": dict(queue.coalesced),
            "lapsed": dict(queue.lapsed),
        },
        "settings": shown,
        "recent_errors": list(sender.recent_errors),
    }
    path = settings.dump_dir / f"aginfer-dump-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.getpid()}.json"
    try:
        settings.dump_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "xb", opener=private_opener) as file:
            file.write(msgspec.json.format(msgspec.json.encode(dump, enc_hook=str)))
    except OSError as error:
        log.error("dump_not_written", error=str(error), dump=dump)
    else:
        log.info("dump_written", path=str(path))
