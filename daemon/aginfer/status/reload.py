"""Reads the classes file again when it changes, or on SIGHUP, and reports a file that cannot be used."""

import asyncio
import contextlib
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from aginfer.classes_file import Classes, read_classes
from aginfer.errors import DeploymentError

log = structlog.get_logger()

_Version = tuple[int | None, ...]


def _version_of(path: Path) -> _Version:
    """It follows links, since Kubernetes updates a ConfigMap by turning one to a new folder."""
    try:
        status = path.stat()
    except OSError as error:
        return (error.errno,)
    if not stat.S_ISREG(status.st_mode):
        # A pipe gives its text once, whatever its times say later.
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


class ClassesReloader(Collector):
    """The classes in force are those of the latest good file. It polls, which works on any file system."""

    def __init__(self, path: Path | None, apply: Callable[[Classes], None], interval_s: float = 1.0) -> None:
        """Applies the file as it is now, or raises DeploymentError."""
        self._path = path
        self._apply = apply
        self._interval_s = interval_s
        self._asked = asyncio.Event()
        self._version_read = self._version_seen = _version_of(path) if path else ()
        self.fault: str | None = None
        """Where the file is at fault, while the classes in force are older than it."""
        if path:
            apply(read_classes(path))

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), self._interval_s if self._path else None)
            await self.check()

    async def check(self) -> None:
        is_asked = self._asked.is_set()
        self._asked.clear()
        if self._path is None:
            log.info("nothing_to_reload", hint="SIGHUP reads the file of --classes again, and none was given")
            return
        previous, self._version_seen = self._version_seen, await asyncio.to_thread(_version_of, self._path)
        # Half of a file can be valid, and would shut keys out. So a change counts once it has stood for an interval.
        if is_asked or self._version_read != self._version_seen == previous:
            await self._reload(self._path)

    async def _reload(self, path: Path) -> None:
        self._version_read = self._version_seen
        try:
            classes = await asyncio.to_thread(read_classes, path)
        except DeploymentError as error:
            log.error("classes_not_reloaded", error=error.message, hint="the old classes stay")
            # Anyone may read /health, and the cause may quote the file.
            place = error.message.partition(": ")[0]
            self.fault = f"{place}. The old classes stay, and `classes_not_reloaded` in the log has the cause."
            return
        if await asyncio.to_thread(_version_of, path) == self._version_read:
            self._apply(classes)
            self.fault = None
            log.info("classes_reloaded", classes=list(classes.by_name))

    def collect(self) -> Iterator[Metric]:
        about = "1 while the classes file cannot be used, so that older classes are in force."
        yield GaugeMetricFamily("aginfer_classes_reload_failed", about, self.fault is not None)
