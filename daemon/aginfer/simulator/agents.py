"""The benchmark's replay, in virtual time."""

from collections.abc import Callable, Iterator
from functools import partial

from aginfer.bench.instance import Instance, ScaledTurn
from aginfer.bench.records import TurnRecord
from aginfer.bench.workload import Workload
from aginfer.simulator.clock import Clock
from aginfer.simulator.front import Front
from aginfer.simulator.prompt import BlockPrompt
from aginfer.simulator.request import Request

_CLIENT_DELAY_S = 0.01
"""Building and sending a prompt."""


class Agents:
    def __init__(self, clock: Clock, front: Front, workload: Workload, *, reveal_stops: bool) -> None:
        self.records: list[TurnRecord] = []
        self._clock = clock
        self._front = front
        self._reveal_stops = reveal_stops
        for slot in workload.slots():
            clock.after(slot.start_s, partial(self._run_slot, slot.instances))

    def _run_slot(self, instances: Iterator[Instance]) -> None:
        if instance := next(instances, None):
            self._run(instance, None, lambda: self._run_slot(instances))

    def _run(self, instance: Instance, parent: str | None, then: Callable[[], None]) -> None:
        turns = instance.turns()

        def pause() -> None:
            if turn := next(turns, None):
                self._front.disclose_return(instance.id, self._clock.now + turn.gap_s + _CLIENT_DELAY_S)
                self._clock.after(turn.gap_s + _CLIENT_DELAY_S, lambda: send(turn))
            else:
                self._front.disclose_end(instance.id)
                then()

        def send(turn: ScaledTurn) -> None:
            record = TurnRecord.sent(instance, turn, self._clock.now)
            self.records.append(record)
            prompt = BlockPrompt(turn.blocks, instance.block_tokens, turn.prompt_tokens)
            stop, tool = (turn.stop, turn.tool or "") if self._reveal_stops else ("length", "")
            done = partial(self._run_all, turn.subagents, instance.id, pause)
            self._front.send(Request(record, prompt, stop, tool, parent if self._reveal_stops else None, done))

        pause()

    def _run_all(self, children: tuple[Instance, ...], parent: str, then: Callable[[], None]) -> None:
        left = len(children)

        def one_ended() -> None:
            nonlocal left
            left -= 1
            if not left:
                then()

        if not children:
            then()
        for child in children:
            self._run(child, parent, one_ended)
