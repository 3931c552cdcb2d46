"""One simulated run of one policy."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from msgspec import structs

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.result import Summary
from aginfer.lab.bench.score import score_run
from aginfer.lab.bench.settings import Window
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.agents import Agents, Clients
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.daemon import Daemon, Gated, Lever, Oracle, OracleTracker
from aginfer.lab.simulator.engine import Engine, EngineFlags
from aginfer.lab.simulator.fronts import Front, MoriStyle, ThunderStyle
from aginfer.lab.simulator.gateway import Fleet, Gateway, Stay
from aginfer.lab.simulator.hardware import Hardware
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shadow import CacheSize
from aginfer.scheduler.tracker import Tracker

_PATCHED = EngineFlags(paced=True)
POLICIES = {
    "aginfer": _PATCHED,
    "gated": EngineFlags(),
    "stock": EngineFlags(write_back=False),
    "write-back": EngineFlags(),
    "tuned-stock": EngineFlags(order="shortest-prefill-first"),
    "aged-stock": EngineFlags(order="shortest-prefill-first"),
    "hrrn": EngineFlags(order="hrrn"),
    "thunder-style": EngineFlags(),
    "mori-style": EngineFlags(),
    "oracle": _PATCHED,
    "unlimited": EngineFlags(never_evicts=True),
}
_IDLE_EXPIRY_S = 3600.0
_MAX_PROGRAMS = 10_000
_MORI_FILL = 0.9
_DONE_CHECK_S = 10.0


@dataclass(frozen=True, kw_only=True)
class Setup:
    hardware: Hardware = field(default_factory=Hardware)
    policy_settings: PolicySettings = field(default_factory=PolicySettings)
    levers_off: tuple[Lever, ...] = ()
    clients: Clients = field(default_factory=Clients)
    aging_factor: float = 0.15
    fleet: Fleet = field(default_factory=Fleet)


@dataclass(frozen=True)
class Replay:
    records: list[TurnRecord]
    written_bytes: float
    """To a replica's disk within the window, on average."""
    stays: list[Stay]
    """Empty with one replica, which has no gateway."""


def run(policy: str, workload: Workload, setup: Setup) -> Summary:
    return summarise(replay_fleet(policy, workload, setup), workload, setup)


def summarise(replayed: Replay, workload: Workload, setup: Setup) -> Summary:
    records, written_bytes, window = replayed.records, replayed.written_bytes, workload.settings.window
    ends_s = [record.done_s for record in records if record.done_s is not None]
    # As in the benchmark, a trace that runs out ends the window with its last reply.
    if (
        workload.open_loop
        and len(ends_s) == len(workload.programs)
        and window.start_s < max(ends_s) < window.end_s < math.inf
    ):
        window = Window(window.start_s, max(ends_s))
    summary = score_run(records, workload.settings, window, setup.hardware.idle_costs)
    written_gb_per_day = written_bytes / 1e9 / summary.window_s * 86_400
    return structs.replace(summary, disk_written_gb_per_day=written_gb_per_day if setup.hardware.disk_tokens else None)


def replay(policy: str, workload: Workload, setup: Setup) -> list[TurnRecord]:
    return replay_fleet(policy, workload, setup).records


def replay_fleet(policy: str, workload: Workload, setup: Setup) -> Replay:
    clock, flags = Clock(), POLICIES[policy]
    if policy == "aged-stock":
        flags = replace(flags, aging_factor=setup.aging_factor)
    if "pacing" in setup.levers_off:
        flags = replace(flags, paced=False)
    engines, window = (
        [Engine(clock, setup.hardware, flags) for _ in range(setup.fleet.replicas)],
        workload.settings.window,
    )
    fronts = [front_for(policy, clock, engine, setup) for engine in engines]
    gateway = Gateway(clock, setup.fleet, fronts, workload.settings.seed) if len(fronts) > 1 else None
    agents = Agents(clock, gateway or fronts[0], workload, setup.clients)
    clock.run_until(window.start_s)
    before_bytes = fmean(engine.disk.written_bytes for engine in engines)
    while clock.now < window.end_s and not agents.are_done:
        clock.run_until(min(window.end_s, clock.next_event_at + _DONE_CHECK_S))
    written_bytes = fmean(engine.disk.written_bytes for engine in engines) - before_bytes
    return Replay(agents.records, written_bytes, gateway.stays if gateway else [])


def front_for(policy: str, clock: Clock, engine: Engine, setup: Setup) -> Front:
    front = _front(policy, clock, engine, setup)
    if isinstance(front, Daemon):
        front.loop.set_classes(setup.clients.classes.values())
    return front


def _front(policy: str, clock: Clock, engine: Engine, setup: Setup) -> Front:
    # A daemon changes its settings, so each has a copy.
    hardware, settings = setup.hardware, replace(setup.policy_settings)
    limits, rest = (_IDLE_EXPIRY_S, _MAX_PROGRAMS, settings.target_wait_s), (hardware.control_delay_s, setup.levers_off)
    match policy:
        case "aginfer":
            return Daemon(clock, engine, Policy(settings, Tracker(*limits)), *rest)
        case "gated":
            size = CacheSize(hardware.hbm_tokens, hardware.dram_tokens)
            return Gated(clock, engine, Policy(settings, Tracker(*limits)), size)
        case "oracle":
            return Oracle(clock, engine, Policy(settings, OracleTracker(*limits)), *rest)
        case "thunder-style":
            return ThunderStyle(clock, engine, hardware.hbm_tokens)
        case "mori-style":
            return MoriStyle(clock, engine, (hardware.hbm_tokens + hardware.dram_tokens) * _MORI_FILL)
        case _:
            return Front(engine)
