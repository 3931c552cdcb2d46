"""Runs a workload against a server in real time."""

import asyncio
import contextlib
import time

from aginfer.lab.bench.client import ChatClient
from aginfer.lab.bench.prompts import PromptBuilder
from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.settings import Window
from aginfer.lab.bench.workload import Instance, Slot, Workload

BACK_OFF_S = 1.0


class Replay:
    """The clock starts when this is made. Each turn joins `records` as it is sent."""

    def __init__(self, workload: Workload, client: ChatClient, salt: str, records: list[TurnRecord]) -> None:
        self.records = records
        self.job_turns = workload.job_turns
        self.window = workload.settings.window
        self._slots = workload.slots()
        self._trace_ends = workload.open_loop and len(self._slots) == len(workload.programs)
        self._client = client
        self._salt = salt
        self._started_s = time.monotonic()

    def now_s(self) -> float:
        return time.monotonic() - self._started_s

    async def run(self) -> Window:
        """Returns the window to score, which is cut short if an open-loop trace ends early."""
        if self.job_turns is not None:
            await self._run_slots()
            return self.window
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.window.end_s - self.now_s()):
                await self._run_slots()
            if self._trace_ends and self.window.start_s < (now_s := self.now_s()) < self.window.end_s:
                return Window(self.window.start_s, now_s)
        return self.window

    async def _run_slots(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for slot in self._slots:
                await asyncio.sleep(slot.start_s - self.now_s())
                tasks.create_task(self._run_slot(slot))

    async def _run_slot(self, slot: Slot) -> None:
        until_s = slot.group.until_s
        try:
            async with asyncio.timeout(until_s and until_s - self.now_s()):
                for instance in slot.instances:
                    await self._run_instance(slot, instance)
        except TimeoutError:
            for record in self.records:
                if record.slot == slot.number and record.done_s is None:
                    record.left_s = self.now_s()

    async def _run_instance(self, slot: Slot, instance: Instance) -> None:
        prompts = PromptBuilder(self._salt, instance)
        program = None if instance.anonymous else f"{self._salt}-{instance.id}"
        for turn in instance.turns():
            await asyncio.sleep(turn.gap_s)
            prompt = prompts.build(turn)
            record = TurnRecord.sent(slot.number, instance, turn, self.now_s())
            self.records.append(record)
            await self._client.send(prompt, program, record, self.now_s, slot.group)
            if record.error is not None and not instance.anonymous:
                await asyncio.sleep(BACK_OFF_S)
            async with asyncio.TaskGroup() as children:
                for child in turn.subagents:
                    children.create_task(self._run_instance(slot, child))
