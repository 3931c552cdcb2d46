"""`aginfer serve`: runs the engine and the daemon, restarts a dead one, and leaves neither behind."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

import httpx
import psutil
import structlog

from aginfer.protocol import EXIT_CONFIG

log = structlog.get_logger()

_FIRST_BACK_OFF_S = 0.5
_LONGEST_BACK_OFF_S = 30.0
_STEADY_AFTER_S = 60.0
_LONGEST_EXIT_S = 120.0


@dataclass(frozen=True)
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    probe_url: str
    """Answers 200 once the child has started."""
    grace_s: float
    reload: asyncio.Event = field(default_factory=asyncio.Event)
    """Setting it sends the child SIGHUP, once the child has started."""


async def supervise(engine: Child, daemon: Child, url: str, summary: Callable[[], Awaitable[str]]) -> int:
    """Returns 0 after a signal, or the status of a child that is not worth restarting."""
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, daemon.reload.set)
    # In this order, so that the daemon drains while its engine still serves.
    keepers = [asyncio.create_task(_keep(child)) for child in (daemon, engine)]
    announcement = asyncio.create_task(_announce(url, summary))
    done, _ = await asyncio.wait([asyncio.create_task(signalled.wait()), *keepers], return_when=asyncio.FIRST_COMPLETED)
    for task in (announcement, *keepers):
        task.cancel()
        await asyncio.wait([task])
    return 0 if signalled.is_set() else done.pop().result()


async def _announce(url: str, summary: Callable[[], Awaitable[str]]) -> None:
    await _until_up(f"{url}/ready")
    log.info("serving", url=url)
    with contextlib.suppress(httpx.HTTPError, OSError):
        print(await summary(), flush=True)


async def _keep(child: Child) -> int:
    ever_started, back_off_s = False, _FIRST_BACK_OFF_S
    while True:
        launched_at = time.monotonic()
        status, started = await _run(child)
        ever_started |= started
        if status == EXIT_CONFIG or not ever_started:
            log.error(f"{child.name}_cannot_start", status=status, hint="its own error is above")
            return status if status > 0 else 1
        if time.monotonic() - launched_at > _STEADY_AFTER_S and started:
            back_off_s = _FIRST_BACK_OFF_S
        log.warning(f"{child.name}_exited", status=status, restart_in_s=back_off_s)
        await asyncio.sleep(back_off_s)
        back_off_s = min(back_off_s * 2, _LONGEST_BACK_OFF_S)


async def _run(child: Child) -> tuple[int, bool]:
    async with _doomed_group() as group:
        process = await asyncio.create_subprocess_exec(
            *child.command, env=child.env, stdin=subprocess.DEVNULL, process_group=group
        )
        log.info(f"{child.name}_launched", pid=process.pid)
        probe = asyncio.create_task(_until_started(child))
        reloading = asyncio.create_task(_pass_on_reloads(child, process, probe))
        try:
            return await process.wait(), probe.done()
        finally:
            probe.cancel()
            reloading.cancel()
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), child.grace_s)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
            await process.wait()
            # A killed scheduler keeps its GPU memory until its pools are unpinned, and a new one sizes itself by that.
            deadline = time.monotonic() + _LONGEST_EXIT_S
            while any(_is_alive_in(group, each) for each in psutil.process_iter()) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)


def _is_alive_in(group: int, process: psutil.Process) -> bool:
    """A process looks like a zombie as soon as its first thread has ended."""
    with contextlib.suppress(OSError, psutil.Error):
        return os.getpgid(process.pid) == group and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


async def _pass_on_reloads(child: Child, process: asyncio.subprocess.Process, started: asyncio.Task[None]) -> None:
    # Until it has started, the signal would kill it.
    await started
    while await child.reload.wait():
        child.reload.clear()
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(signal.SIGHUP)


@contextlib.asynccontextmanager
async def _doomed_group() -> AsyncIterator[int]:
    """A process group that cannot outlive this process: its leader kills it when a pipe from here closes.

    A parent-death signal would miss grandchildren, and SGLang's ask for their own only after their slow imports.
    """
    script = "trap '' HUP INT TERM QUIT; read -r _; kill -KILL 0"
    leader = await asyncio.create_subprocess_exec("/bin/sh", "-c", script, stdin=subprocess.PIPE, process_group=0)
    try:
        yield leader.pid
    finally:
        await leader.communicate(b"\n")


async def _until_started(child: Child) -> None:
    await _until_up(child.probe_url)
    log.info(f"{child.name}_is_up")


async def _until_up(url: str) -> None:
    async with httpx.AsyncClient(trust_env=False) as client:
        while True:
            with contextlib.suppress(httpx.HTTPError):
                if (await client.get(url)).is_success:
                    return
            await asyncio.sleep(0.2)
