"""The most agents that a scheduler carries: each load is a trial, and a few trials close in on the limit."""

from bisect import bisect_left
from dataclasses import dataclass

from aginfer.lab.plan.demand import Demand
from aginfer.lab.plan.result import Limit
from aginfer.lab.plan.trial import Arm, Trial, run_trial

LATE_SHARE = 0.01
_LOAD_STEP = 1.07
_REBUILD_SHARE = 0.02
"""Where less of the GPU's time goes to rebuilds, a larger cache has nothing to give."""


@dataclass(frozen=True)
class Goal:
    target_wait_s: float
    min_tokens_per_s: float

    def is_met(self, trial: Trial) -> bool:
        return trial.late_share <= LATE_SHARE and trial.agent_tokens_per_s >= self.min_tokens_per_s


class Search:
    """All searches try loads from one series, so two arms that behave alike get the same answer. None reads a clock."""

    def __init__(self, arm: Arm, demand: Demand, goal: Goal, most_agents: int, near: int | None = None) -> None:
        """It starts `near` the answer of a like arm, if there is one."""
        self._arm, self._demand, self._goal = arm, demand, goal
        self._loads = [1]
        while self._loads[-1] < most_agents:
            self._loads.append(min(most_agents, max(self._loads[-1] + 1, round(self._loads[-1] * _LOAD_STEP))))
        self.trials: dict[int, Trial] = {}
        carried, failed = self._close_in(self._place(self._guess() if near is None else near))
        self.agents = self._loads[carried] if carried >= 0 else 0
        self.beyond = self.trials[self._loads[failed]] if failed < len(self._loads) else None
        """The trial of the next load, which was not carried."""

    @property
    def limit(self) -> Limit | None:
        """Why the next load is not carried. Unless it rebuilds KV, that is the condition that it fails."""
        if self.beyond is None:
            return None
        if self.beyond.rebuild_share > _REBUILD_SHARE:
            return "cache"
        return "speed" if self.beyond.agent_tokens_per_s < self._goal.min_tokens_per_s else "waits"

    def trial_near(self, agents: float) -> Trial:
        load = self._loads[self._place(agents)]
        if load not in self.trials:
            self.trials[load] = run_trial(self._arm, self._demand, load, self._goal.target_wait_s)
        return self.trials[load]

    def _close_in(self, place: int) -> tuple[int, int]:
        """Strides away from the start until the verdict changes, and then halves the gap."""
        carried, failed, stride = -1, len(self._loads), 1
        while failed - carried > 1:
            if self._goal.is_met(self.trial_near(self._loads[place])):
                carried = place
            else:
                failed = place
            if carried < 0:
                place = max(0, place - stride)
            elif failed == len(self._loads):
                place = min(failed - 1, place + stride)
            else:
                place = (carried + failed) // 2
            stride *= 2
        return carried, failed

    def _place(self, agents: float) -> int:
        return min(bisect_left(self._loads, agents), len(self._loads) - 1)

    def _guess(self) -> float:
        """The lower of what memory holds, and what the GPU serves at the least speed. It only saves trials."""
        hardware, demand, speed = self._arm.hardware, self._demand, self._goal.min_tokens_per_s
        tokens, costs = round(demand.context_tokens), hardware.idle_costs
        batch = max(1.0, hardware.hbm_tokens / tokens)
        turn_s = costs.first_token_s(tokens, max(0, round(tokens - demand.new_tokens)))
        turn_s += demand.output_tokens * costs.decode_step_s(batch * tokens) / batch
        served = (demand.gap_s + demand.output_tokens / speed) / turn_s
        return min(served, (hardware.hbm_tokens + hardware.dram_tokens) / tokens)
