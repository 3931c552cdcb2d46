import asyncio
from types import SimpleNamespace

from aginfer.scheduler.classes import TrafficClass
from aginfer.status.page.feed import Feed, Query
from aginfer.status.page.sampler import Sampler
from aginfer.status.page.status import Status
from aginfer.telemetry.metrics import Metrics
from policy_world import World


class PageWorld(World):
    """The control loop in virtual time, with what the page would show of it."""

    def __init__(self, **settings):
        self.metrics, self.classes = Metrics(), [TrafficClass()]
        self.reader = SimpleNamespace(error=None)
        self.sender = SimpleNamespace(consecutive_failures=0, recent_errors=[])
        super().__init__(**settings)
        history = self.metrics.history
        self.sampler = Sampler(self.loop, history)
        self.sampler.follow_engine()
        self.feed = Feed(self.loop, history, Status(self.loop, self.reader, self.sender, history), lambda: self.classes)

    def on_admission(self, admission):
        super().on_admission(admission)
        target_s = self.policy.settings.target_s(admission.turn.terms.traffic_class)
        self.metrics.count_admission(admission, target_s, self.clock.now)

    def elapse(self, seconds):
        for _ in range(seconds):
            self.decide(self.clock.now + 1)
            self.sampler.sample(self.clock.now, 1.0)

    def read(self, **query):
        return asyncio.run(self.feed.read(Query(**query), self.clock.time))

    def status(self):
        return [(notice.title, notice.tone) for notice in self.read()["status"]]

    def steps(self):
        return [notice.title for notice in self.read()["next_steps"]]

    def names(self, **query):
        return [row["name"] for row in self.read(**query)["programs"]["rows"]]
