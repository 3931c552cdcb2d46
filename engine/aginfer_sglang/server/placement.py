"""Keeps each program on one data-parallel rank, where its KV is."""

import zlib

from aginfer.protocol import program_of_owner
from aginfer_sglang.messages import MAX_CONTEXTS


class Placement:
    def __init__(self, ranks: int, *, is_alone: bool = True) -> None:
        """Several HTTP processes cannot share a table, so they all go by a hash of the id."""
        self._is_alone = is_alone
        self._rank_of: dict[str, int] = {}
        self._programs = [0] * ranks

    def rank_of(self, owner: str) -> int | None:
        """None where there is no choice. A new program goes to the rank that has the fewest."""
        if len(self._programs) == 1:
            return None
        program = program_of_owner(owner)
        if not self._is_alone:
            return zlib.crc32(program.encode()) % len(self._programs)
        rank = self._rank_of.pop(program, None)
        if rank is None:
            rank = self._programs.index(min(self._programs))
            self._programs[rank] += 1
        self._rank_of[program] = rank
        if len(self._rank_of) > MAX_CONTEXTS:
            self.forget(next(iter(self._rank_of)))
        return rank

    def forget(self, program: str) -> None:
        if (rank := self._rank_of.pop(program, None)) is not None:
            self._programs[rank] -= 1
