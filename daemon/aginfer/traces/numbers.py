"""The numbers that a trace may hold. The bounds are far beyond any real traffic, and shut out NaN and infinity too."""

from typing import Annotated

from msgspec import Meta

_YEAR_S = 366 * 86400
_LATEST_S = 10**11
"""Unix time in seconds stays below this, and in milliseconds has long been above it."""

Tokens = Annotated[int, Meta(ge=0, le=10**8)]
BlockTokens = Annotated[int, Meta(ge=1, le=1 << 16)]
DurationS = Annotated[float, Meta(ge=0, le=_YEAR_S)]
DurationMs = Annotated[float, Meta(ge=0, le=_YEAR_S * 1000)]
TimeS = Annotated[float, Meta(ge=0, le=_LATEST_S)]
TimeMs = Annotated[float, Meta(ge=0, le=_LATEST_S * 1000)]
BlockId = Annotated[int, Meta(ge=0)]
"""It has no upper bound, since it may be a hash."""


def block_misfit(ids: int, tokens: int, block_tokens: int) -> str:
    """Says what is wrong with a prompt that has too few ids or too many, and which block size would explain it."""
    sizes = (1 << power for power in range(17))
    fitting = [size for size in sizes if ids and tokens // size <= ids <= -(-tokens // size)]
    guess = f" (blocks of {' or '.join(map(str, fitting[:2]))} would)" if fitting else ""
    return f"{ids} block ids do not fit {tokens} tokens in blocks of {block_tokens}{guess}"
