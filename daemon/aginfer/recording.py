"""The format of `aginfer daemon --record`: a line a served turn, each complete in itself."""

from typing import Annotated

from msgspec import Meta, Struct

KEY = "aginfer_trace"
VERSION = 1
LINE_START = f'{{"{KEY}":'
BLOCK_BYTES = 1024

YEAR_S = 366 * 86400
LATEST_S = 10**11
"""Unix time in seconds stays below this, and in milliseconds has long been above it."""
Tokens = Annotated[int, Meta(ge=0, le=10**8)]
DurationS = Annotated[float, Meta(ge=0, le=YEAR_S)]
TimeS = Annotated[float, Meta(ge=0, le=LATEST_S)]


class Line(Struct, kw_only=True, omit_defaults=True):
    aginfer_trace: int
    program: str
    parent: str | None = None
    sent_at_s: TimeS
    held_s: DurationS = 0.0
    duration_s: DurationS
    prompt_bytes: Annotated[int, Meta(ge=0, lt=1 << 31)]
    prompt_tokens: Tokens
    output_tokens: Tokens
    cached_tokens: Tokens | None = None
    estimated: bool = False
    stop: str = ""
    tool: str | None = None
    blocks: list[str]


def starts_as_recorded(line: str) -> bool:
    """The line may be cut anywhere, and a power cut can leave zeros in place of the rest."""
    return LINE_START.startswith(line.rstrip().rstrip("\0")[: len(LINE_START)])
