import pytest

from aginfer.scheduler.programs import Outcome
from aginfer.scheduler.shadow import CacheSize, ShadowCache
from aginfer.scheduler.tracker import Tracker
from policy_world import prompt


class Rig:
    def __init__(self):
        self.tracker = Tracker(3600, 1000, 60)
        self.shadow = ShadowCache(self.tracker)
        self.shadow.start_over(CacheSize(4000, 6000))

    def turn(self, name, cached_tokens=0):
        turn, outcome = self.tracker.arrive(name, prompt(name, 1000), 0), Outcome("", "", 1000, 0, cached_tokens)
        self.tracker.admit(turn, 0, 0)
        self.shadow.on_served(turn, outcome)
        self.tracker.finish(turn, outcome, 0)
        (self.rank,) = self.shadow.state().ranks

    def cycle(self, programs, rounds, real_programs):
        """Against a cache that really holds `real_programs`."""
        for _ in range(rounds):
            for number in range(programs):
                self.turn(f"p{number}", 1000 * (programs <= real_programs))


def test_the_least_recently_used_go_and_an_ended_program_keeps_its_room():
    rig = Rig()
    rig.cycle(12, 1, 0)
    rig.tracker.end("p11", 0)
    rig.turn("p0")
    tiers = {unit.hash: unit.tiers[0] for unit in rig.rank.units}
    assert tiers == dict.fromkeys(["p0", "p10", "p9"], "hbm") | {f"p{number}": "dram" for number in range(3, 9)}
    assert (rig.rank.tiers["hbm"].unowned_tokens, rig.rank.tiers["dram"].used_tokens) == (1000, 6000)


@pytest.mark.parametrize(("programs", "real_programs", "scale"), [(20, 20, 2), (7, 6, 0.7), (8, 10, 1), (15, 10, 1)])
def test_replies_correct_the_size(programs, real_programs, scale):
    rig = Rig()
    rig.turn("shared", 100)
    rig.cycle(programs, 5, real_programs)
    assert rig.shadow.scale == pytest.approx(scale, rel=0.02)


def test_an_engine_that_reports_no_hits_corrects_nothing():
    rig = Rig()
    rig.cycle(7, 5, 0)
    assert rig.shadow.scale == 1
