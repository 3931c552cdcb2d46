"""What the rank's steps have taken, from which the daemon fits its costs. Nothing on this side acts on it."""

import time
from typing import Any

from aginfer.protocol import Work


class StepTimes:
    def __init__(self) -> None:
        self.prefill, self.decode = Work(), Work()
        self.draft_tokens = 0
        self._ended_at = 0.0

    def on_end(self, batch: Any) -> None:
        now = time.monotonic()
        # A step is launched while the one before still runs.
        seconds, self._ended_at = now - max(batch.launch_ts or now, self._ended_at), now
        if batch.forward_mode.is_decode():
            self.decode.add(((request.seqlen - 1, request.seqlen) for request in batch.reqs), seconds)
        elif batch.forward_mode.is_extend():
            sizes = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            self.prefill.add(((start, start + tokens) for start, tokens in sizes), seconds)
