"""How near a data-parallel rank is to what it can carry within the target wait."""

from dataclasses import dataclass

from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.gate import Gate
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.view import memory_tokens


@dataclass(frozen=True, slots=True)
class Load:
    ratio: float = 0.0
    """Demand over what can be carried. It grows in step with the number of agents."""
    expected_wait_s: float = 0.0
    """For a cold turn that joined the line now."""


def load_of(gate: Gate, costs: CostModel, settings: PolicySettings, now: float) -> Load:
    capacity, line, target_s = gate.capacity, gate.cold.values(), settings.target_wait_s
    rank = capacity.rank
    memory = settings.fill * memory_tokens(rank)
    sizes = [need.turn.prompt_tokens for need in line] or [turn.prompt_tokens for turn in capacity.turns]
    # Memory carries the working set, and swaps carry as much more as they can bring in within the target.
    swap_token_s = costs.rebuild_token_s(sum(size * size for size in sizes) // max(1, sum(sizes))) / settings.swap_share
    if capacity.disk_keeps:
        swap_token_s = rank.disk_read_token_s + rank.disk_write_token_s or swap_token_s
    carried_tokens = memory + (target_s / swap_token_s if swap_token_s else 0.0)
    demand_tokens = memory - capacity.room_tokens + sum(need.missing_tokens for need in line)
    # Where windows or states are the limit, a context counts as its part of their pool.
    if rank.max_contexts:
        demand_tokens = max(demand_tokens, capacity.contexts * memory_tokens(rank) / rank.max_contexts)
    # The GPU may be the limit with memory to spare.
    queued_s = max((now - turn.queued_at for turn in gate.warm if gate.obstacle(turn) == "engine_full"), default=0.0)
    backlog_s = max(queued_s, capacity.backlog_s + sum(need.prefill_s for need in line))

    wait_s = max([now, *gate.expected_at.values()]) - now
    if line and not capacity.fits(next(reversed(line))):
        wait_s = max(wait_s, target_s)
    if settings.max_wait_s is not None:
        wait_s = min(wait_s, settings.max_wait_s)
    return Load(max(demand_tokens / carried_tokens, backlog_s / target_s), wait_s)
