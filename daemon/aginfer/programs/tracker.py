"""Programs and their open turns. A turn arrives, is admitted, gives its first token and finishes."""

from collections.abc import Iterator, Mapping

from aginfer.programs.classes import PLAIN_TERMS, Terms
from aginfer.programs.model import Outcome, Program, Prompt, Turn
from aginfer.programs.prefill import PrefillCost
from aginfer.programs.returns import ReturnTimes

_REVIEW_INTERVAL_S = 2.0
_TOMBSTONE_S = 30.0
_END_REPEAT_S = 2.0
_SHORTEST_REWRITE_TOKENS = 256
_BURST_HALF_LIFE_S = 30.0
_LONGEST_BURST_TURNS = 20
_SHARE_WINDOW_TURNS = 32
_ONE_SHOT_SHARE = 0.02
_ONE_SHOT_EXPIRY_S = 60.0
"""Otherwise every request of the last hour would still own the system prompt, and be ranked in each pass."""


class TooManyPrograms(Exception):
    """Every tracked program has a request open, so none can make room."""


class Tracker:
    def __init__(self, idle_expiry_s: float, max_programs: int) -> None:
        self._idle_expiry_s = idle_expiry_s
        self._max_programs = max_programs
        self._token_scale = 1.0
        self._continuing_share = 1.0
        self._reviewed_at = self._first_token_at = float("-inf")
        self._ended_at: dict[str, float] = {}
        self._newly_ended: dict[str, None] = {}
        self.programs: dict[str, Program] = {}
        """Least recently active first."""
        self.held: dict[Turn, None] = {}
        """Oldest first."""
        self.in_engine: dict[Turn, None] = {}
        self.prefilling: dict[Turn, None] = {}
        self.returns = ReturnTimes()
        self.prefill = PrefillCost()

    @property
    def open_programs(self) -> dict[str, Program]:
        """Those with a turn held or in the engine."""
        return {turn.program.id: turn.program for turn in (*self.in_engine, *self.held)}

    @property
    def is_one_shot(self) -> bool:
        """Hardly any turn served lately continued a program, so the traffic is not from agents that can be followed."""
        return self._continuing_share < _ONE_SHOT_SHARE

    def arrive(self, program_id: str, prompt: Prompt, now: float, terms: Terms = PLAIN_TERMS) -> Turn:
        program = self.programs.get(program_id) or self._add(program_id, now)
        if not program.turns and program.ending is not None:
            self.returns.observe(program.ending, now - program.idle_since, returned=True)
        scale = 1.0 if prompt.exact else program.token_scale or self._token_scale
        tokens = round(prompt.tokens * scale)
        # A program adopted from the engine has no prompt on record, and is taken to continue.
        repeated = round(prompt.repeats(program.prompt) * scale) if program.prompt else program.tokens
        turn = Turn(program, prompt, now, tokens, min(repeated, tokens), terms)
        if not program.turns:
            program.recent_turns *= 0.5 ** ((now - program.idle_since) / _BURST_HALF_LIFE_S)
        program.turns.append(turn)
        program.ended, program.ending = False, None
        self.held[turn] = None
        return turn

    def admit(self, turn: Turn, missing_tokens: int, now: float) -> None:
        del self.held[turn]
        turn.admitted_at, turn.missing_tokens = now, missing_tokens
        self.in_engine[turn] = self.prefilling[turn] = None

    def first_token(self, turn: Turn, now: float) -> None:
        admitted_at = now if turn.admitted_at is None else turn.admitted_at
        turn.was_queued = self._first_token_at > admitted_at
        turn.at_head_s = now - max(admitted_at, self._first_token_at)
        turn.first_token_at = self._first_token_at = now
        self.prefilling.pop(turn, None)

    def finish(self, turn: Turn, outcome: Outcome | None, now: float) -> None:
        """Every turn must come here, once. With no outcome it failed, or its client left."""
        program = turn.program
        program.turns.remove(turn)
        self.held.pop(turn, None)
        self.in_engine.pop(turn, None)
        self.prefilling.pop(turn, None)
        program.idle_since = now
        self.programs[program.id] = self.programs.pop(program.id)
        if outcome is not None:
            self._learn(turn, outcome, now)
        if program.ended:
            self.end(program.id, now)

    def end(self, program_id: str, now: float) -> bool:
        """Its open turns run on, and it is forgotten after the last."""
        program = self.programs.get(program_id)
        if program is None:
            return False
        program.ended = True
        if not program.turns:
            if program.ending is not None:
                self.returns.observe(program.ending, now - program.idle_since, returned=False)
            del self.programs[program_id]
            self._bury(program_id, now)
        return True

    def idle_from(self, since: float) -> Iterator[Program]:
        """The programs whose latest turn finished at or after `since`, found without a look at the others."""
        for program in reversed(self.programs.values()):
            if program.idle_since < since:
                return
            yield program

    def return_rate_per_s(self, program: Program, now: float) -> float:
        """Hits for each second that an idle program's KV is kept. At 0 its eviction is left to LRU."""
        if self.is_one_shot:
            return 0.0
        # A program that rewrites its prompt every turn comes back without needing what it left.
        return self.returns.hit_rate_per_s(program.ending, now - program.idle_since) / max(1, program.rewrites) ** 4

    def take_ended(self) -> list[str]:
        ended, self._newly_ended = list(self._newly_ended), {}
        return ended

    def review(self, now: float) -> None:
        """Expire idle programs and refit return times. It is cheap to call often."""
        if now - self._reviewed_at < _REVIEW_INTERVAL_S:
            return
        self._reviewed_at = now
        idle = [(program, now - program.idle_since) for program in self.programs.values() if not program.turns]
        for program, idle_s in idle:
            is_one_off = self.is_one_shot and program.served_turns == 1 and idle_s > _ONE_SHOT_EXPIRY_S
            if is_one_off or idle_s > self._idle_expiry_s:
                self.end(program.id, now)
        self.returns.refit((p.ending, idle_s) for p, idle_s in idle if p.ending is not None and not p.ended)

    def reconcile(self, owned_tokens: Mapping[str, int], now: float) -> None:
        """Adopt the owners that only the engine knows, as after a restart, and repeat the ends that it missed."""
        for program_id, tokens in owned_tokens.items():
            if program_id in self._ended_at:
                if now - self._ended_at[program_id] > _END_REPEAT_S:
                    self._bury(program_id, now)
            elif program_id not in self.programs and len(self.programs) < self._max_programs:
                self.programs[program_id] = Program(program_id, now, tokens)
        while self._ended_at and now - next(iter(self._ended_at.values())) > _TOMBSTONE_S:
            del self._ended_at[next(iter(self._ended_at))]

    def _add(self, program_id: str, now: float) -> Program:
        if len(self.programs) >= self._max_programs:
            oldest = next((program for program in self.programs.values() if not program.turns), None)
            if oldest is None:
                raise TooManyPrograms
            self.end(oldest.id, now)
        self._ended_at.pop(program_id, None)
        self._newly_ended.pop(program_id, None)
        program = self.programs[program_id] = Program(program_id, now)
        return program

    def _bury(self, program_id: str, now: float) -> None:
        self._ended_at.pop(program_id, None)
        self._ended_at[program_id] = now
        self._newly_ended[program_id] = None
        if len(self._ended_at) > self._max_programs:
            del self._ended_at[next(iter(self._ended_at))]

    def _learn(self, turn: Turn, outcome: Outcome, now: float) -> None:
        program, prompt = turn.program, turn.prompt
        tokens = outcome.prompt_tokens or turn.prompt_tokens
        if outcome.prompt_tokens and prompt.tokens and not prompt.exact:
            program.token_scale = outcome.prompt_tokens / prompt.tokens
            # Weighted by size, since a chat template dwarfs a short prompt.
            self._token_scale += (program.token_scale - self._token_scale) * min(0.2, prompt.tokens / 2000)
        if turn.first_token_at is not None:
            cached = tokens - turn.missing_tokens if outcome.cached_tokens is None else outcome.cached_tokens
            self.prefill.observe(max(cached, 0), tokens, turn.at_head_s, was_queued=turn.was_queued)
        self._continuing_share += (bool(program.tokens) - self._continuing_share) / _SHARE_WINDOW_TURNS
        comparable = min(program.tokens, turn.prompt_tokens)
        rewritten = comparable >= _SHORTEST_REWRITE_TOKENS and turn.repeated_tokens < comparable / 2
        program.rewrites = program.rewrites + 1 if rewritten else 0
        # Most programs that never return show it after their first turn, so that pause is a kind of its own.
        program.ending = f"{'later' if program.served_turns else 'first'}/{outcome.stop}/{outcome.tool}"
        program.tokens, program.prompt, program.served_at = tokens, prompt, now
        program.served_turns += 1
        program.recent_turns = min(program.recent_turns + 1, _LONGEST_BURST_TURNS)
        parent = self.programs.get(program.parent or "")
        if parent and parent is not program and parent.ending is not None:
            parent.ending = "subagent"
