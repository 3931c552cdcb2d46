import textwrap
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warn", "FAIL"]


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    cause: str
    fix: str = ""
    is_certain: bool = True
    """False for a failure that the engine may get past, in which case `serve` reports it and tries."""

    def __str__(self) -> str:
        lines = f"{self.cause}\nFix: {self.fix}" if self.fix else self.cause
        return f"{self.level:<5}{self.topic:<10}{textwrap.indent(lines, ' ' * 15).lstrip()}"
