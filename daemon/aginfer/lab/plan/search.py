"""The most agents that a replica carries: each load is a trial, and a few trials close in on the limit."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence

from aginfer.lab.plan.demand import Demand
from aginfer.lab.plan.trial import Arm, Trial, run_trial
from aginfer.scheduler.settings import PolicySettings

_LOAD_STEP = 1.07
_FIRST_STRIDE = 2


class Search:
    """All searches try loads from one series, so two arms that behave alike get the same answer."""

    def __init__(self, arm: Arm, demand: Demand, target_wait_s: float, most_agents: int) -> None:
        self._arm, self._demand, self._target_wait_s = arm, demand, target_wait_s
        self._loads = [1]
        while self._loads[-1] < most_agents:
            self._loads.append(min(most_agents, max(self._loads[-1] + 1, round(self._loads[-1] * _LOAD_STEP))))
        self._highest_carried, self._lowest_late = -1, len(self._loads)
        self._next = self._place(self._guess())
        self._stride = _FIRST_STRIDE
        self.trials: dict[int, Trial] = {}

    @property
    def is_done(self) -> bool:
        return self._lowest_late - self._highest_carried == 1

    @property
    def agents(self) -> int:
        """The most that are known to be carried."""
        return self._loads[self._highest_carried] if self._highest_carried >= 0 else 0

    def fails_at(self, agents: int) -> bool:
        return any(each.agents <= agents and not each.is_carried for each in self.trials.values())

    def load_near(self, agents: float) -> int:
        return self._loads[self._place(agents)]

    def trial(self, agents: int) -> Trial:
        if agents not in self.trials:
            self.trials[agents] = run_trial(self._arm, self._demand, agents, self._target_wait_s)
        return self.trials[agents]

    def step(self) -> None:
        if self.trial(self._loads[self._next]).is_carried:
            self._highest_carried = self._next
        else:
            self._lowest_late = self._next
        if self._highest_carried < 0:
            self._next = max(0, self._next - self._stride)
        elif self._lowest_late == len(self._loads):
            self._next = min(len(self._loads) - 1, self._next + self._stride)
        else:
            self._next = (self._highest_carried + self._lowest_late) // 2
        self._stride *= 2

    def _place(self, agents: float) -> int:
        return min(bisect_left(self._loads, agents), len(self._loads) - 1)

    def _guess(self) -> float:
        """The lower of what the GPU can serve and what memory can hold or swap. It only saves trials."""
        hardware, demand, wait_s = self._arm.hardware, self._demand, self._target_wait_s
        tokens, costs = round(demand.context_tokens), hardware.idle_costs
        batch = max(1.0, hardware.hbm_tokens / tokens)
        reply_s = demand.output_tokens * costs.decode_step_s(batch * tokens)
        turn_s = costs.first_token_s(tokens, max(0, round(tokens - demand.new_tokens))) + reply_s / batch
        swap_s = costs.first_token_s(tokens, 0) / PolicySettings.line_share
        if hardware.disk_tokens:
            swap_s = min(swap_s, tokens * (hardware.disk_read_token_s + hardware.disk_write_token_s))
        held = (hardware.hbm_tokens + hardware.dram_tokens) / tokens
        return min(batch + (demand.gap_s + wait_s / 2) / turn_s, held + wait_s / swap_s)


def close_in(searches: Sequence[Search], deadline: float, on_trial: Callable[[], object]) -> None:
    """They take turns, so if the monotonic clock passes the deadline, all are about as rough."""
    while pending := [each for each in searches if not each.is_done]:
        if time.monotonic() > deadline and not (pending := [each for each in pending if not each.agents]):
            return
        min(pending, key=lambda each: len(each.trials)).step()
        on_trial()
