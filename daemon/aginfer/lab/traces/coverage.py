"""Whether a prompt's block ids fit its tokens.

A recorder may hash by one tokenizer and count by another, or leave out an image or a prompt's end. Such a call is
replayed with what ids it has. A wrong block size would be misread in the same way, but it shows in most of the calls.
"""

from collections.abc import Sequence
from typing import NamedTuple

from aginfer.lab.traces.model import Runs

_SIZES = [1 << power for power in range(17)]
_MISCOUNT = 0.1
_MOST_IDS_A_BLOCK = 1.5
"""Halfway to what the next smaller block size would give."""


class Coverage(NamedTuple):
    """Of one call."""

    ids: int
    tokens: int
    block_tokens: int
    at: str = "$"
    """The call's path within its record."""

    @classmethod
    def of(cls, runs: Runs, tokens: int, block_tokens: int, at: str) -> "Coverage":
        return cls(sum(run.stop - run.start for run in runs), tokens, block_tokens, at)

    def fits(self, block_tokens: int, slack: float = _MISCOUNT) -> bool:
        """A last, partial block may have an id or not."""
        fewest, most = self.tokens // block_tokens, -(-self.tokens // block_tokens)
        return fewest * (1 - slack) <= self.ids <= most * (1 + slack)

    @property
    def is_impossible(self) -> bool:
        return self.ids > 1 + _MOST_IDS_A_BLOCK * self.tokens / self.block_tokens

    def misfit(self) -> str:
        fitting = [size for size in _SIZES if self.ids and self.fits(size, slack=0)]
        guess = f" (blocks of {' or '.join(map(str, fitting[:2]))} would)" if fitting else ""
        return f"{self.ids} block ids do not fit {self.tokens} tokens in blocks of {self.block_tokens}{guess}"


def misfits(calls: Sequence[Coverage]) -> list[Coverage]:
    return [call for call in calls if not call.fits(call.block_tokens)]


def sign_of_wrong_block_size(calls: Sequence[Coverage]) -> Coverage | None:
    """Among calls of one block size: one with far too many ids, or any misfit if another size suits most calls."""
    if not (odd := misfits(calls)):
        return None
    if impossible := [call for call in odd if call.is_impossible]:
        return impossible[0]
    best = max(sum(call.ids > 0 and call.fits(size) for call in calls) for size in _SIZES)
    return odd[0] if best > max(len(calls) - len(odd), len(calls) / 2) else None
