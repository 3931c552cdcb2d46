"""A program's id as its client wrote it."""

import unicodedata
from urllib.parse import unquote

_OPEN, _CLOSE = "⟨⟩"


def plain_name(program_id: str) -> str:
    return unquote(program_id, errors="surrogateescape")


def readable_name(program_id: str) -> str:
    """What could not be seen is spelled out by its code point, so that no two ids read alike."""
    name = plain_name(program_id)
    is_composed = unicodedata.is_normalized("NFC", name)

    def is_seen(index: int, char: str) -> bool:
        if char == " ":
            return 0 < index < len(name) - 1 and name[index - 1] != " "
        return char.isprintable() and char != _OPEN and (is_composed or _stands_alone(char))

    return "".join(
        char if is_seen(index, char) else f"{_OPEN}{ord(char):02X}{_CLOSE}" for index, char in enumerate(name)
    )


def _stands_alone(char: str) -> bool:
    return not unicodedata.combining(char) and unicodedata.is_normalized("NFC", char)
