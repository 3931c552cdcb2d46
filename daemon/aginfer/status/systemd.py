"""What a `Type=notify` unit is told. Import this only where NOTIFY_SOCKET is set."""

import asyncio
import socket

import structlog
from systemd_watchdog.systemd_watchdog import WatchDog

log = structlog.get_logger()

_LONGEST_GAP_S = 5.0


class _Notifier(WatchDog):
    def stopping(self) -> None:
        self._send("STOPPING=1\n")

    def _send(self, msg: str) -> None:
        try:
            super()._send(msg)
        except OSError as error:
            log.warning("systemd_not_notified", error=str(error))


async def notify_systemd(stopping: asyncio.Event) -> None:
    """It runs on the event loop, so a blocked loop starves the watchdog. A dead engine does not."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
        notifier = _Notifier(channel)
        notifier.ready()
        feeding = asyncio.create_task(_feed(notifier))
        try:
            await stopping.wait()
            notifier.stopping()
            await feeding
        finally:
            feeding.cancel()


async def _feed(notifier: _Notifier) -> None:
    while True:
        notifier.notify()
        await asyncio.sleep(min(notifier.timeout_td.total_seconds() / 3, _LONGEST_GAP_S))
