"""The soonest that each turn in line can enter, by the GPU, the disk and the budget."""

from collections.abc import Iterable
from copy import copy

from aginfer.scheduler.budget import Outlook, SwapBudget
from aginfer.scheduler.capacity import Capacity
from aginfer.scheduler.model import Turn
from aginfer.scheduler.needs import Need


def forecast(
    line: Iterable[Need], capacity: Capacity, budget: SwapBudget, now: float
) -> tuple[dict[Turn, float], Outlook]:
    expected_at = {}
    gpu_s, disk_s, spent_s, left = capacity.backlog_s, capacity.reads_s, 0.0, copy(capacity)
    write_token_s = capacity.rank.disk_write_token_s if capacity.disk_keeps else 0.0
    for need in line:
        fits = left.fits(need)
        left.take_room(need)
        price_s = need.price_s(fits=fits or capacity.disk_keeps)
        disk_s += need.read_s + (0.0 if fits else need.missing_tokens * write_token_s)
        expected_at[need.turn] = now + max(gpu_s, disk_s, budget.wait_s(spent_s) if price_s else 0.0)
        gpu_s, spent_s = gpu_s + need.prefill_s, spent_s + price_s
    longest_wait_s = max((at - turn.queued_at for turn, at in expected_at.items()), default=0.0)
    return expected_at, Outlook(longest_wait_s, spent_s)
