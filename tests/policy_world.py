from aginfer.policy.policy import Policy
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Outcome
from aginfer.programs.tracker import Tracker
from aginfer.protocol import PROTOCOL, EngineState, RankState, TierUsage, Unit
from aginfer.simulator.prompt import BlockPrompt

HBM, DRAM = 10_000, 20_000


class World:
    """A tracker and a policy, beside an engine whose state is written by hand."""

    def __init__(self, **settings):
        self.tracker, self.policy = Tracker(3600, 10_000), Policy(PolicySettings(**{"max_wait_s": 60} | settings))
        self.units, self.now, self.queued = [], 0.0, 0
        self.locked_tokens, self.disk_tokens, self.max_stamp = 6000, 0, 0
        self.disk_read_token_s = self.disk_write_token_s = 0.0

    def arrive(self, name, tokens, start=0):
        return self.tracker.arrive(name, BlockPrompt((range(start, start + tokens),), 1, tokens), self.now)

    def run(self, name, tokens):
        turn = self.arrive(name, tokens)
        self.tracker.admit(turn, 0, self.now)
        self.tracker.first_token(turn, self.now)
        return turn

    def serve(self, name, tokens, tier="dram", cached=None):
        self.tracker.finish(self.run(name, tokens), Outcome(), self.now)
        if tier:
            self.units.append(Unit(name, None, cached or tokens, (tier,), (name,), False))
        self.now += 0.01

    def view(self):
        def usage(tier, capacity, locked=0):
            return TierUsage(capacity, sum(unit.tokens for unit in self.units if tier in unit.tiers), locked, 0)

        tiers = {"hbm": usage("hbm", HBM, self.locked_tokens), "dram": usage("dram", DRAM)}
        if self.disk_tokens:
            tiers["disk"] = usage("disk", self.disk_tokens)
        paces = {"disk_read_token_s": self.disk_read_token_s, "disk_write_token_s": self.disk_write_token_s}
        ranks = [RankState(0, 1, self.queued, tiers, self.units, **paces)]
        return EngineView(EngineState(PROTOCOL, "epoch", 1, 1, self.max_stamp, [], ranks), self.now)

    def decide(self):
        return self.policy.decide(self.view(), self.tracker, self.tracker.take_ended(), self.now)

    def admitted(self):
        return [(entry.turn.program.id, entry.grounds) for entry in self.decide().gate.admissions]

    def values(self):
        return {hint.program: hint.value for hint in self.decide().hints}

    def moves(self):
        return [(move.hash, move.add_tiers, move.remove_tiers) for move in self.decide().migrations]
