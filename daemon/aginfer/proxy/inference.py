"""Which program a request with no id belongs to, by the conversation that it continues."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from aginfer.proxy.fingerprint import Fingerprint
from aginfer.scheduler.model import Program

_INFERRED = "auto-"
_MAX_CANDIDATES = 256

_Index = dict[int, dict[str, None]]


@dataclass(slots=True)
class _History:
    own_chunk: int
    """A whole chunk past its first prompt. Up to there, any other agent could have sent the same."""
    replaced: Fingerprint | None = None
    """The prompt before its latest edit. Whoever continues that shows the edit to have been a fork."""
    response_id: str = ""


class Inference:
    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = programs
        self._histories: dict[str, _History] = {}
        self._by_last_chunk: _Index = {}
        self._by_own_chunk: _Index = {}
        self._by_response: dict[str, str] = {}
        self._entries = 0

    def program_id(self, prompt: bytes, fingerprint: Fingerprint, key_digest: str) -> str:
        found = self._continued(prompt, fingerprint, key_digest) or self._edited(prompt, fingerprint, key_digest)
        return found or _INFERRED + secrets.token_hex(6)

    def author_of(self, response_id: str, key_digest: str) -> str | None:
        program = self._programs.get(self._by_response.pop(response_id, ""))
        return program.id if program and program.key_digest == key_digest else None

    def await_continuation(self, program: Program, response_id: str = "") -> None:
        if not (program.id.startswith(_INFERRED) and isinstance(program.prompt, Fingerprint)):
            return
        history = self._histories.setdefault(program.id, _History(len(program.prompt.chain) + 1))
        history.response_id = response_id or history.response_id
        self._file(program.id, program.prompt, history)
        # Entries of earlier turns, and of programs that have ended, are swept out in bulk.
        if self._entries > 2 * len(self._programs) + 64:
            histories, self._histories = self._histories, {}
            self._by_last_chunk, self._by_own_chunk, self._by_response, self._entries = {}, {}, {}, 0
            for tracked in self._programs.values():
                if tracked.id in histories and isinstance(tracked.prompt, Fingerprint):
                    self._file(tracked.id, tracked.prompt, histories[tracked.id])

    def _file(self, program_id: str, prompt: Fingerprint, history: _History) -> None:
        self._entries += 1
        self._histories[program_id] = history
        self._by_last_chunk.setdefault(prompt.chain[-1], {})[program_id] = None
        if history.own_chunk < len(prompt.chain):
            self._by_own_chunk.setdefault(prompt.chain[history.own_chunk], {})[program_id] = None
        if history.response_id:
            self._by_response[history.response_id] = program_id

    def _continued(self, prompt: bytes, fingerprint: Fingerprint, key_digest: str) -> str | None:
        """The idle program with the longest prompt that this one repeats whole, and adds to."""
        for checksum in filter(self._by_last_chunk.__contains__, reversed(fingerprint.chain)):
            waiting = self._by_last_chunk[checksum]
            sizes = {
                program_id: earlier.size_bytes
                for program_id, earlier in self._idle(waiting, key_digest)
                if _continues(prompt, fingerprint, earlier)
            }
            if sizes:
                best = max(sizes, key=sizes.__getitem__)
                del waiting[best]
                return best
        return None

    def _edited(self, prompt: bytes, fingerprint: Fingerprint, key_digest: str) -> str | None:
        """The idle program whose own history this prompt follows furthest, as a retry or a changed ending does."""
        matches = [
            (common, program_id, earlier)
            for checksum in filter(self._by_own_chunk.__contains__, fingerprint.chain)
            for program_id, earlier in self._idle(self._by_own_chunk[checksum], key_digest)
            if (common := fingerprint.common_chunks(earlier)) >= self._histories[program_id].own_chunk
        ]
        if not matches:
            return None
        _, program_id, earlier = max(matches, key=lambda match: match[0])
        history = self._histories[program_id]
        if history.replaced and _continues(prompt, fingerprint, history.replaced):
            return None
        if fingerprint.digest != earlier.digest:
            history.replaced = earlier
        return program_id

    def _idle(self, program_ids: dict[str, None], key_digest: str) -> Iterator[tuple[str, Fingerprint]]:
        for program_id in islice(reversed(program_ids), _MAX_CANDIDATES):
            program = self._programs.get(program_id)
            if program is None or program.turns or program.key_digest != key_digest:
                continue
            if isinstance(program.prompt, Fingerprint):
                yield program_id, program.prompt


def _continues(prompt: bytes, fingerprint: Fingerprint, earlier: Fingerprint) -> bool:
    """An equal prompt does not: it is as likely another agent's start as a retry."""
    return earlier.size_bytes < len(prompt) and fingerprint.prefix_digest(prompt, earlier.size_bytes) == earlier.digest
