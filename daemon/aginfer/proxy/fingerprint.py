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
# Neither can match within a string, where quotes are escaped.
_CACHE_MARK = re.compile(rb'"cache_control": ?\{[^{}]*\}(, ?)?')
_ATTACHMENT = re.compile(rb'"data(?<!\\"data)(?::[^",]*;base64,|": ?")[\w+/=-]{256}[^"]*')
_ATTACHMENT_BYTES = 1024 * _BYTES_PER_TOKEN


def prompt_bytes(fields: RequestFields) -> bytes:
    """The parts that make the prompt, in the order that templates put them.

    The closing quotes and brackets are cut, so that a prompt is a prefix of any that continues it.
    """
    parts = (fields.tools, fields.system, fields.instructions, fields.messages, fields.input, fields.prompt)
    # In the Responses API `text` is an output format, which would follow the growing input.
    last = fields.input_ids if len(fields.input_ids) > len(b"null") else b"" if fields.input else fields.text
    prompt = b"".join(part for part in (*parts, last) if len(part) != 4 or bytes(part) != b"null")
    if b'"cache_control"' in prompt:
        prompt = _without_cache_marks(prompt)
    return _ATTACHMENT.sub(_stand_in, prompt).rstrip(_CLOSERS)


def _without_cache_marks(prompt: bytes) -> bytes:
    """Anthropic's clients move these to the newest message on every turn, and they make no tokens."""
    kept, start, view = [], 0, memoryview(prompt)
    for mark in _CACHE_MARK.finditer(prompt):
        # The comma after the mark goes with it, or else the one before.
        end = mark.start() if mark[1] else prompt.rfind(b",", max(0, mark.start() - 2), mark.start())
        kept.append(view[start : mark.start() if end < 0 else end])
        start = mark.end()
    return b"".join([*kept, view[start:]])


def _stand_in(attachment: re.Match[bytes]) -> bytes:
    """An image makes about a thousand tokens, however large it is. Small ones must not make the prompt grow."""
    return (b"%08x" % crc32(attachment[0])) * (min(len(attachment[0]), _ATTACHMENT_BYTES) // 8)


class Fingerprint:
    __slots__ = ("chain", "digest", "exact", "size_bytes", "tokens")

    def __init__(self, prompt: bytes, checksum: int = 0) -> None:
        self.size_bytes = len(prompt)
        self.exact = _TOKEN_IDS.match(prompt) is not None
        self.tokens = prompt.count(b",") + 1 if self.exact else len(prompt) // _BYTES_PER_TOKEN
        self.chain = array("I", [checksum])
        """The checksum of the first 0, 1, 2... whole chunks."""
        view = memoryview(prompt)
        for end in range(CHUNK_BYTES, len(prompt) + 1, CHUNK_BYTES):
            checksum = crc32(view[end - CHUNK_BYTES : end], checksum)
            self.chain.append(checksum)
        self.digest = self.prefix_digest(prompt, len(prompt))

    def extended(self, added: bytes) -> "Fingerprint":
        """For a request that sends only what is new. This prompt's last bytes are gone, so their digest stands in."""
        lost = (b"%08x" % self.digest).ljust(CHUNK_BYTES)[: self.size_bytes % CHUNK_BYTES]
        longer = Fingerprint(lost + added, self.chain[-1])
        longer.chain = self.chain[:-1] + longer.chain
        longer.size_bytes = self.size_bytes + len(added)
        longer.exact, longer.tokens = False, longer.size_bytes // _BYTES_PER_TOKEN
        return longer

    def prefix_digest(self, prompt: bytes, size_bytes: int) -> int:
        chunks = size_bytes // CHUNK_BYTES
        return crc32(prompt[chunks * CHUNK_BYTES : size_bytes], self.chain[chunks])

    def common_chunks(self, other: "Fingerprint") -> int:
        common = min(len(self.chain), len(other.chain))
        return bisect_left(range(common), True, key=lambda index: self.chain[index] != other.chain[index]) - 1

    def repeats(self, earlier: "Fingerprint") -> int:
        chunks = self.common_chunks(earlier)
        # With every whole chunk repeated, the rest is taken to be too.
        size_bytes = earlier.size_bytes if chunks == len(earlier.chain) - 1 else chunks * CHUNK_BYTES
        return self.tokens * min(size_bytes, self.size_bytes) // max(self.size_bytes, 1)
