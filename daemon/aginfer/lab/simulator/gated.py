"""The daemon before an engine with no plugin. It knows the cache's size, the engine's totals and its own requests."""

from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.daemon import Daemon
from aginfer.lab.simulator.engine import Engine
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.settings import READ_INTERVAL_S
from aginfer.scheduler.shadow import CacheSize
from aginfer.scheduler.view import EngineView


class Gated(Daemon):
    def __init__(self, clock: Clock, engine: Engine, policy: Policy, size: CacheSize) -> None:
        super().__init__(clock, engine, policy, 0.0, ("hints", "migrations"))
        self.loop.shadow.start_over(size)
        self._read_shadow()

    def _ask_for_state(self) -> None:
        """There is nobody to ask."""

    def _read_shadow(self) -> None:
        state = self.loop.shadow.state()
        state.ranks[0].prefill, state.ranks[0].decode = self._engine.totals()
        self.loop.on_view(EngineView(state, self._clock.now))
        self._clock.call_later(READ_INTERVAL_S, self._read_shadow)
