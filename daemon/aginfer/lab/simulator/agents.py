"""The benchmark's replay, in virtual time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.workload import Instance, ScaledTurn, Slot, Workload
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.fronts import Front
from aginfer.lab.simulator.gateway import Gateway
from aginfer.lab.simulator.request import BlockPrompt, Request
from aginfer.scheduler.programs import Terms, TrafficClass

_CLIENT_DELAY_S = 0.01
"""Building and sending a prompt."""


@dataclass(frozen=True, kw_only=True)
class Clients:
    """What the agents' requests tell the daemon."""

    reveal_stops: bool = False
    streamed: bool = True
    classes: Mapping[str, TrafficClass] = field(default_factory=dict)


class Agents:
    def __init__(self, clock: Clock, front: Front | Gateway, workload: Workload, clients: Clients) -> None:
        self.records: list[TurnRecord] = []
        self._agents = []
        for slot in workload.slots():
            self._agents.append(agent := _Agent(clock, front, slot, clients, self.records))
            clock.call_later(slot.start_s, agent.run_next)
            if slot.group.until_s is not None:
                clock.call_later(slot.group.until_s, agent.leave)

    @property
    def are_done(self) -> bool:
        return all(agent.is_done for agent in self._agents)


class _Agent:
    """Runs one slot."""

    def __init__(
        self, clock: Clock, front: Front | Gateway, slot: Slot, clients: Clients, records: list[TurnRecord]
    ) -> None:
        self._clock = clock
        self._front = front
        self._slot = slot
        self._clients = clients
        self._records = records
        traffic_class = clients.classes.get(slot.group.traffic_class or TrafficClass().name, TrafficClass())
        self._terms = Terms(traffic_class, slot.group.key or "")
        self._open: dict[Request, None] = {}
        self._has_left = self.is_done = False

    def run_next(self) -> None:
        if instance := next(self._slot.instances, None):
            self._run(instance, None, self.run_next)
        else:
            self.is_done = True

    def leave(self) -> None:
        self._has_left = True
        for request in self._open:
            request.record.left_s = self._clock.now
            self._front.leave(request)

    def _run(self, instance: Instance, parent: str | None, then: Callable[[], None]) -> None:
        turns = instance.turns()

        def pause() -> None:
            if turn := next(turns, None):
                self._front.disclose_return(instance.id, self._clock.now + turn.gap_s + _CLIENT_DELAY_S)
                self._clock.call_later(turn.gap_s + _CLIENT_DELAY_S, partial(self._send, instance, turn, parent, pause))
            else:
                self._front.disclose_end(instance.id)
                then()

        pause()

    def _send(self, instance: Instance, turn: ScaledTurn, parent: str | None, then: Callable[[], None]) -> None:
        if self._has_left:
            return
        record = TurnRecord.sent(self._slot.number, instance, turn, self._clock.now)
        self._records.append(record)
        prompt = BlockPrompt(turn.blocks, instance.block_tokens, turn.prompt_tokens)
        told = (turn.stop, turn.tool or "", parent) if self._clients.reveal_stops else ("length", "", None)
        done = partial(self._run_all, turn.subagents, instance.id, then)
        request = Request(record, prompt, *told, done, terms=self._terms, is_streamed=self._clients.streamed)
        self._open[request] = None
        request.before_done(partial(self._open.pop, request))
        self._front.send(request)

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
