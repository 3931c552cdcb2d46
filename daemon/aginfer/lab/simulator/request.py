"""A turn and its prompt, on their way from an agent to the engine and back."""

from collections.abc import Callable
from dataclasses import dataclass

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.traces.model import Runs
from aginfer.scheduler.programs import PLAIN_TERMS, Terms, landmarks


@dataclass(frozen=True, slots=True)
class BlockPrompt:
    """A prompt as the ids of its blocks."""

    blocks: Runs
    block_tokens: int
    tokens: int
    exact: bool = True

    @property
    def reusable_tokens(self) -> int:
        """Those in whole blocks. No later prompt can match the rest."""
        return min(sum(map(len, self.blocks)), self.tokens // self.block_tokens) * self.block_tokens

    @property
    def digest(self) -> tuple[Runs, int]:
        return self.blocks, self.tokens

    def marks(self) -> list[int]:
        """A block's id stands for the whole prefix up to it."""
        lengths, before = landmarks(self.reusable_tokens // self.block_tokens), 0
        marks: list[int] = []
        for run in self.blocks:
            marks += [run[length - before - 1] for length in lengths[len(marks) :] if length - before <= len(run)]
            before += len(run)
        return marks

    def block_at(self, token: int) -> int:
        index = token // self.block_tokens
        for run in self.blocks:
            if index < len(run):
                return run[index]
            index -= len(run)
        raise IndexError(token)

    def repeats(self, earlier: "BlockPrompt") -> int:
        common, others, theirs = 0, iter(earlier.blocks), range(0)
        for ours in self.blocks:
            while ours:
                theirs = theirs or next(others, range(0))
                if not theirs or ours[0] != theirs[0]:
                    return min(common * self.block_tokens, self.tokens)
                shared = min(len(ours), len(theirs))
                common, ours, theirs = common + shared, ours[shared:], theirs[shared:]
        return min(common * self.block_tokens, self.tokens)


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
    on_refused: Callable[[], None] = _nothing
    """The daemon has handed it back to the gateway."""
    terms: Terms = PLAIN_TERMS
    is_streamed: bool = True
    has_left: bool = False
    context: str = ""
    """Its id. With no daemon to tell contexts apart, each program has one."""

    def __post_init__(self) -> None:
        self.context = self.program

    @property
    def program(self) -> str:
        return self.record.program

    def before_done(self, action: Callable[[], None]) -> None:
        then = self.on_done

        def both() -> None:
            action()
            then()

        self.on_done = both
