"""Draws the programs of a run, and scales their turns. Nothing here depends on timing, so every arm gets the same."""

import copy
import math
import random
from collections.abc import Iterator
from itertools import chain, count

from msgspec import Struct
from msgspec.structs import replace

from aginfer.lab.bench.settings import Group, Settings
from aginfer.lab.traces.model import Program, Runs, Trace, TraceError, Turn, split_runs

_HALVES = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
_ID_BITS = 65  # A trace may use 64-bit hashes as ids, signed or not.


class ScaledTurn(Struct, frozen=True):
    """To replay it: sleep for `gap_s`, make the call, then run `subagents` side by side until all have ended."""

    index: int
    gap_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: Runs
    """Equal ids mean equal prefixes, across the whole workload. Tokens past the last block match nothing."""
    reusable_tokens: int
    """The part of the prompt that this instance has sent before: its hit if it ran alone with an unlimited cache."""
    stop: str
    tool: str | None
    subagents: tuple["Instance", ...]
    nominal_s: float
    """What the gap, the call and the slowest subagent take on a nominal idle engine."""

    def block_ids(self) -> Iterator[int]:
        return chain.from_iterable(self.blocks)


class Instance(Struct, frozen=True):
    """One replay of one program, in scaled tokens and seconds."""

    id: str
    program: Program
    settings: Settings
    block_tokens: int
    block_offset: int
    """Added to local block ids, so that two replays of one program share nothing."""
    first_turn: int = 0
    anonymous: bool = False
    """Its requests carry no program id."""
    budget_s: float = math.inf
    """What is left of its slot's job. The turn whose nominal time passes this is its last."""

    def turns(self) -> Iterator[ScaledTurn]:
        settings = self.settings
        children = self.program.subagents if settings.subagents else ()
        seen: set[int] = set()
        left_s = self.budget_s
        for index in range(self.first_turn, len(self.program.turns)):
            if left_s < 0:
                return
            turn = self.program.turns[index]
            # The recorded gap spans the subagents' run. Where they are replayed, that time must not pass twice.
            replayed_s = max((child.duration_s for child in children if child.after_turn == index - 1), default=0.0)
            recorded_gap_s = 0.0 if index == self.first_turn else max(0.0, turn.gap_s - replayed_s)
            gap_s = min(recorded_gap_s, settings.gap_cap_s) / settings.time_divisor
            prompt_tokens = max(1, turn.prompt_tokens // settings.token_divisor)
            output_tokens = max(1, turn.output_tokens // settings.token_divisor)
            reusable_tokens = _visit(turn.blocks, seen) * self.block_tokens
            nominal_s = gap_s + settings.nominal_s(prompt_tokens - reusable_tokens, output_tokens)
            subagents = tuple(
                self._subagent(number, child.program, left_s - nominal_s)
                for number, child in enumerate(children)
                if child.after_turn == index and nominal_s <= left_s
            )
            nominal_s += max((child.nominal_s() for child in subagents), default=0.0)
            left_s -= nominal_s
            yield ScaledTurn(
                index=index,
                gap_s=gap_s,
                prompt_tokens=prompt_tokens,
                output_tokens=output_tokens,
                blocks=self._salted(turn),
                reusable_tokens=reusable_tokens,
                stop=turn.stop,
                tool=turn.tool,
                subagents=subagents,
                nominal_s=nominal_s,
            )

    def nominal_s(self) -> float:
        return sum(turn.nominal_s for turn in self.turns())

    def turn_count(self) -> int:
        return sum(1 + sum(child.turn_count() for child in turn.subagents) for turn in self.turns())

    def _subagent(self, number: int, program: Program, budget_s: float) -> "Instance":
        name = f"{self.id}-sub{number}"
        return Instance(name, program, self.settings, self.block_tokens, self.block_offset, budget_s=budget_s)

    def _salted(self, turn: Turn) -> Runs:
        shared, local = split_runs(turn.blocks, turn.shared_blocks)
        return shared + tuple(range(run.start + self.block_offset, run.stop + self.block_offset) for run in local)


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


def _visit(blocks: Runs, seen: set[int]) -> int:
    """Adds the blocks to `seen`, and counts those that it held. Ids are chained, so they form a prefix."""
    known = 0
    for run in blocks:
        fresh = 0
        while fresh < len(run) and run[-1 - fresh] not in seen:
            fresh += 1
        seen.update(run[len(run) - fresh :])
        known += len(run) - fresh
    return known
