import asyncio
from types import SimpleNamespace

from aginfer.scheduler.programs import TrafficClass
from aginfer.status.metrics import Metrics
from aginfer.status.page.routes import Query
from aginfer.status.sampler import Sampler
from harness.watched import feed_of
from policy_world import World


class PageWorld(World):
    """The control loop in virtual time, with what the page would show of it."""

    def __init__(self, **settings):
        self.metrics, self.classes = Metrics(lambda each: self.policy.settings.target_s(each)), [TrafficClass()]
        self.reader = SimpleNamespace(error=None)
        self.sender = SimpleNamespace(consecutive_failures=0, recent_errors=[])
        super().__init__(**settings)
        self.sampler = Sampler(self.loop, self.metrics)
        self.sampler.follow_engine()
        self.feed = feed_of(self.loop, self.metrics, lambda: self.classes, self.reader, self.sender)

    def on_admission(self, admission):
        super().on_admission(admission)
        self.metrics.count_admission(admission, self.clock.now)

    def count_turn(self, turn, outcome, failure=None):
        self.metrics.count_turn(turn, outcome, failure, 200, self.clock.now)

    def elapse(self, seconds):
        for _ in range(seconds):
            self.decide(self.clock.now + 1)
            self.sampler.sample(self.clock.now, 1.0)

    def go_silent(self, seconds):
        """The engine is gone, and passes go on."""
        for _ in range(seconds):
            self.loop.on_failed_reading(is_lasting=False)
            self.clock.run_until(self.clock.now + 1)
            self.sampler.sample(self.clock.now, 1.0)

    def read(self, **query):
        return asyncio.run(self.feed.read(Query(**query), self.clock.time))

    def status(self):
        return [(notice.title, notice.tone) for notice in self.read()["status"]]

    def steps(self):
        return [notice.title for notice in self.read()["next_steps"]]

    def names(self, **query):
        return [row["name"] for row in self.read(**query)["programs"]["rows"]]
