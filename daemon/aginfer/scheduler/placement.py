"""Which turns a replica hands back to the gateway, to be taken to one with more room.

The gateway keeps a program on one replica, and sends a new one where the reported load is lowest. When a replica
refuses a turn, the gateway places that program again. Each replica decides alone, from the loads of all:

1. The busiest replica refuses new programs. The gateway sends it those that start as its own programs do.
2. The k-th busiest is paired with the k-th idlest. If it is overloaded and the other clearly is not, it gives up one
   held turn at each review. So no replica is sent more than one at a time, however many are overloaded.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.needs import Need
from aginfer.scheduler.programs import Turn

REVIEW_INTERVAL_S = 1.0
"""The gateway asks for loads no more often."""
_TOKENS_A_LOAD = 64 * 1024
"""The gateway adds 1,024 tokens for each request that it has sent since it asked. This makes that about one program."""
_CLEARLY_LESS = 0.8
"""Loads that are closer than this differ by chance."""


@dataclass(frozen=True, slots=True)
class Report:
    """What the gateway is told."""

    load: float
    running: int = 0
    held: int = 0

    @property
    def queued_tokens(self) -> int:
        """The gateway ranks replicas by their queues, so it is given the load as one."""
        return round(self.load * _TOKENS_A_LOAD)


class Placement:
    """A replica overstates its load to others, and understates it to itself, so that noise moves nobody."""

    def __init__(self, loop: ControlLoop, can_move: Callable[[Turn], bool] = lambda _: True) -> None:
        self._loop = loop
        self._can_move = can_move
        self._reported = 0.0
        self._is_busiest = False

    def report(self) -> Report | None:
        """None while the load is not measured."""
        loop = self._loop
        if not loop.policy.gates:
            return None
        # It finds its own place among the loads that come back, so this must survive the gateway's JSON.
        self._reported = round(max(loop.load().ratio, loop.load().latest_ratio), 4)
        return Report(self._reported, len(loop.tracker.in_engine), len(loop.tracker.held))

    def review(self, fleet: Iterable[float]) -> None:
        """`fleet` is what each replica has last reported, this one included."""
        loads, own = sorted(fleet), min(self._loop.load().ratio, self._loop.load().latest_ratio)
        idler, busier = bisect_left(loads, self._reported), len(loads) - bisect_right(loads, self._reported)
        partner = loads[busier] if busier < idler else own
        self._is_busiest = not busier and partner < _CLEARLY_LESS * own
        if own > 1 and partner < _CLEARLY_LESS and (turn := self._to_shed(1 - partner / own)):
            self._loop.dismiss_held("moved", lambda held: held is turn)

    def refuses(self, turn: Turn) -> bool:
        """For a turn that has just arrived, of a program that the gateway knows by the same name."""
        program = turn.program
        is_new = not program.tokens and not program.served_turns
        return self._is_busiest and is_new and _can_go(turn)

    def _to_shed(self, lead: float) -> Turn | None:
        """The turn with the least KV to lose. `lead` is the share of this replica's load that its partner lacks."""
        needs: list[Need] = []
        demand_tokens = 0.0
        for gate in self._loop.policy.gates:
            needs += *gate.moving(), *(need for need in gate.warm.values() if need.turn.held_for != "class_cap")
            demand_tokens += sum(gate.snapshot.working_set.values()) + sum(need.room_tokens for need in gate.moving())
        # A larger program would make the partner the busier of the two, and be sent back.
        most_tokens = demand_tokens * lead / 2
        needs = [n for n in needs if n.turn.prompt_tokens <= most_tokens and _can_go(n.turn) and self._can_move(n.turn)]
        return min(needs, key=_loss).turn if needs else None


def is_retry(turn: Turn) -> bool:
    """No turn is refused twice, since the gateway may have nowhere else to take it."""
    return turn.queued_at < turn.arrived_at


def _can_go(turn: Turn) -> bool:
    return not is_retry(turn) and len(turn.program.turns) == 1


def _loss(need: Need) -> tuple[int, float]:
    return need.cached_tokens + need.stored_tokens, need.turn.queued_at
