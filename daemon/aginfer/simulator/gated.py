"""The daemon before an engine with no plugin. It knows the cache's size, and sees only its own requests."""

from aginfer.control.loop import READ_INTERVAL_S
from aginfer.policy.policy import Policy
from aginfer.policy.shadow import CacheSize, ShadowCache
from aginfer.policy.view import EngineView
from aginfer.simulator.clock import Clock
from aginfer.simulator.daemon import Daemon
from aginfer.simulator.engine import Engine


class Gated(Daemon):
    def __init__(self, clock: Clock, engine: Engine, policy: Policy, size: CacheSize) -> None:
        self._shadow = ShadowCache(policy.tracker)
        self._shadow.start_over(size)
        super().__init__(clock, engine, policy, 0.0, ("hints", "migrations"))
        self.loop.shadow = self._shadow

    def _ask_for_state(self) -> None:
        self.loop.on_view(EngineView(self._shadow.state(), self._clock.now))
        self._clock.call_later(READ_INTERVAL_S, self._ask_for_state)
