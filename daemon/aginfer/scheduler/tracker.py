"""Programs, their contexts and their open turns. A turn arrives, is admitted, gives its first token and finishes."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping

from aginfer.protocol import SIDE_MARK, program_of_context
from aginfer.scheduler import contexts
from aginfer.scheduler.programs import PLAIN_TERMS, Context, Outcome, Program, Prompt, Terms, Turn
from aginfer.scheduler.returns import ReturnTimes

_REVIEW_INTERVAL_S = 2.0
_TOMBSTONE_S = 30.0
_END_REPEAT_S = 2.0
_RECENT_REPLIES = 16
_LONGEST_GUESS_TOKENS = 4096
"""SGLang too keeps no more room than this for a reply."""


class TooManyPrograms(Exception):
    """As many programs have requests open as may be tracked."""


class Replies:
    """A reply is expected to be as long as the recent ones with a like limit. The limit counts as the first of them."""

    def __init__(self) -> None:
        self._means: dict[int, tuple[float, int]] = {}
        """The mean in tokens and the replies that it rests on, by the limit's power of two."""

    def expected_tokens(self, turn: Turn) -> int:
        return round(min(self._mean(turn)[0], turn.max_output_tokens or math.inf))

    def observe(self, turn: Turn, tokens: int) -> None:
        mean_tokens, count = self._mean(turn)
        count = min(count + 1, _RECENT_REPLIES)
        self._means[(turn.max_output_tokens or 0).bit_length()] = mean_tokens + (tokens - mean_tokens) / count, count

    def _mean(self, turn: Turn) -> tuple[float, int]:
        limit = turn.max_output_tokens or 0
        return self._means.get(limit.bit_length(), (min(limit or math.inf, _LONGEST_GUESS_TOKENS), 1))


class _Places:
    """The places in line of turns whose clients gave up, kept for their retries."""

    def __init__(self, keep_s: float, limit: int) -> None:
        self._keep_s = keep_s
        self._limit = limit
        self._kept: dict[Hashable, tuple[float, float]] = {}
        """By key and prompt, since a retry that names no program is given a new one."""

    def keep(self, turn: Turn, now: float) -> None:
        self._kept[turn.terms.key, turn.prompt.digest] = turn.queued_at, now + self._keep_s
        if len(self._kept) > self._limit:
            del self._kept[next(iter(self._kept))]

    def take(self, turn: Turn) -> float:
        queued_at, until = self._kept.pop((turn.terms.key, turn.prompt.digest), (turn.arrived_at, turn.arrived_at))
        return queued_at if turn.arrived_at <= until else turn.arrived_at


class _IdlePrograms:
    """The programs with no open turn, by API key. Everything here takes constant time."""

    def __init__(self) -> None:
        self._keys: dict[Program, str] = {}
        self._by_key: dict[str, OrderedDict[Program, None]] = {}
        """The longest idle come first, and no key has none."""
        self._keys_by_count: list[OrderedDict[str, None]] = []
        """At index n are the keys that have n + 1, in the order that they came to. The last is never empty."""

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, program: Program, key: str) -> None:
        self._keys[program] = key
        programs = self._by_key.setdefault(key, OrderedDict())
        programs[program] = None
        self._recount(key, len(programs) - 1, len(programs))

    def discard(self, program: Program) -> None:
        if (key := self._keys.pop(program, None)) is None:
            return
        programs = self._by_key[key]
        del programs[program]
        self._recount(key, len(programs) + 1, len(programs))
        if not programs:
            del self._by_key[key]

    def next_to_end(self) -> Program:
        """The longest idle of the key that has the most, so that one key's flood ends its own programs."""
        key = next(iter(self._keys_by_count[-1]))
        return next(iter(self._by_key[key]))

    def _recount(self, key: str, before: int, after: int) -> None:
        by_count = self._keys_by_count
        if after > len(by_count):
            by_count.append(OrderedDict())
        if after:
            by_count[after - 1][key] = None
        if before:
            del by_count[before - 1][key]
        if not by_count[-1]:
            by_count.pop()


class Tracker:
    def __init__(self, idle_expiry_s: float, max_programs: int, target_wait_s: float) -> None:
        self._idle_expiry_s = idle_expiry_s
        self._max_programs = max_programs
        self._token_scale = 1.0
        self._sides = 0
        self._numbers = itertools.count()
        self._reviewed_at = float("-inf")
        self._ended_at: dict[str, float] = {}
        self._newly_ended: dict[str, None] = {}
        self._places = _Places(target_wait_s, max_programs)
        self._failed: dict[Program, None] = {}
        """The idle programs that have never been served."""
        self._idle = _IdlePrograms()
        self._shared_s = self._shared_at = 0.0
        self.programs: dict[str, Program] = {}
        self.contexts: dict[str, Context] = {}
        """By id. In both, the least recently active come first."""
        self.held: dict[Turn, None] = {}
        self.in_engine: dict[Turn, None] = {}
        """In order of arrival, and of admission."""
        self.prefixes = contexts.Prefixes()
        self.returns = ReturnTimes()
        self.replies = Replies()

    def arrive(self, program_id: str, prompt: Prompt, now: float, terms: Terms = PLAIN_TERMS) -> Turn:
        if (program := self.programs.get(program_id)) is None:
            if len(self.programs) - len(self._idle) >= self._max_programs:
                raise TooManyPrograms
            program = self._add_program(program_id, now)
        self._idle.discard(program)
        self._failed.pop(program, None)
        scale = 1.0 if prompt.exact else program.token_scale or self._token_scale
        tokens = round(prompt.tokens * scale)
        context, repeated = contexts.continued(program, prompt, scale)
        context = context or self._add_context(program, self._side_id(program), now)
        if context.pause is not None:
            self.returns.observe(context.pause, now - context.idle_since, returned=True)
        turn = Turn(context, prompt, now, tokens, min(repeated, tokens), terms, marks=prompt.marks())
        turn.queued_at = self._places.take(turn)
        turn.paused_s = now - context.idle_since if context.served_turns and not context.turns else None
        program.turns.append(turn)
        context.turns.append(turn)
        program.ended, context.pause, context.terms = False, None, terms
        self.held[turn] = None
        return turn

    def admit(self, turn: Turn, cached_tokens: int, now: float) -> None:
        del self.held[turn]
        turn.hold_for(None, now)
        turn.admitted_at, turn.cached_tokens, turn.shared_s = now, cached_tokens, -self._shared_time_s(now)
        self.in_engine[turn] = None
        self.prefixes.add(turn)

    def finish(self, turn: Turn, outcome: Outcome | None, now: float) -> None:
        """Every turn must come here, once. With no outcome it failed, or its client left."""
        context, program = turn.context, turn.program
        program.turns.remove(turn)
        if not program.turns:
            self._idle.add(program, turn.terms.key)
        context.turns.remove(turn)
        if turn.admitted_at is None:
            turn.hold_for(None, now)
        else:
            turn.shared_s += self._shared_time_s(now)
        self.held.pop(turn, None)
        self.in_engine.pop(turn, None)
        program.idle_since = context.idle_since = now
        self.programs[program.id] = self.programs.pop(program.id)
        self.contexts[context.id] = self.contexts.pop(context.id)
        if outcome is not None:
            self._learn(turn, outcome, now)
        elif turn.admitted_at is None:
            self._places.keep(turn, now)
        self._end_sides(contexts.surplus(program), now)
        if program.ended:
            self.end(program.id, now)
        elif not (program.turns or program.served_turns or program.tokens):
            self._failed[program] = None
        self._keep_to_limit(now)

    def end(self, program_id: str, now: float) -> bool:
        """Its open turns run on, and it is forgotten after the last."""
        program = self.programs.get(program_id)
        if program is None:
            return False
        program.ended = True
        if not program.turns:
            del self.programs[program_id]
            self._idle.discard(program)
            self._failed.pop(program, None)
            for context in program.contexts:
                self._end_context(context, now)
        return True

    def idle_from(self, since: float) -> Iterator[Context]:
        """The contexts whose latest turn finished at or after `since`, found without a look at the others."""
        for context in reversed(self.contexts.values()):
            if context.idle_since < since:
                return
            yield context

    def return_rate_per_s(self, context: Context, now: float) -> float:
        """Hits for each second that an idle context's KV is kept."""
        return self.returns.hit_rate_per_s(context.pause, now - context.idle_since) * context.reuse

    def take_ended(self) -> list[str]:
        """The ids of the contexts that the engine should release."""
        ended, self._newly_ended = list(self._newly_ended), {}
        return ended

    def review(self, now: float) -> None:
        """Expire idle programs and refit return times. It is cheap to call often."""
        if now - self._reviewed_at < _REVIEW_INTERVAL_S:
            return
        self._reviewed_at = now
        for program in list(self.programs.values()):
            if not program.turns and self._has_expired(program, now - program.idle_since):
                self.end(program.id, now)
            elif sides := program.contexts[1:]:
                self._end_sides([side for side in sides if self._is_over(side, now - side.idle_since)], now)
        paused = (context for context in self.contexts.values() if not context.turns)
        self.returns.refit((c.pause, now - c.idle_since) for c in paused if c.pause is not None)

    def reconcile(self, owned_tokens: Mapping[str, int], now: float) -> None:
        """Adopt the contexts that only the engine knows, as after a restart, and repeat the ends that it missed."""
        for context_id in [context_id for context_id in owned_tokens if context_id not in self.contexts]:
            program_id = program_of_context(context_id)
            if context_id in self._ended_at:
                if now - self._ended_at[context_id] > _END_REPEAT_S:
                    self._bury(context_id, now)
            elif program_id in self.programs or len(self.programs) < self._max_programs:
                program = self.programs.setdefault(program_id, Program(program_id, now, number=next(self._numbers)))
                if not program.contexts:
                    # Its key is not known until it returns.
                    self._idle.add(program, PLAIN_TERMS.key)
                self._add_context(program, context_id, now).tokens = owned_tokens[context_id]
                program.contexts.sort(key=lambda context: -context.tokens)
        while self._ended_at and now - next(iter(self._ended_at.values())) > _TOMBSTONE_S:
            del self._ended_at[next(iter(self._ended_at))]

    def _shared_time_s(self, now: float) -> float:
        """A clock that runs n times slower while n turns are in the engine. Each turn that comes or goes reads it."""
        if self.in_engine:
            self._shared_s += (now - self._shared_at) / len(self.in_engine)
        self._shared_at = now
        return self._shared_s

    def _has_expired(self, program: Program, idle_s: float) -> bool:
        """Were one-shot requests kept as long, each of the last hour's would own the system prompt, and be ranked."""
        is_one_shot = program.served_turns == 1 and self.returns.is_final(program.main.pause, idle_s)
        return is_one_shot or idle_s > self._idle_expiry_s

    def _is_over(self, side: Context, idle_s: float) -> bool:
        return not side.turns and (idle_s > self._idle_expiry_s or self.returns.is_final(side.pause, idle_s))

    def _keep_to_limit(self, now: float) -> None:
        """A program counts once it has been served, so that requests that fail never end another."""
        while self._failed and len(self.programs) > self._max_programs:
            self.end(next(iter(self._failed)).id, now)
        while len(self._idle) > self._max_programs:
            self.end(self._idle.next_to_end().id, now)

    def _end_sides(self, sides: list[Context], now: float) -> None:
        for side in sides:
            side.program.contexts.remove(side)
            self._end_context(side, now)

    def _add_program(self, program_id: str, now: float) -> Program:
        program = self.programs[program_id] = Program(program_id, now, number=next(self._numbers))
        self._add_context(program, program_id, now)
        return program

    def _side_id(self, program: Program) -> str:
        self._sides += 1
        context_id = f"{program.id}{SIDE_MARK}{self._sides}"
        return self._side_id(program) if context_id in self.contexts else context_id

    def _add_context(self, program: Program, context_id: str, now: float) -> Context:
        self._ended_at.pop(context_id, None)
        self._newly_ended.pop(context_id, None)
        context = self.contexts[context_id] = Context(program, context_id, now)
        program.contexts.append(context)
        return context

    def _end_context(self, context: Context, now: float) -> None:
        if context.pause is not None:
            self.returns.observe(context.pause, now - context.idle_since, returned=False)
        del self.contexts[context.id]
        self.prefixes.remove(context)
        self._bury(context.id, now)

    def _bury(self, context_id: str, now: float) -> None:
        self._ended_at.pop(context_id, None)
        self._ended_at[context_id] = now
        self._newly_ended[context_id] = None
        if len(self._ended_at) > self._max_programs:
            del self._ended_at[next(iter(self._ended_at))]

    def _learn(self, turn: Turn, outcome: Outcome, now: float) -> None:
        context, program, prompt = turn.context, turn.program, turn.prompt
        tokens = outcome.prompt_tokens or turn.prompt_tokens
        if outcome.prompt_tokens and prompt.tokens and not prompt.exact:
            scale = outcome.prompt_tokens / prompt.tokens
            if 2 * tokens >= program.tokens:
                program.token_scale = scale
            # Weighted by size, since a chat template dwarfs a short prompt.
            self._token_scale += (scale - self._token_scale) * min(0.2, prompt.tokens / 2000)
        if outcome.output_tokens is not None or turn.events:
            self.replies.observe(turn, turn.output_tokens(outcome))
        contexts.note_hit(turn, outcome.cached_tokens)
        contexts.note_served(turn, tokens)
        # Most contexts that never return show it after their first turn, so that pause is a kind of its own.
        stage = "later" if context.served_turns else "side" if program.served_turns else "first"
        context.pause = f"{stage}/{outcome.stop}/{outcome.tool}"
        context.tokens, context.prompt, context.served_at = tokens, prompt, now
        context.served_turns += 1
        program.served_turns += 1
        parent = self.programs.get(program.parent or "")
        if parent and parent is not program and parent.main.pause is not None:
            parent.main.pause = "subagent"
