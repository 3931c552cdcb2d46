"""A prompt reduced to checksums of its prefixes: enough to see what it repeats, with no tokenizer and no text kept."""

from array import array
from bisect import bisect_left
from zlib import crc32

from aginfer.scheduler.model import landmarks

CHUNK_BYTES = 1024
TOKEN_IDS = b"\xff,"
"""Starts a prompt of ids with commas between them. No text can start so."""
_BYTES_PER_TOKEN = 4


class Fingerprint:
    __slots__ = ("chain", "digest", "exact", "preamble_digest", "size_bytes", "tokens")

    def __init__(self, prompt: bytes, namespace: int = 0, preamble_bytes: int = 0) -> None:
        self.size_bytes = len(prompt)
        self.exact = prompt.startswith(TOKEN_IDS)
        self.tokens = prompt.count(b",") if self.exact else len(prompt) // _BYTES_PER_TOKEN
        self.chain = array("I", [namespace])
        """The checksum of the first 0, 1, 2... whole chunks. Prompts in two namespaces have not one in common."""
        view, checksum = memoryview(prompt), namespace
        for end in range(CHUNK_BYTES, len(prompt) + 1, CHUNK_BYTES):
            checksum = crc32(view[end - CHUNK_BYTES : end], checksum)
            self.chain.append(checksum)
        self.digest = self.prefix_digest(prompt, len(prompt))
        self.preamble_digest = self.prefix_digest(prompt, preamble_bytes)

    def extended(self, added: bytes, request: "Fingerprint") -> "Fingerprint":
        """For a request that sends its preamble, and of the history only what is new.

        This prompt's last bytes are gone, so their digest stands in.
        """
        lost = (b"%08x" % self.digest).ljust(CHUNK_BYTES)[: self.size_bytes % CHUNK_BYTES]
        longer = Fingerprint(lost + added, self.chain[-1])
        longer.chain = self.chain[:-1] + longer.chain
        if change := self.preamble_digest ^ request.preamble_digest:
            # The engine puts the same history after another start, so none of it repeats.
            longer.chain = array("I", [request.chain[0], *(checksum ^ change for checksum in longer.chain[1:])])
        longer.size_bytes, longer.preamble_digest = self.size_bytes + len(added), request.preamble_digest
        longer.exact, longer.tokens = False, longer.size_bytes // _BYTES_PER_TOKEN
        return longer

    def prefix_digest(self, prompt: bytes, size_bytes: int) -> int:
        chunks = size_bytes // CHUNK_BYTES
        return crc32(prompt[chunks * CHUNK_BYTES : size_bytes], self.chain[chunks])

    def common_chunks(self, other: "Fingerprint") -> int:
        """It is -1 across namespaces."""
        common = min(len(self.chain), len(other.chain))
        return bisect_left(range(common), True, key=lambda index: self.chain[index] != other.chain[index]) - 1

    def marks(self) -> list[int]:
        return [self.chain[chunks] for chunks in landmarks(len(self.chain) - 1)]

    def repeats(self, earlier: "Fingerprint") -> int:
        chunks = self.common_chunks(earlier)
        # With every whole chunk repeated, the rest is taken to be too.
        size_bytes = earlier.size_bytes if chunks == len(earlier.chain) - 1 else max(chunks, 0) * CHUNK_BYTES
        return self.tokens * min(size_bytes, self.size_bytes) // max(self.size_bytes, 1)
