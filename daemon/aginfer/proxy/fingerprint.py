"""A prompt reduced to checksums of its prefixes: enough to see what it repeats, with no tokenizer and no text kept."""

import re
from array import array
from bisect import bisect_left
from zlib import crc32

from aginfer.proxy.request import RequestFields

CHUNK_BYTES = 1024
_BYTES_PER_TOKEN = 4
_TOKEN_IDS = re.compile(rb"\[[\[\s]*\d")
_CLOSERS = b'"]} \t\r\n'


def prompt_bytes(fields: RequestFields) -> bytes:
    """The parts that make the prompt, in the order that templates put them.

    The closing quotes and brackets are cut, so that a prompt is a prefix of any that continues it.
    """
    parts = (fields.tools, fields.system, fields.instructions, fields.messages, fields.input, fields.prompt)
    # In the Responses API `text` is an output format, which would follow the growing input.
    last = fields.input_ids if len(fields.input_ids) > len(b"null") else b"" if fields.input else fields.text
    return b"".join(part for part in (*parts, last) if len(part) != 4 or bytes(part) != b"null").rstrip(_CLOSERS)


class Fingerprint:
    __slots__ = ("chain", "digest", "exact", "size_bytes", "tokens")

    def __init__(self, prompt: bytes) -> None:
        self.size_bytes = len(prompt)
        self.exact = _TOKEN_IDS.match(prompt) is not None
        self.tokens = prompt.count(b",") + 1 if self.exact else len(prompt) // _BYTES_PER_TOKEN
        self.chain = array("I", [0])
        """The checksum of the first 0, 1, 2... whole chunks."""
        view, checksum = memoryview(prompt), 0
        for end in range(CHUNK_BYTES, len(prompt) + 1, CHUNK_BYTES):
            checksum = crc32(view[end - CHUNK_BYTES : end], checksum)
            self.chain.append(checksum)
        self.digest = self.prefix_digest(prompt, len(prompt))

    def prefix_digest(self, prompt: bytes, size_bytes: int) -> int:
        chunks = size_bytes // CHUNK_BYTES
        return crc32(prompt[chunks * CHUNK_BYTES : size_bytes], self.chain[chunks])

    def repeats(self, earlier: "Fingerprint") -> int:
        common = min(len(self.chain), len(earlier.chain))
        chunks = bisect_left(range(common), True, key=lambda index: self.chain[index] != earlier.chain[index]) - 1
        # With every whole chunk repeated, the rest is taken to be too.
        size_bytes = earlier.size_bytes if chunks == len(earlier.chain) - 1 else chunks * CHUNK_BYTES
        return self.tokens * min(size_bytes, self.size_bytes) // max(self.size_bytes, 1)
