"""What is noted about each turn."""

from typing import Self

from msgspec import Struct

from aginfer.lab.bench.workload import Instance, ScaledTurn


class TurnRecord(Struct, kw_only=True):
    """Filled in as the turn goes, so it is true whenever the run stops. Times are seconds from the run's start."""

    program: str
    slot: int | None = None
    trace_program: str = ""
    turn: int = 0
    gap_s: float = 0.0
    """The pause before it."""
    prompt_tokens: int
    output_tokens: int
    """As asked for, until the server reports how many it made."""
    reusable_tokens: int = 0
    sent_s: float
    first_token_s: float | None = None
    last_token_s: float | None = None
    stall_s: float = 0.0
    """The longest time between two tokens so far."""
    done_s: float | None = None
    """When the turn finished or failed."""
    left_s: float | None = None
    """When its client left, with its group, if it was open then."""
    served_prompt_tokens: int | None = None
    """The server's own count, which includes its chat template."""
    cached_tokens: int | None = None
    error: str | None = None

    @classmethod
    def sent(cls, slot: int | None, instance: Instance, turn: ScaledTurn, now_s: float) -> Self:
        return cls(
            program=instance.id,
            slot=slot,
            gap_s=turn.gap_s,
            trace_program=instance.program.name,
            turn=turn.index,
            prompt_tokens=turn.prompt_tokens,
            output_tokens=turn.output_tokens,
            reusable_tokens=turn.reusable_tokens,
            sent_s=now_s,
        )

    def note_token(self, now_s: float) -> None:
        if self.last_token_s is None:
            self.first_token_s = now_s
        else:
            self.stall_s = max(self.stall_s, now_s - self.last_token_s)
        self.last_token_s = now_s
