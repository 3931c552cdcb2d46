"""The numbers that a trace may hold. The bounds are far beyond any real traffic, and shut out NaN and infinity too."""

from typing import Annotated

from msgspec import Meta

from aginfer.recording import LATEST_S, YEAR_S

BlockTokens = Annotated[int, Meta(ge=1, le=1 << 16)]
DurationMs = Annotated[float, Meta(ge=0, le=YEAR_S * 1000)]
TimeMs = Annotated[float, Meta(ge=0, le=LATEST_S * 1000)]
BlockId = Annotated[int, Meta(ge=0)]
"""It has no upper bound, since it may be a hash."""


def block_misfit(ids: int, tokens: int, block_tokens: int) -> str:
    """Says what is wrong with a prompt that has too few ids or too many, and which block size would explain it."""
    sizes = (1 << power for power in range(17))
    fitting = [size for size in sizes if ids and tokens // size <= ids <= -(-tokens // size)]
    guess = f" (blocks of {' or '.join(map(str, fitting[:2]))} would)" if fitting else ""
    return f"{ids} block ids do not fit {tokens} tokens in blocks of {block_tokens}{guess}"
