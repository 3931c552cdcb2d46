"""Calls from an HTTP process to every scheduler, over SGLang's own channel.

That channel is ordered and reaches all ranks of a tensor-parallel group at one step. Calls carry an id, so they
can overlap and be abandoned, which SGLang's own communicators allow neither of.
"""

import asyncio
import hashlib
import itertools
import os
import time
from dataclasses import dataclass, field
from typing import Any

from msgspec import msgpack
from sglang.srt.runtime_context import get_parallel, get_serving
from sglang.srt.utils.common import TypeBasedDispatcher

from aginfer_sglang.adapter.envelopes import ControlReq, ControlReqOutput
from aginfer_sglang.messages import Answer, Command, Order

_ANSWERS = msgpack.Decoder(Answer)


@dataclass
class _Call:
    sent_at: float
    future: asyncio.Future[list[Any]]
    answers: list[Answer] = field(default_factory=list)


class SchedulerLink:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._ids = itertools.count()
        self._calls: dict[int, _Call] = {}
        self.boot_id = hashlib.sha256(os.environ["SGLANG_RUN_ID"].encode()).hexdigest()[:12]
        self.ranks: int = get_parallel().num_dp_ranks
        self.workers: int = get_serving().tokenizer_worker_num
        manager._result_dispatcher += TypeBasedDispatcher([(ControlReqOutput, self._receive)])

    @property
    def ready(self) -> bool:
        return bool(self._manager.is_ready())

    @property
    def stopping(self) -> bool:
        return bool(self._manager.gracefully_exit)

    @property
    def silent_s(self) -> float:
        return next((time.monotonic() - call.sent_at for call in self._calls.values()), 0.0)

    def send(self, command: Command) -> asyncio.Future[list[Any]]:
        self._manager.auto_create_handle_loop()
        call_id, body = next(self._ids), msgpack.encode(Order(time.monotonic(), command))
        call = self._calls[call_id] = _Call(time.monotonic(), asyncio.get_running_loop().create_future())
        self._manager._dispatch_to_scheduler(ControlReq(call_id=call_id, body=body))
        return call.future

    def _receive(self, output: ControlReqOutput) -> None:
        call = self._calls[output.call_id]
        call.answers.append(_ANSWERS.decode(output.body))
        if len(call.answers) == self.ranks:
            del self._calls[output.call_id]
            if not call.future.cancelled():
                call.future.set_result(call.answers)
