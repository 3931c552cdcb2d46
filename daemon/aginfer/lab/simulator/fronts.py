"""What stands between the agents and the engine in place of the daemon: nothing, or a peer.

The peers are in the style of ThunderAgent and MORI, from descriptions of them. Both are told when programs end.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.request import Request
from aginfer.protocol import Hint, Mark

_TICK_S = 1.0
_FORCE_AFTER_S = 1800.0


class Front:
    """This one passes everything on. Only a bound or a peer may act on what an agent discloses."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def send(self, request: Request) -> None:
        self._engine.submit(request)

    def leave(self, request: Request) -> None:
        """The client of an open request has gone."""
        request.has_left = True

    def disclose_return(self, program: str, at: float) -> None:
        pass

    def disclose_end(self, program: str) -> None:
        pass


@dataclass(eq=False)
class _Member:
    tokens: int = 0
    admitted: bool = False
    leaving: bool = False
    """It loses its place when its turn ends."""
    held: Request | None = None
    running: bool = False
    since: float = 0.0
    """When its turn or its pause began."""
    spans_s: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=5))
    """For its latest turns, the time in the engine and the pause after it."""
    is_new: bool = True


class _Pool(Front):
    """Programs with a place pass at once. The rest wait for a tick to give them one."""

    def __init__(self, clock: Clock, engine: Engine, capacity_tokens: float) -> None:
        super().__init__(engine)
        self._clock = clock
        self._capacity_tokens = capacity_tokens
        self._members: dict[str, _Member] = {}
        clock.call_later(_TICK_S, self._tick)

    def send(self, request: Request) -> None:
        member = self._members.setdefault(request.program, _Member())
        if member.spans_s:
            member.spans_s[-1] = member.spans_s[-1][0], self._clock.now - member.since
        member.tokens, member.held = request.prompt.tokens, request
        request.before_done(partial(self._finish, member))
        nobody_waits = member.is_new and not any(other.held for other in self._members.values() if other is not member)
        if member.admitted or (nobody_waits and self._used_tokens() + member.tokens <= self._capacity_tokens):
            self._admit(member)

    def disclose_end(self, program: str) -> None:
        self._members.pop(program, None)

    def _admit(self, member: _Member) -> None:
        member.admitted, member.is_new = True, False
        if request := member.held:
            member.held, member.running, member.since = None, True, self._clock.now
            self._engine.submit(request)

    def _finish(self, member: _Member) -> None:
        member.spans_s.append((self._clock.now - member.since, 0.0))
        member.running, member.since = False, self._clock.now
        member.admitted, member.leaving = not member.leaving, False

    def _used_tokens(self) -> int:
        return sum(member.tokens for member in self._members.values() if member.admitted and not member.leaving)

    def _tick(self) -> None:
        self._rebalance()
        for member in self._members.values():
            if member.held and self._clock.now - member.held.record.sent_s > _FORCE_AFTER_S:
                self._admit(member)
        self._clock.call_later(_TICK_S, self._tick)

    def _rebalance(self) -> None:
        raise NotImplementedError

    def _resume(self, room_tokens: float) -> None:
        for member in sorted((m for m in self._members.values() if m.held), key=lambda m: (m.is_new, m.tokens)):
            if member.tokens <= room_tokens:
                room_tokens -= member.tokens
                self._admit(member)

    def _shed(self, in_order: list[_Member]) -> None:
        excess = self._used_tokens() - self._capacity_tokens
        for member in in_order:
            if excess > 0 and member.admitted and not member.leaving:
                excess -= member.tokens
                member.admitted = member.leaving = member.running


class ThunderStyle(_Pool):
    def _rebalance(self) -> None:
        now, members = self._clock.now, self._members.values()
        used = sum(m.tokens * (1 if m.running else 2 ** (m.since - now)) for m in members if m.admitted)
        self._resume(self._capacity_tokens - used)
        self._shed(sorted(members, key=lambda member: (member.running, member.tokens)))


class MoriStyle(_Pool):
    """The pool is both tiers, and the ranking reaches the engine as hints, so the idlest move down first."""

    def _rebalance(self) -> None:
        self._shed(sorted(self._members.values(), key=lambda member: (member.running, -self._idleness(member))))
        self._resume(self._capacity_tokens - self._used_tokens())
        hints = [
            Hint(program, 2 - self._idleness(member) if member.admitted else 0.0, 0, _FORCE_AFTER_S)
            for program, member in self._members.items()
        ]
        self._engine.between_steps(partial(self._engine.plugin.put_hints, hints))

    def disclose_end(self, program: str) -> None:
        super().disclose_end(program)
        self._engine.between_steps(partial(self._engine.plugin.put_marks, [Mark(program, "ended")]))

    def _idleness(self, member: _Member) -> float:
        acting_s = sum(pause_s for _, pause_s in member.spans_s)
        if not member.running and not member.held:
            acting_s += self._clock.now - member.since
        total_s = acting_s + sum(turn_s for turn_s, _ in member.spans_s)
        return acting_s / total_s if total_s else 0.0
