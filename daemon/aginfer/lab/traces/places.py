"""Finds the line of a fault inside a JSON value, which may span many."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

_FIELD_PATH = re.compile(r" - at `\$([^`]*)`$")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_PUNCTUATION = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Place:
    """The value that starts at `start` in a file's text, or one item of it."""

    path: Path
    text: str
    start: int
    item: int | None = None

    def explain(self, fault: object) -> str:
        """A fault may end with the path of a field, as msgspec's do."""
        at = self.start if self.item is None else self._member(self.start, self.item)
        field_path = _FIELD_PATH.search(str(fault))
        for key, index in _STEP.findall(field_path[1] if field_path else ""):
            at = self._member(at, key or int(index))
        line = self.text.count("\n", 0, at) + 1
        item = "" if self.item is None else f", item {self.item + 1} of the array"
        return f"{self.path}, line {line}{item}: {fault}"

    def _member(self, container: int, wanted: str | int) -> int:
        at, index = self._skip(container + 1), 0
        while self.text[container] in "[{" and self.text[at] not in "]}":
            name = index
            if self.text[container] == "{":
                name, end = _DECODER.raw_decode(self.text, at)
                at = self._skip(end)
            if name == wanted:
                return at
            at, index = self._skip(_DECODER.raw_decode(self.text, at)[1]), index + 1
        return container

    def _skip(self, at: int) -> int:
        return found.end() if (found := _PUNCTUATION.match(self.text, at)) else at
