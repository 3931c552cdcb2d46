"""One replay of one program, in scaled tokens and seconds."""

import math
from collections.abc import Iterator
from itertools import chain

from msgspec import Struct

from aginfer.lab.bench.settings import Settings
from aginfer.lab.traces.model import Program, Runs, Turn, split_runs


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
