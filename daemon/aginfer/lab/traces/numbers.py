"""The numbers that a trace may hold. The bounds are far beyond any real traffic, and shut out NaN and infinity too."""

from typing import Annotated

from msgspec import Meta

from aginfer.recording import LATEST_S, YEAR_S

BlockTokens = Annotated[int, Meta(ge=1, le=1 << 16)]
DurationMs = Annotated[float, Meta(ge=0, le=YEAR_S * 1000)]
TimeMs = Annotated[float, Meta(ge=0, le=LATEST_S * 1000)]
BlockId = Annotated[int, Meta(ge=0)]
"""It has no upper bound, since it may be a hash."""
