"""Which context has the start of a prompt that its own has not: warmth belongs to a prefix, and not to an id."""

from aginfer.scheduler.model import Context, Prompt, Turn

_MARKS_TRIED = 5
"""The longest of a prompt's, which reach down to half of it. A shorter prefix makes no turn warm."""


class Prefixes:
    """Prompts that the engine keeps apart have no mark in common, so waits tell a key nothing of others."""

    def __init__(self) -> None:
        self._lenders: dict[int, Context] = {}
        self._lent: dict[Context, tuple[Prompt, list[int]]] = {}

    def add(self, turn: Turn) -> None:
        self.remove(turn.context)
        self._lenders.update(dict.fromkeys(turn.marks, turn.context))
        self._lent[turn.context] = turn.prompt, turn.marks

    def remove(self, context: Context) -> None:
        for mark in self._lent.pop(context, (None, ()))[1]:
            if self._lenders.get(mark) is context:
                del self._lenders[mark]

    def lender(self, turn: Turn) -> tuple[Context, int] | None:
        """Another context that was admitted with much of this turn's prompt, and the tokens that they share."""
        for mark in turn.marks[: -_MARKS_TRIED - 1 : -1]:
            if context := self._lenders.get(mark):
                if context is turn.context:
                    break
                shared = turn.prompt.repeats(self._lent[context][0])
                return context, shared * turn.prompt_tokens // max(1, turn.prompt.tokens)
        return None
