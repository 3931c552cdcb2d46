"""A turn on its way from an agent to the engine and back."""

from collections.abc import Callable
from dataclasses import dataclass

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.simulator.prompt import BlockPrompt
from aginfer.scheduler.classes import PLAIN_TERMS, Terms


def _nothing() -> None:
    pass


@dataclass(eq=False, slots=True)
class Request:
    record: TurnRecord
    prompt: BlockPrompt
    stop: str
    tool: str
    parent: str | None
    on_done: Callable[[], None]
    on_first_token: Callable[[], None] = _nothing
    terms: Terms = PLAIN_TERMS
    is_streamed: bool = True
    has_left: bool = False
    owner: str = ""
    """The engine's name for its context."""

    def __post_init__(self) -> None:
        self.owner = self.program

    @property
    def program(self) -> str:
        return self.record.program

    def before_done(self, action: Callable[[], None]) -> None:
        then = self.on_done

        def both() -> None:
            action()
            then()

        self.on_done = both
