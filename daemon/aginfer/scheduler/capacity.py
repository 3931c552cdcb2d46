"""What a data-parallel rank has left. The gate draws on it as it admits, and each pass counts it anew."""

import math
from collections import Counter
from dataclasses import dataclass, field

from aginfer.protocol import RankState
from aginfer.scheduler.model import Turn
from aginfer.scheduler.needs import Need


@dataclass(slots=True)
class Capacity:
    rank: RankState
    room_tokens: float
    """Memory outside the working set."""
    contexts: int
    """Those in the working set, or waiting to be."""
    room_contexts: float = math.inf
    """How many more have room for a window or a recurrent state."""
    disk_keeps: bool = False
    """Whether those who must make room can go to disk, and so lose nothing."""
    backlog_s: float = 0.0
    """The cold prefills that the engine has yet to do."""
    reads_s: float = 0.0
    engine_tokens: float = 0.0
    turns: dict[Turn, float] = field(default_factory=dict)
    """Those in the engine, with the tokens of each that no other brings."""
    class_turns: Counter[str] = field(default_factory=Counter)

    def fits(self, need: Need) -> bool:
        return need.missing_tokens <= self.room_tokens and not (need.lacks_place and self.room_contexts < 1)

    def take_room(self, need: Need) -> None:
        self.room_tokens -= need.missing_tokens
        self.room_contexts -= need.lacks_place

    def enter(self, turn: Turn, tokens: float) -> None:
        self.turns[turn] = tokens
        self.engine_tokens += tokens
        self.class_turns[turn.terms.traffic_class.name] += 1

    def leave(self, turn: Turn) -> None:
        if turn in self.turns:
            self.engine_tokens -= self.turns.pop(turn)
            self.class_turns[turn.terms.traffic_class.name] -= 1
