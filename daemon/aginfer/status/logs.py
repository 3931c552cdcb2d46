"""Logs go to stderr: coloured on a terminal, and otherwise as a JSON object a line.

A log that cannot be written, as on a full disk, must not fail whatever it reports on. Nor may one that is slow to be
read hold up the relay.
"""

import contextlib
import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

import msgspec
import structlog
from structlog.typing import Processor

from aginfer.proxy.journal import Entry, TurnRecord

log = structlog.get_logger()
_MOST_WAITING_TURNS = 8192
_MOST_WAITING = _MOST_WAITING_TURNS + 1024
"""So a backlog of turns leaves room for the lines that say what is wrong."""
_GATHER_S = 0.1
_LAST_WRITES_S = 1.0


class LineWriter:
    """A thread writes the lines, and one is lost sooner than waited for."""

    def __init__(self, descriptor: int, count_lost: Callable[[int], None]) -> None:
        self._descriptor = descriptor
        self._count_lost = count_lost
        self._waiting: deque[bytes] = deque()
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, line: bytes, *, is_routine: bool) -> None:
        """Routine lines are gathered, since waking the thread for each would cost more than making it."""
        if len(self._waiting) >= (_MOST_WAITING_TURNS if is_routine else _MOST_WAITING):
            self._count_lost(1)
            return
        self._waiting.append(line)
        if not is_routine:
            self._wake.set()

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join(_LAST_WRITES_S)

    def _run(self) -> None:
        while self._waiting or not self._is_closing:
            self._wake.wait(_GATHER_S)
            self._wake.clear()
            while self._waiting:
                self._write(self._take())

    def _take(self) -> bytes:
        """No more than a pipe takes whole, so that lines are not mixed with those of an engine that shares it."""
        lines = self._waiting.popleft()
        while self._waiting and len(lines) + len(self._waiting[0]) <= select.PIPE_BUF:
            lines += self._waiting.popleft()
        return lines

    def _write(self, lines: bytes) -> None:
        try:
            while lines:
                lines = lines[os.write(self._descriptor, lines) :]
        except OSError:
            self._count_lost(lines.count(b"\n"))


class _Stderr:
    """A file for structlog and for `logging`. Each gives it a whole line at a time."""

    def __init__(self) -> None:
        self.writer: LineWriter | None = None
        self.is_terminal = self.takes_turns = False

    def write(self, line: str) -> None:
        if writer := self.writer:
            writer.put(line.encode(errors="backslashreplace"), is_routine=False)
            return
        with contextlib.suppress(OSError):
            print(line, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


_stderr = _Stderr()


def configure_logging(level: str) -> None:
    _stderr.is_terminal, _stderr.takes_turns = sys.stderr.isatty(), level in ("debug", "info")
    stamp: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper(fmt="iso")]
    render: list[Processor] = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    if _stderr.is_terminal:
        # The default traceback shows local variables, and with them prompts and keys.
        render = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    structlog.configure(
        processors=[*stamp, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(_stderr),  # type: ignore[arg-type]
    )
    handler = logging.StreamHandler(_stderr)
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=[strip, *render], foreign_pre_chain=stamp))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])


@contextlib.contextmanager
def logging_in_background(count_lost: Callable[[int], None]) -> Iterator[None]:
    with contextlib.closing(LineWriter(sys.stderr.fileno(), count_lost)) as _stderr.writer:
        try:
            yield
        finally:
            _stderr.writer = None


def log_turn(record: TurnRecord, _: Entry) -> None:
    """There is a line for every turn, so it skips structlog unless a person is reading."""
    if _stderr.is_terminal:
        fields = msgspec.to_builtins(record)
        log.info(**{name: value for name, value in fields.items() if value not in (None, {})})
    elif _stderr.takes_turns and _stderr.writer:
        _stderr.writer.put(msgspec.json.encode(record) + b"\n", is_routine=True)
