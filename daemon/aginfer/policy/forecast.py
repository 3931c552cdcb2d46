"""The soonest that each turn in line can enter, by the GPU, the disk and the budget."""

from collections.abc import Iterable

from aginfer.policy.budget import SwapBudget
from aginfer.policy.capacity import Capacity
from aginfer.policy.needs import Need
from aginfer.programs.model import Turn


def forecast(line: Iterable[Need], capacity: Capacity, budget: SwapBudget, now: float) -> dict[Turn, float]:
    expected_at = {}
    gpu_s, disk_s, spent_s, room_tokens = capacity.backlog_s, capacity.reads_s, 0.0, capacity.room_tokens
    write_token_s = capacity.rank.disk_write_token_s if capacity.disk_keeps else 0.0
    for need in line:
        room_tokens -= need.missing_tokens
        price_s = need.price_s(fits=room_tokens >= 0 or capacity.disk_keeps)
        disk_s += need.read_s + (need.missing_tokens * write_token_s if room_tokens < 0 else 0.0)
        expected_at[need.turn] = now + max(gpu_s, disk_s, budget.wait_s(spent_s) if price_s else 0.0)
        gpu_s, spent_s = gpu_s + need.prefill_s, spent_s + price_s
    return expected_at
