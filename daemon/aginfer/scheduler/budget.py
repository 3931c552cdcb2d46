"""The GPU time that may go to swapping contexts in and out."""

from typing import NamedTuple

from aginfer.scheduler.settings import PolicySettings

_LEAST_PART = 0.6
"""Of `swap_share`. A large memory leaves a short line and a full engine, and the line must still move."""


class Outlook(NamedTuple):
    """For the line as it stands."""

    longest_wait_s: float = 0.0
    price_s: float = 0.0


class SwapBudget:
    """It earns all of the time in which the engine idles, and a share of the rest."""

    def __init__(self, settings: PolicySettings) -> None:
        self._settings = settings
        self._share = settings.swap_share
        self._burst_s = settings.burst * settings.target_wait_s
        self._earned_at: float | None = None
        self._balance_s = self._burst_s
        self._for_warm_s = self._burst_s
        self._full_share = 0.0

    def earn(
        self, now: float, line: Outlook, waiting_share: float, gpu_part: float, *, was_idle: bool, was_full: bool
    ) -> None:
        """`waiting_share` is the part of all active contexts that is in line.

        The budget grows with that as the line's work does, which makes the wait proportional to the load. It earns
        more while the target is within reach, unless warm turns always queue, since swaps then cost output in full.
        Only `gpu_part` of the GPU pays, which is that of the accounts in line.
        """
        target_s = self._settings.target_wait_s
        elapsed_s, self._earned_at = 0.0 if self._earned_at is None else now - self._earned_at, now
        self._full_share += (was_full - self._full_share) * min(1.0, elapsed_s / target_s)
        # Swaps themselves fill the engine for a part of the time, so only nearly all of the time counts.
        saturation = self._full_share**4
        part = max(_LEAST_PART, waiting_share + self._reach(line.longest_wait_s) * (1 - saturation))
        self._share = self._settings.swap_share * part * gpu_part
        earned_s = elapsed_s * (1.0 if was_idle else self._share)
        # Savings that cannot buy the target only cost output. That is judged as if they were whole, or each loss of
        # them would lengthen the wait, and so bring the next.
        most_s = self._burst_s * self._reach((line.price_s - self._burst_s) / self._share) ** 2
        self._balance_s = min(most_s, self._balance_s + earned_s)
        self._for_warm_s = min(self._burst_s, self._for_warm_s + earned_s / 2)

    def allows(self, *, on_credit: bool) -> bool:
        """Whatever the next swap costs, so that a large one is never passed over."""
        return self._balance_s > (-self._burst_s if on_credit else 0.0)

    def spend(self, seconds: float) -> None:
        """Debt is bounded, since a young cost model can be far out, and the hard limit spends without asking."""
        self._balance_s = max(-2 * self._burst_s, self._balance_s - seconds)

    def spend_on_warm(self, seconds: float) -> None:
        """Warm turns do not ask, so they get half of the earnings at most. The line always has the rest."""
        seconds = min(seconds, self._for_warm_s)
        self._for_warm_s -= seconds
        self.spend(seconds)

    def wait_s(self, ahead_s: float) -> float:
        """Until a swap is allowed that has others of this cost before it."""
        return max(0.0, ahead_s - self._balance_s) / self._share

    def _reach(self, wait_s: float) -> float:
        return self._settings.target_wait_s / max(self._settings.target_wait_s, wait_s)
