"""A simulated run, and what the daemon's live page shows of it."""

import asyncio
from types import SimpleNamespace

from aginfer.lab.simulator.agents import Agents
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.run import POLICIES, front_for
from aginfer.protocol import Support
from aginfer.scheduler.programs import TrafficClass
from aginfer.status.metrics import Metrics
from aginfer.status.page.notices import Status
from aginfer.status.page.routes import Feed, Query
from aginfer.status.sampler import Sampler


def feed_of(loop, metrics, classes, reader=None, sender=None):
    reader, sender = reader or SimpleNamespace(error=None), sender or SimpleNamespace(consecutive_failures=0)
    return Feed(loop, metrics, Status(loop, reader, sender, metrics), classes)


class Watched:
    """It tells the metrics what the proxy would, and the daemon what the engine would say of its codec."""

    def __init__(self, workload, setup, mode="active", codec="none"):
        self.clock = Clock()
        self.engine = Engine(self.clock, setup.hardware, POLICIES["aginfer"])
        self._support = Support(codec=codec, host_gain=setup.hardware.host_gain)
        front = front_for("aginfer", self.clock, self.engine, setup)
        self.loop, self.loop.mode = front.loop, mode
        self.metrics = Metrics(self.loop.policy.settings.target_s)
        self._listen(front)
        self._sampler = Sampler(self.loop, self.metrics)
        self._feed = feed_of(self.loop, self.metrics, lambda: [TrafficClass(), *setup.clients.classes.values()])
        self.records = Agents(self.clock, front, workload, setup.clients).records

    def _listen(self, front):
        loop, metrics, clock = self.loop, self.metrics, self.clock

        def before(owner, name, action):
            method = getattr(owner, name)
            setattr(owner, name, lambda *arguments: (action(*arguments), method(*arguments))[1])

        before(loop, "on_view", lambda view: setattr(view.state, "support", self._support))
        before(loop, "submit", lambda turn, _: metrics.count_stream(turn))
        before(front, "on_admission", lambda admission: metrics.count_admission(admission, clock.now))
        before(loop, "first_token", lambda turn: metrics.count_wait(turn, "served", clock.now))
        before(loop, "finish", lambda turn, outcome: metrics.count_turn(turn, outcome, None, 200, clock.now))
        if loop.mode == "observe":
            front.on_pass = lambda *_: None

    def run(self, seconds):
        for _ in range(seconds):
            self.clock.run_until(self.clock.now + 1)
            self._sampler.sample(self.clock.now, 1.0)
        return self

    def read(self):
        return asyncio.run(self._feed.read(Query(), self.clock.time))
