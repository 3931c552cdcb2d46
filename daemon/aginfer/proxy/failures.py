"""Why a turn was not served, in words for the operator. None of them is a client's or the engine's own text."""

from starlette.exceptions import HTTPException

from aginfer.proxy.relay import ReplyCut
from aginfer.scheduler.model import Turn


def failure_of(turn: Turn, status: int | None, error: BaseException | None) -> str | None:
    """None if its client stopped a reply that had begun, which is ordinary."""
    if status not in (None, 200):
        return f"the engine answered {status}"
    if isinstance(error, HTTPException):
        return error.detail
    if isinstance(error, ReplyCut):
        return "the engine's reply broke off"
    if error is None:
        return "the engine's reply reported an error"
    if turn.admitted_at is None:
        return "the client gave up at the gate"
    return "the client gave up before the reply" if turn.first_token_at is None else None
