"""Puts the daemon together, runs it, and ends it. It stores nothing, so any exit is safe."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
from collections.abc import Iterable, Iterator
from functools import partial

import structlog
import uvicorn
from starlette.routing import Route

from aginfer.cli.launch.host import listen
from aginfer.control_token import own_token
from aginfer.errors import DeploymentError
from aginfer.link.client import control_client
from aginfer.link.driver import Driver
from aginfer.link.queue import IntentQueue
from aginfer.link.reader import Source, StateReader
from aginfer.link.sender import Sender, log_summaries
from aginfer.link.sources import BestSource, StockSource
from aginfer.protocol import Thresholds
from aginfer.proxy.journal import Journal
from aginfer.proxy.records import Recorder
from aginfer.proxy.relay import Relay
from aginfer.proxy.routes import Proxy
from aginfer.proxy.server import App, ClientConnection
from aginfer.proxy.upstream import Upstream
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.tracker import Tracker
from aginfer.settings import Settings
from aginfer.status.dump import write_dump
from aginfer.status.fleet import Replica
from aginfer.status.health import Health
from aginfer.status.logs import log_turn, logging_in_background
from aginfer.status.metrics import Gauges, Metrics
from aginfer.status.page.notices import Status
from aginfer.status.page.routes import Feed, page_routes
from aginfer.status.reload import ClassesReloader
from aginfer.status.routes import ControlRoutes
from aginfer.status.sampler import Sampler
from aginfer.status.spans import Spans
from aginfer.status.turn_routes import TurnRoutes
from aginfer.status.usage import Usage

log = structlog.get_logger()

_FUSE_INTERVAL_S = 0.25
_FAULT_DRAIN_S = 2.0
_LAST_WORDS_S = 1.0
_STALL_S = 60
"""A client that takes none of its reply for this long is dropped, or its turn would stay open for ever."""
_KEEP_ALIVE_S = 75
"""The time to send a request's head. Clients keep an idle connection for less, so they are the ones to close."""
_ACCEPTS_AT_ONCE = 16
"""libuv accepts one connection a descriptor in each round of the loop, and with many streams a round is long."""


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon takes signals itself, since held requests must be answered before the drain can end."""
        yield


def _tune_memory() -> None:
    # Otherwise each full collection walks every imported module, while all the streams wait.
    gc.freeze()
    # glibc keeps freed memory up to twice the largest block that it has unmapped: see mallopt(3). Otherwise it returns
    # each large body's buffers to the kernel, and the next body faults them in again.
    bytes(16 << 20)


async def run_daemon(settings: Settings) -> int:
    """Returns the exit status, or raises DeploymentError."""
    async with contextlib.aclosing(Upstream(settings.engine_url)) as upstream:
        return await _Daemon(settings, upstream).run()


class _Daemon:
    def __init__(self, settings: Settings, upstream: Upstream) -> None:
        self._settings = settings
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: self._reloader.ask())
        try:
            thresholds = Thresholds(settings.theta_lo, settings.theta_hi, settings.theta_crit)
        except ValueError as error:
            raise DeploymentError(str(error)) from None
        self._client = control_client(settings)
        tracker = Tracker(settings.program_idle_s, settings.max_programs, settings.target_wait_s)
        policy = Policy(PolicySettings(settings.target_wait_s, settings.max_wait_s, thresholds), tracker)
        metrics = self._metrics = Metrics(policy.settings.target_s)
        self._queue = IntentQueue(settings.migrate_freshness_ms / 1000)
        self._sender = Sender(self._queue, self._client, metrics, lambda: self._reader.wake())
        self._driver = Driver(policy, self._queue, self._sender, metrics)
        self._loop = self._driver.loop
        self._reader: StateReader = StateReader(self._source(), self._client.base_url, metrics.count_read)
        self._health = Health(
            settings, self._loop, self._queue, self._sender, metrics.reuse, lambda: self._reloader.fault
        )
        self._loop.mode = settings.mode
        self._recorder = Recorder(settings.record, metrics) if settings.record else None
        self._spans, usage = Spans(), Usage()
        journal = Journal(self._loop, [self._spans.add, log_turn, usage.add])
        self._proxy = Proxy(settings, self._loop, Relay(upstream), metrics, journal, self._recorder)
        self._reloader: ClassesReloader = ClassesReloader(settings.classes, self._proxy.set_classes)
        metrics.registry.register(self._reloader)
        metrics.registry.register(Gauges(self._loop, self._queue, self._sender, metrics, self._classes))
        self._sampler = Sampler(self._loop, metrics)

        token, uploads = own_token(settings.token), self._proxy.uploads
        control = ControlRoutes(token, self._driver, self._reader, self._health, metrics, uploads, self._classes)
        status = Status(self._loop, self._reader, self._sender, metrics, lambda: self._reloader.fault)
        feed = Route("/aginfer/page", control.guard(Feed(self._loop, metrics, status, self._classes).serve))
        turns = TurnRoutes(self._loop, journal, usage, self._classes).routes(control.guard)
        self._replica = Replica(self._loop, self._health, self._proxy, self._client, settings.gateway_url, self._drain)
        config = uvicorn.Config(
            App(
                [
                    *self._proxy.routes(),
                    *self._replica.routes(control.guard),
                    *control.routes(),
                    *turns,
                    feed,
                    *page_routes(),
                ]
            ),
            http=ClientConnection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = _Server(config)
        self._stopping = asyncio.Event()
        self._must_exit = False
        self._status = 0

    def _classes(self) -> Iterable[TrafficClass]:
        return self._proxy.classes.values()

    def _on_contact(self) -> None:
        self._driver.on_contact()
        self._sampler.follow_engine()

    def _source(self) -> Source:
        stock = StockSource(self._client, self._loop.shadow, self._settings.cache_tokens)
        if self._settings.engine_kind != "stock":
            return BestSource(self._client, stock)
        self._loop.support = self._loop.shadow.support
        return stock

    async def run(self) -> int:
        listener = listen(self._settings.host, self._settings.port)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_S * 1000)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        _tune_memory()
        logs = logging_in_background(self._metrics.lost_log_lines.inc)
        with logs, self._spans, self._recorder or contextlib.nullcontext():
            await self._serve(listener)
        return self._status

    async def _serve(self, listener: socket.socket) -> None:
        log.info("daemon_started", host=self._settings.host, port=self._settings.port, mode=self._settings.mode)
        async with self._client:
            reading = self._reader.run(self._loop, self._on_contact, partial(self._sender.count_failure, "state"))
            jobs = [reading, self._driver.run(), self._sender.run(), self._fuse(), log_summaries(self._queue)]
            jobs += self._sampler.run(), self._reloader.run(), self._replica.run()
            if os.environ.get("NOTIFY_SOCKET"):
                from aginfer.status.systemd import notify_systemd

                jobs.append(notify_systemd(self._stopping))
            tasks = [asyncio.create_task(job) for job in jobs]
            for task in tasks:
                task.add_done_callback(self._on_task_done)
            await self._server.serve([listener, *(listener.dup() for _ in range(_ACCEPTS_AT_ONCE - 1))])
            if cut_off := self._server.server_state.tasks:
                await asyncio.wait(cut_off, timeout=_LAST_WORDS_S)
            # A supervisor would start another daemon, and send turns to an engine that is about to be stopped.
            while self._loop.view and not self._must_exit:
                await asyncio.sleep(_FUSE_INTERVAL_S)
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
        for result in results:
            if isinstance(result, DeploymentError):
                raise result

    async def _fuse(self) -> None:
        while not self._health.failure_is_sustained:
            await asyncio.sleep(_FUSE_INTERVAL_S)
        counters = self._health.report()
        log.critical("sglang_sustained_unreachable", **counters)
        write_dump(self._settings, counters, self._queue, self._sender)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        """No background task may end while the daemon serves."""
        if task.cancelled():
            return
        if (error := task.exception()) and not isinstance(error, DeploymentError):
            log.critical("background_task_crashed", exc_info=error)
        self._stop(is_fault=True)

    def _stop(self, *, is_fault: bool = False) -> None:
        self._must_exit = True
        self._drain(is_fault=is_fault)

    def _drain(self, *, is_fault: bool = False) -> None:
        """It goes unready at once and, unless it is at fault, listens until the gateway has noticed."""
        if self._stopping.is_set():
            return
        drain_s = min(_FAULT_DRAIN_S, self._settings.drain_s) if is_fault else self._settings.drain_s
        log.info("daemon_stopping", drain_s=drain_s)
        self._status = int(is_fault)
        self._stopping.set()
        self._proxy.holding.drain()
        self._server.config.timeout_graceful_shutdown = drain_s  # type: ignore[assignment]
        self._server.should_exit = is_fault
        self._closing = asyncio.create_task(self._close())

    async def _close(self) -> None:
        await self._proxy.gateway.until_it_has_noticed()
        self._server.should_exit = True
