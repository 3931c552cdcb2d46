"""Appends served turns to a trace file. A thread does the work, and a turn is lost sooner than waited for."""

import hashlib
import os
import queue
import secrets
import threading
import time
from pathlib import Path
from typing import Protocol, Self

import msgspec
import structlog

from aginfer.errors import DeploymentError
from aginfer.private import make_private, private_opener
from aginfer.proxy.fingerprint import Fingerprint
from aginfer.proxy.reply import Reply
from aginfer.recording import LINE_START, VERSION, Line, starts_as_recorded
from aginfer.scheduler.programs import Turn

log = structlog.get_logger()
_MAX_WAITING = 4096
_LAST_WRITES_S = 1.0
_SALT_BYTES = 32
_LONGEST_LINE_BYTES = 1 << 20


class RecordMeter(Protocol):
    def count_recorded(self, outcome: str) -> None: ...


class Recorder:
    def __init__(self, path: Path, metrics: RecordMeter) -> None:
        self._path = path
        self._count = metrics.count_recorded
        self._waiting: queue.SimpleQueue[tuple[Line, Fingerprint] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._is_failing = False
        self._salt = secrets.token_bytes(_SALT_BYTES)

    def __enter__(self) -> Self:
        try:
            _check(self._path)
            make_private(self._path)
            self._salt = _kept_salt(self._path.with_name(f"{self._path.name}.salt"), self._salt)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
            raise DeploymentError(f"--record cannot write {error.filename}: {error.strerror}") from None
        except OSError as error:
            # A restart on a full disk must still serve.
            self._note_failure(error)
        self._writer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.put(None)
        self._writer.join(_LAST_WRITES_S)

    def add(self, turn: Turn, reply: Reply) -> None:
        if self._waiting.qsize() >= _MAX_WAITING or not isinstance(turn.prompt, Fingerprint):
            self._count("lost")
            return
        program, duration_s = turn.program, time.monotonic() - turn.arrived_at
        line = Line(
            aginfer_trace=VERSION,
            program=self._salted(program.id.encode(), 8),
            parent=program.parent and self._salted(program.parent.encode(), 8),
            sent_at_s=round(time.time() - duration_s, 3),
            held_s=round((turn.admitted_at or turn.arrived_at) - turn.arrived_at, 3),
            duration_s=round(duration_s, 3),
            prompt_bytes=turn.prompt.size_bytes,
            prompt_tokens=reply.prompt_tokens or turn.prompt_tokens,
            output_tokens=reply.output_tokens or reply.events,
            cached_tokens=reply.cached_tokens,
            estimated=reply.prompt_tokens is None,
            stop=reply.stop,
            tool=reply.tool or None,
            blocks=[],
        )
        self._waiting.put((line, turn.prompt))

    def _write_all(self) -> None:
        for line, prompt in iter(self._waiting.get, None):
            # A checksum has only 32 bits, so an id takes in the one before it too.
            line.blocks = [self._salted(prompt.chain[at : at + 2].tobytes(), 6) for at in range(len(prompt.chain) - 1)]
            try:
                _append(self._path, msgspec.json.encode(line))
            except OSError as error:
                self._count("lost")
                self._note_failure(error)
            else:
                self._count("written")
                self._is_failing = False

    def _salted(self, data: bytes, size: int) -> str:
        return hashlib.blake2s(self._salt + data, digest_size=size).hexdigest()

    def _note_failure(self, error: OSError) -> None:
        if not self._is_failing:
            log.error("recording_failed", path=str(self._path), error=error.strerror)
        self._is_failing = True


def _check(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise DeploymentError(f"--record needs a regular file, and {path} is not one")
    with open(path, "a+b", opener=private_opener) as file:
        file.seek(0)
        first, second = (file.readline(_LONGEST_LINE_BYTES).decode("latin-1") for _ in range(2))
    # Other files too can begin with a line that is blank, or only a brace.
    if not (first.startswith(LINE_START) or (starts_as_recorded(first) and starts_as_recorded(second))):
        raise DeploymentError(f"--record will not append to {path}, which is not a recording. Name another file.")


def _kept_salt(path: Path, fresh: bytes) -> bytes:
    """Ids must mean the same after a restart, and whoever is given the recording must not be able to make them."""
    with open(path, "a+b", opener=private_opener) as file:
        file.seek(0)
        kept = file.read(_SALT_BYTES)
        file.write(fresh[len(kept) :])
    make_private(path)
    return kept + fresh[len(kept) :]


def _append(path: Path, line: bytes) -> None:
    """Opened each time, so that the file may be moved away. A line that a crash or a full disk cut is ended first."""
    with open(path, "a+b", opener=private_opener) as file:
        size = file.tell()
        is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write((b"\n" if is_cut else b"") + line + b"\n")
