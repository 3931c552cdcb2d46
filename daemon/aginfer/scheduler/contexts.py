"""Matching prompts to contexts: which one a prompt continues, which is the main one, and which has its prefix."""

from aginfer.scheduler.programs import Context, Program, Prompt, Turn

_SHORTEST_TOKENS = 256
"""Prompts are compared in blocks of about this size, so a shorter context cannot be told from another."""
_CONTINUED_SHARE = 0.8
_MOST_SIDE_CONTEXTS = 64
_MARKS_TRIED = 5
"""The longest of a prompt's, which reach down to half of it. A shorter prefix makes no turn warm."""


def continued(program: Program, prompt: Prompt, scale: float) -> tuple[Context | None, int]:
    """The idle context that the prompt continues, if any, and the tokens that it repeats.

    A prompt that departs from a context, or runs beside its open turn, is a branch. That gets a context of its own, or
    rollouts of one prompt would each take the KV from under the last.
    """
    best, best_key = None, (False, 0)
    for context in program.contexts:
        if context.prompt:
            repeated = round(scale * prompt.repeats(context.prompt))
        else:
            # One adopted from the engine has no prompt on record, and is taken to continue.
            repeated = min(round(scale * prompt.tokens), context.tokens)
        key = not context.turns and repeated >= _CONTINUED_SHARE * context.tokens, repeated
        if repeated and key > best_key and 2 * repeated >= context.tokens:
            best, best_key = context, key
    continues, most = best_key
    main = program.main
    if best is None and main.tokens < _SHORTEST_TOKENS and all(t.prompt_tokens < _SHORTEST_TOKENS for t in main.turns):
        return main, 0
    return best if continues else None, most


def note_served(turn: Turn, tokens: int) -> None:
    """Call it before the context takes the turn's prompt."""
    context, program = turn.context, turn.program
    main, is_new = program.main, not context.tokens
    if context is main:
        program.rewrites = 0
        return
    # The main context was served as this turn ran, or is running: the two go on side by side.
    if main.turns or main.served_at > turn.arrived_at:
        takes_over = tokens > max([main.tokens, *(other.prompt_tokens for other in main.turns)])
    elif is_new:
        takes_over = 2 * tokens >= main.tokens
        # A prompt that dwarfs the main one shows that to have been a side call.
        program.rewrites += takes_over and tokens <= 2 * main.tokens and not turn.repeated_tokens
    else:
        takes_over = context.served_at > main.served_at
        program.rewrites = 0
    if takes_over:
        program.contexts.remove(context)
        program.contexts.insert(0, context)
        main.pause = main.pause and "superseded"


def note_hit(turn: Turn, reported_tokens: int | None) -> None:
    """An engine that reports no cached tokens may only have been told not to, so that tells nothing."""
    if reported_tokens and turn.cached_tokens >= _SHORTEST_TOKENS:
        turn.context.hit_shares = turn.context.hit_shares[1], reported_tokens / turn.cached_tokens


def surplus(program: Program) -> list[Context]:
    """The idle side contexts that have nothing, or are too many."""
    idle = sorted((side for side in program.contexts[1:] if not side.turns), key=lambda side: -side.idle_since)
    return [side for side in idle if not side.tokens] + [side for side in idle if side.tokens][_MOST_SIDE_CONTEXTS:]


class Prefixes:
    """Which context has the start of a prompt that its own has not: warmth belongs to a prefix, and not to an id.

    Prompts that the engine keeps apart have no mark in common, so waits tell a key nothing of others.
    """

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
