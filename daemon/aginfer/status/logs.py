"""Logs go to stderr: coloured on a terminal, and otherwise as a JSON object a line."""

import contextlib
import logging
import sys

import structlog
from structlog.typing import Processor


class _Printer(structlog.PrintLogger):
    """A log that cannot be written, as on a full disk, must not fail whatever it reports on."""

    def msg(self, message: str) -> None:
        with contextlib.suppress(OSError):
            super().msg(message)

    debug = info = warning = error = critical = msg


def configure_logging(level: str) -> None:
    stamp: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper(fmt="iso")]
    render: list[Processor] = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    if sys.stderr.isatty():
        # The default traceback shows local variables, and with them prompts and keys.
        render = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    structlog.configure(
        processors=[*stamp, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Printer(sys.stderr),
    )
    handler = logging.StreamHandler()
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=[strip, *render], foreign_pre_chain=stamp))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
