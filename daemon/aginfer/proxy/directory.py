"""From a request's identity to a program of the tracker's, inferring one where the client names none."""

import secrets
from collections.abc import Mapping
from itertools import islice

from aginfer.programs.model import Program
from aginfer.proxy.fingerprint import Fingerprint
from aginfer.proxy.identity import Identity

_INFERRED = "auto-"
_MAX_CANDIDATES = 256


class Directory:
    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = programs
        self._waiting: dict[int, dict[str, None]] = {}
        """Inferred programs between turns, by the checksum of their prompt's whole chunks."""
        self._entries = 0

    def named(self, name: str, identity: Identity) -> str:
        """A name belongs to the first API key that uses it. Under any other key it is another program."""
        private = f"{name}~{identity.key_digest}"
        has_private = private in self._programs and not self._is_anothers(private, identity)
        return self.named(private, identity) if has_private or self._is_anothers(name, identity) else name

    def _is_anothers(self, program_id: str, identity: Identity) -> bool:
        program = self._programs.get(program_id)
        return program is not None and program.key_digest not in (None, identity.key_digest)

    def inferred(self, prompt: bytes, fingerprint: Fingerprint, identity: Identity) -> str:
        """The idle program with the longest prompt that this one continues, or else a new one."""
        for checksum in reversed(fingerprint.chain):
            if (waiting := self._waiting.get(checksum)) is None:
                continue
            best, best_size = None, 0
            for program_id in islice(reversed(waiting), _MAX_CANDIDATES):
                program = self._programs.get(program_id)
                if program is None or program.turns or program.key_digest != identity.key_digest:
                    continue
                earlier = program.prompt
                # An equal prompt is as likely another agent's start as a retry, and a new program is the safer guess.
                if (
                    isinstance(earlier, Fingerprint)
                    and best_size < earlier.size_bytes < len(prompt)
                    and fingerprint.prefix_digest(prompt, earlier.size_bytes) == earlier.digest
                ):
                    best, best_size = program_id, earlier.size_bytes
            if best is not None:
                del waiting[best]
                return best
        return _INFERRED + secrets.token_hex(6)

    def await_continuation(self, program: Program) -> None:
        self._file(program)
        # Entries of programs that have ended are swept out in bulk.
        if self._entries > 2 * len(self._programs) + 64:
            self._waiting, self._entries = {}, 0
            for tracked in self._programs.values():
                self._file(tracked)

    def _file(self, program: Program) -> None:
        if program.id.startswith(_INFERRED) and isinstance(program.prompt, Fingerprint):
            self._waiting.setdefault(program.prompt.chain[-1], {})[program.id] = None
            self._entries += 1
