"""One simulated load on one scheduler, made small enough to take under a second.

Three things keep it short. The cache starts warm. The daemon looks at the engine less often. And a load of more than
MOST_AGENTS runs as a slice: that many agents, with their share of the memory and of the GPU's time.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.workload import Workload
from aginfer.lab.plan.demand import MOST_AGENTS, Demand
from aginfer.lab.simulator.agents import Agents, Clients
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.daemon import Lever
from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.request import BlockPrompt
from aginfer.lab.simulator.run import POLICIES, Setup, front_for
from aginfer.scheduler.costs import SHORTEST_S, Costs
from aginfer.scheduler.settings import READ_INTERVAL_S, PolicySettings

GRACE = 1.25
"""A wait is late after this many targets. The daemon paces its line to the target, and a prefill comes after."""

# A run is measured in rounds. A round is the target wait, or two mean pauses if that is longer.
_READS_A_ROUND = 16
_LEAST_READS_A_TARGET = 4
_WARMUP_ROUNDS = 2
_MOST_WARMUP_ROUNDS = 8
_LEAST_ROUNDS = 4
_MOST_ROUNDS = 12
_MOST_STRETCH = 2
"""A few agents make few turns, and cost little to simulate, so they get up to this many times the rounds."""
_WARMUP_TURNS = 300
_ENOUGH_TURNS = 900
_MOST_TURNS = 1200

_SHARED_COSTS = (
    *("prefill_base_s", "prefill_token_s", "prefill_square_s", "prefill_context_s", "tokenize_token_s"),
    *("decode_context_s", "copy_token_s", "disk_read_token_s", "disk_write_token_s"),
)
"""Those that agents pay in turn. A batch pays the fixed cost of a decode step together, so a slice has it whole."""


@dataclass(frozen=True)
class Arm:
    policy: str
    hardware: Hardware
    levers_off: tuple[Lever, ...] = ()
    stalled_groups: float = 1.0
    """How many times over the costs count a prefill. The turn that it is for waits through it only once."""


@dataclass(frozen=True)
class Trial:
    agents: int
    late_share: float
    """Of all agents' time, what they spent waiting when already late."""
    rebuild_share: float
    """Of the GPU's time, what went to computing KV that it had computed before."""
    wait_max_s: float
    is_wait_unfinished: bool
    """Whether the longest wait was still going on when the run ended."""
    output_tokens_per_s: float
    agent_tokens_per_s: float
    """The output, over the time that agents spent in turns, waits included."""
    turn_s: float
    """From a request to its last token, on average."""
    disk_gb_per_day: float


def run_trial(arm: Arm, demand: Demand, agents: int, target_wait_s: float) -> Trial:
    simulated = min(agents, MOST_AGENTS)
    slices, round_s = agents / simulated, max(target_wait_s, 2 * demand.gap_s)
    # All runs this many times faster but the daemon's timers, so fewer of them fire.
    speed = min(round_s / _READS_A_ROUND, target_wait_s / _LEAST_READS_A_TARGET) / READ_INTERVAL_S
    hardware = _quickened(_slice(arm.hardware, slices, demand.peak_tokens), speed)
    round_s, target_s, ramp_s = round_s / speed, target_wait_s / speed, 2 * demand.gap_s / speed
    workload = demand.workload.redrawn(simulated, demand.workload.settings.seed)
    workload.settings = replace(workload.settings, time_divisor=workload.settings.time_divisor * speed, ramp_s=ramp_s)
    setup = Setup(hardware=hardware, policy_settings=PolicySettings(target_s), levers_off=arm.levers_off)

    clock = Clock()
    engine = Engine(clock, hardware, POLICIES[arm.policy])
    _warm(engine, workload)
    records = Agents(clock, front_for(arm.policy, clock, engine, setup), workload, Clients(reveal_stops=True)).records

    def run(end_s: float, turns: int) -> None:
        while clock.now < end_s and len(records) < turns:
            clock.run_until(clock.now + 1 / speed)

    clock.run_until(ramp_s)
    run(_WARMUP_ROUNDS * round_s, len(records) + _WARMUP_TURNS)
    # A daemon at the gated level takes each agent's first turn to be cold, whatever `_warm` has cached.
    firsts = [each for each in records if arm.policy == "gated" and not each.reusable_tokens]
    while clock.now < _MOST_WARMUP_ROUNDS * round_s and any(each.first_token_s is None for each in firsts):
        clock.run_until(clock.now + 1 / speed)
    start_s, turns_before, bytes_before = clock.now, len(records), engine.disk.written_bytes
    run(start_s + _LEAST_ROUNDS * round_s, turns_before + _MOST_TURNS)
    run(start_s + _MOST_ROUNDS * round_s * min(_MOST_STRETCH, MOST_AGENTS / simulated), turns_before + _ENOUGH_TURNS)

    window_s, costs, sharers = clock.now - start_s, hardware.idle_costs, slices * arm.stalled_groups
    # A run that its many turns cut short must still show a turn that starves.
    late_after_s = min(GRACE * target_s, window_s / 2)
    waits = [(each.sent_s, _served_s(each, costs, sharers, clock.now)) for each in records]
    late_s = sum(max(0.0, served_s - max(start_s, sent_s + late_after_s)) for sent_s, served_s in waits)
    longest = max(((served_s - sent_s, served_s) for sent_s, served_s in waits if served_s > start_s), default=(0, 0))
    finished = [each for each in records if (each.done_s or 0.0) > start_s]
    output_tokens = sum(each.output_tokens for each in finished)
    in_turns_s = sum(max(0.0, (each.done_s or clock.now) - max(start_s, each.sent_s)) for each in records)
    in_turns_s -= sum(_others_s(each, costs, sharers) for each in finished if each.sent_s > start_s)
    in_turns_s = max(in_turns_s * speed, SHORTEST_S)
    rebuild_s = sum(_rebuild_s(each, costs) for each in records if (each.first_token_s or 0.0) > start_s)
    to_rate = slices / (window_s * speed)
    return Trial(
        agents,
        late_share=late_s / (simulated * window_s),
        rebuild_share=rebuild_s / window_s,
        wait_max_s=speed * longest[0],
        is_wait_unfinished=longest[1] == clock.now,
        output_tokens_per_s=output_tokens * to_rate,
        agent_tokens_per_s=output_tokens / in_turns_s,
        turn_s=in_turns_s / max(1, len(finished)),
        disk_gb_per_day=(engine.disk.written_bytes - bytes_before) / 1e9 * 86_400 * to_rate,
    )


def _slice(hardware: Hardware, slices: float, peak_tokens: int) -> Hardware:
    """HBM must still hold the longest turn. What that adds comes out of DRAM, and may not make decoding cheaper."""
    share_tokens = hardware.hbm_tokens / slices
    hbm_tokens = max(share_tokens, peak_tokens)
    return replace(
        hardware,
        hbm_tokens=round(hbm_tokens),
        dram_tokens=max(1, round(hardware.dram_tokens / slices - (hbm_tokens - share_tokens))),
        disk_tokens=round(hardware.disk_tokens / slices),
        disk_write_gb_per_day=hardware.disk_write_gb_per_day and hardware.disk_write_gb_per_day / slices,
        decode_base_s=hardware.decode_base_s * hbm_tokens / share_tokens,
        **{name: getattr(hardware, name) * slices for name in _SHARED_COSTS},
    )


def _quickened(hardware: Hardware, speed: float) -> Hardware:
    names = *_SHARED_COSTS, "decode_base_s", "control_delay_s"
    wear = hardware.disk_write_gb_per_day and hardware.disk_write_gb_per_day * speed
    return replace(hardware, disk_write_gb_per_day=wear, **{name: getattr(hardware, name) / speed for name in names})


def _warm(engine: Engine, workload: Workload) -> None:
    """Leaves the tiers as if each agent's first prompt had been served. The daemon adopts them, as after a restart."""
    cache = engine.cache
    for slot in workload.slots():
        instance = next(slot.instances)
        turn = next(instance.turns())
        tip = cache.tree.insert(BlockPrompt(turn.blocks, instance.block_tokens, turn.prompt_tokens), instance.id)
        engine.plugin.claim(instance.id, tip)
        cache.lock(tip, 0)
        cache.fill(tip, tip.end)
        cache.loading.clear()
        cache.unlock(tip, 0)
        for node in tip.path() if engine.disk.capacity_tokens else ():
            engine.disk.back_up(node, node.cached)


def _served_s(record: TurnRecord, costs: Costs, sharers: float, end_s: float) -> float:
    """When its first token came, or the run ended."""
    return end_s if record.first_token_s is None else record.first_token_s - _others_s(record, costs, sharers)


def _others_s(record: TurnRecord, costs: Costs, sharers: float) -> float:
    """The part of a turn's own prefill that stands for those of other slices and groups, and is no wait of its own."""
    prefill_s = costs.first_token_s(record.prompt_tokens, record.cached_tokens or 0)
    return min(prefill_s * (1 - 1 / sharers), (record.first_token_s or record.sent_s) - record.sent_s)


def _rebuild_s(record: TurnRecord, costs: Costs) -> float:
    """An agent that joined in mid-program has sent nothing before, but `_warm` had cached its prompt."""
    tokens = record.prompt_tokens
    reusable_tokens = record.reusable_tokens or (tokens if record.turn else 0)
    return costs.compute_s(record.cached_tokens or 0, reusable_tokens)
