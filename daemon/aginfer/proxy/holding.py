"""Holds turns at the gate, within limits, and sends away those that another replica should serve."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from aginfer.proxy.downstream import Downstream
from aginfer.proxy.errors import ABORTED, RETRY_SOON, SHUTTING_DOWN, HandedBack
from aginfer.scheduler.loop import ControlLoop, Verdict
from aginfer.scheduler.placement import Placement, is_retry
from aginfer.scheduler.programs import Turn

_MOVED = "another replica has more room"


@dataclass(slots=True, kw_only=True)
class Ticket:
    """What decides whether a request can be served elsewhere."""

    client: Downstream
    size_bytes: int
    is_from_gateway: bool
    is_named: bool
    is_stateful: bool
    verdict: asyncio.Future[Verdict] | None = None

    @property
    def is_tied(self) -> bool:
        """Nobody retries an error within a stream, and no other engine has the response that a request continues."""
        return self.client.is_standing_in or (self.is_from_gateway and self.is_stateful)

    @property
    def can_move(self) -> bool:
        return self.is_from_gateway and not self.is_tied

    def refusal(self, verdict: Verdict) -> HTTPException:
        if verdict == "aborted":
            # The SDKs retry either status, but the gateway would hide a 503 from the client.
            return HTTPException(409 if self.is_from_gateway else 503, ABORTED, RETRY_SOON)
        kind = HandedBack if self.is_from_gateway else HTTPException
        return kind(503, _MOVED if verdict == "moved" else SHUTTING_DOWN, RETRY_SOON)


class Holding:
    def __init__(self, loop: ControlLoop, max_turns: int, max_bytes: int) -> None:
        self._loop = loop
        self._max_turns = max_turns
        self._max_bytes = max_bytes
        self._size_bytes = 0
        self._by_class: Counter[str] = Counter()
        """By name, so that a count outlasts a reload."""
        self._tickets: dict[Turn, Ticket] = {}
        self.is_draining = False
        self.placement = Placement(loop, lambda turn: turn in self._tickets and self._tickets[turn].can_move)

    @property
    def engine_is_stopping(self) -> bool:
        """Or has stopped, and no other has answered yet."""
        return (view := self._loop.last_view) is not None and view.state.stopping

    def may_begin(self, turn: Turn, ticket: Ticket) -> bool:
        """Whether a keep-alive may begin the reply, after which it can no longer be a refusal."""
        # A batch's line can be longer than any stop, so it must stay free to move.
        if turn.terms.traffic_class.is_batch and ticket.can_move and turn.admitted_at is None:
            return False
        verdict = ticket.verdict
        is_dismissed = (
            verdict is not None and verdict.done() and (verdict.cancelled() or verdict.result() != "admitted")
        )
        return not self.is_draining and not is_dismissed

    def submit(self, turn: Turn, ticket: Ticket) -> bool:
        """Returns whether the turn has been admitted at once, or raises its refusal."""
        if ticket.can_move and not is_retry(turn):
            if self.engine_is_stopping:
                raise ticket.refusal("draining")
            # A program that was inferred may be a side call of one that the gateway keeps here.
            if ticket.is_named and self.placement.refuses(turn):
                raise ticket.refusal("moved")
        verdict = ticket.verdict = asyncio.get_running_loop().create_future()
        # A client that leaves cancels it a moment before its handler closes the accounts.
        self._loop.submit(turn, lambda word: None if verdict.cancelled() else verdict.set_result(word))
        if self.is_draining and not verdict.done():
            # What the gateway brings back, it has found no other place for.
            if not (ticket.is_tied or (ticket.is_from_gateway and is_retry(turn))):
                raise ticket.refusal("draining")
            self._loop.let_in(lambda held: held is turn)
        return verdict.done()

    async def hold(self, turn: Turn, ticket: Ticket) -> None:
        """Returns once the turn is admitted, or raises its refusal."""
        assert ticket.verdict
        name, max_held = turn.terms.traffic_class.name, turn.terms.traffic_class.max_held
        if len(self._loop.tracker.held) > self._max_turns or self._size_bytes + ticket.size_bytes > self._max_bytes:
            raise HTTPException(429, "too many requests are waiting for the cache", RETRY_SOON)
        if max_held is not None and self._by_class[name] >= max_held:
            raise HTTPException(429, f"too many requests of the class `{name}` are waiting", RETRY_SOON)
        self._size_bytes += ticket.size_bytes
        self._by_class[name] += 1
        self._tickets[turn] = ticket
        try:
            word = await ticket.verdict
        finally:
            self._size_bytes -= ticket.size_bytes
            self._by_class[name] -= 1
            del self._tickets[turn]
        if word != "admitted":
            raise ticket.refusal(word)

    def drain(self) -> None:
        """From now on, no turn is held."""
        self.is_draining = True
        self.empty(lambda _: True)

    def empty(self, which: Callable[[Ticket], bool]) -> None:
        """Of these held turns, those that cannot be tried again are let in, and the others are refused."""
        chosen = {turn: ticket for turn, ticket in self._tickets.items() if which(ticket)}
        self._loop.let_in(lambda turn: turn in chosen and chosen[turn].is_tied)
        self._loop.dismiss_held("draining", chosen.__contains__)
