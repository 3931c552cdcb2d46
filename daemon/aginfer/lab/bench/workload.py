"""Draws the programs of a run. Nothing here depends on timing, so every arm gets the same draws."""

import copy
import math
import random
from collections.abc import Iterator
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from aginfer.lab.bench.instance import Instance
from aginfer.lab.bench.settings import Group, Settings
from aginfer.lab.traces.model import Program, Trace, TraceError, Turn

_HALVES = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
_ID_BITS = 65  # A trace may use 64-bit hashes as ids, signed or not.


class Slot(Struct):
    """Runs its instances one after another from `start_s`. In a closed loop they run out only in a job."""

    start_s: float
    instances: Iterator[Instance]
    number: int | None = None
    """None in an open loop."""
    group: Group = Group(programs=1)


class Workload:
    def __init__(self, trace: Trace, settings: Settings) -> None:
        if trace.block_tokens % settings.token_divisor:
            raise TraceError(
                f"--token-divisor must divide the {trace.block_tokens} tokens of a block in {trace.name}, "
                f"and {settings.token_divisor} does not"
            )
        self.source = trace.name
        self.open_loop = trace.open_loop
        self.settings = settings
        self.block_tokens = trace.block_tokens // settings.token_divisor
        self._origin_s = trace.programs[0].start_s
        # Halving comes first, so that another context limit moves no program from one half to the other.
        half = trace.programs[_HALVES[settings.half]]
        self.programs = [
            program
            for program in half
            if max(turn.prompt_tokens + turn.output_tokens for turn in self._turns(program))
            < settings.max_context_tokens
        ]
        if not self.programs:
            raise TraceError(
                f"{trace.name}: no program is left with --half {settings.half} "
                f"and --max-context-tokens {settings.max_context_tokens}"
            )
        if self.open_loop and settings.group:
            raise TraceError(f"{trace.name} sets its own load, so --group does not apply to it")
        if settings.job_s is not None and any(group.until_s is not None for group in settings.group):
            raise TraceError("A group's `until` does not apply to --job-s, in which every arm does the same turns")
        if self.open_loop and (last_s := self._arrival_s(self.programs[-1])) < settings.window.start_s:
            raise TraceError(
                f"{trace.name}: the last request arrives after {last_s:g} s, within the warm-up; "
                "lower --warmup-s or --time-divisor"
            )

    @property
    def peak_prompt_tokens(self) -> int:
        peak = max(turn.prompt_tokens for program in self.programs for turn in self._turns(program))
        return max(1, peak // self.settings.token_divisor)

    @property
    def peak_context_tokens(self) -> int:
        """The most that a prompt and its reply take together."""
        divisor = self.settings.token_divisor
        turns = (turn for program in self.programs for turn in self._turns(program))
        return max(max(1, turn.prompt_tokens // divisor) + max(1, turn.output_tokens // divisor) for turn in turns)

    @property
    def job_turns(self) -> int | None:
        if self.settings.job_s is None:
            return None
        return sum(instance.turn_count() for slot in self.slots() for instance in slot.instances)

    def redrawn(self, programs: int, seed: int) -> "Workload":
        """The same programs to draw from, with another number of slots and another seed."""
        other = copy.copy(self)
        other.settings = replace(self.settings, programs=programs, seed=seed)
        return other

    def slots(self) -> list[Slot]:
        """Fresh slots in order of start, the same on every call. An open loop has one a request.

        Its job is the requests that arrive within `job_s`.
        """
        settings = self.settings
        if not self.open_loop:
            starts = [
                (group.from_s + place * (settings.ramp_s / group.programs), group)
                for group in settings.groups
                for place in range(group.programs)
            ]
            slots = [Slot(at, self._draws(slot, len(starts)), slot, group) for slot, (at, group) in enumerate(starts)]
            return sorted(slots, key=lambda slot: slot.start_s)
        return [
            Slot(start_s, iter([Instance(f"r{number}", program, settings, self.block_tokens, 0, anonymous=True)]))
            for number, program in enumerate(self.programs)
            if (start_s := self._arrival_s(program)) < (settings.job_s or settings.window.end_s)
        ]

    def _draws(self, slot: int, slots: int) -> Iterator[Instance]:
        rng = random.Random(f"{self.settings.seed}/{slot}")
        # Drawing by length and joining midway starts the slot as a long-running server would find it.
        [program] = rng.choices(self.programs, [len(program.turns) for program in self.programs])
        first_turn = rng.randrange(len(program.turns))
        job_s = self.settings.job_s
        left_s = math.inf if job_s is None else job_s
        for draw in count():
            offset = (draw * slots + slot + 1) << _ID_BITS
            instance = Instance(
                f"s{slot}-p{draw}", program, self.settings, self.block_tokens, offset, first_turn, budget_s=left_s
            )
            yield instance
            if job_s is not None and (left_s := left_s - instance.nominal_s()) < 0:
                return
            program, first_turn = rng.choice(self.programs), 0

    def _arrival_s(self, program: Program) -> float:
        return (program.start_s - self._origin_s) / self.settings.time_divisor

    def _turns(self, program: Program) -> Iterator[Turn]:
        yield from program.turns
        if self.settings.subagents:
            for child in program.subagents:
                yield from self._turns(child.program)
