from typing import Literal

from msgspec import Struct

Tone = Literal["bad", "warning", "good"]


class Notice(Struct, frozen=True):
    """Something that the page tells the operator. Text between backticks is shown as code."""

    title: str
    detail: str
    tone: Tone = "warning"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"
