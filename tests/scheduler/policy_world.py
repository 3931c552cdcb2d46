from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.request import BlockPrompt
from aginfer.protocol import PROTOCOL, EngineState, RankState, TierUsage, Unit, Work
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.policy import Policy
from aginfer.scheduler.programs import PLAIN_TERMS, Outcome
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.tracker import Tracker
from aginfer.scheduler.view import EngineView

HBM, DRAM = 10_000, 20_000
TOKEN_S, PAIR_S = 2e-4, 1e-8


def prompt(name, tokens):
    start = int.from_bytes(name.encode()) << 20
    return BlockPrompt((range(start, start + tokens),), 1, tokens)


class World:
    """The control loop in virtual time, beside an engine whose state is written by hand."""

    def __init__(self, **settings):
        settings = PolicySettings(**settings)
        self.clock, self.tracker = Clock(), Tracker(3600, 10_000, settings.target_wait_s)
        self.policy = Policy(settings, self.tracker)
        self.loop = ControlLoop(self.policy, self.clock, self)
        self.units, self.entered, self.passes, self.sent = [], [], [], set()
        self.locked_tokens, self.disk_tokens, self.max_stamp, self.queued = 6000, 0, 0, 0
        self.disk_read_token_s = self.disk_write_token_s = 0.0
        self.reported, self.codec = {}, "none"
        self.work = Work()
        for span in [(0, 1000), (50_000, 51_000)] * 20:
            self.work = Work(self.work.steps, self.work.tokens, self.work.attended, self.work.seconds)
            self.work.add([span], 1000 * (TOKEN_S + PAIR_S * sum(span) / 2))
            self.policy.costs.observe(self.rank())
        self.decide()

    def on_pass(self, decisions, view, took_s):
        self.passes.append(decisions)

    def on_admission(self, admission):
        self.entered.append((admission.turn.program.id, admission.grounds))

    def arrive(self, name, tokens, text=None, terms=PLAIN_TERMS):
        """Prompts with the same `text` extend one another. By default it is the program's own."""
        return self.tracker.arrive(name, prompt(text or name, tokens), self.clock.now, terms)

    def send(self, *args, max_output_tokens=1, dp_rank=None, **kwargs):
        if self.has_changed:
            self.decide()
        turn = self.arrive(*args, **kwargs)
        turn.max_output_tokens, turn.dp_rank = max_output_tokens, dp_rank
        self.sent.add(turn)
        self.loop.submit(turn, lambda verdict: None)
        return turn

    def run(self, *args, **kwargs):
        """A turn that is in the engine, whatever the gate would have said."""
        turn = self.arrive(*args, **kwargs)
        self.tracker.admit(turn, 0, self.clock.now)
        self.has_changed = True
        return turn

    def serve(self, name, tokens, tier="dram", cached=None, **kwargs):
        turn = self.run(name, tokens, **kwargs)
        self.tracker.finish(turn, Outcome(), self.clock.now)
        if tier:
            self.units.append(Unit(turn.context.id, None, cached or tokens, (tier,), (turn.context.id,), False))
        self.clock.now += 0.01

    def crowd(self, owed_s=2.0):
        """A whole batch is running, programs that are always about to return take the rest, and the budget owes."""
        self.run("busy", HBM)
        self.serve("resident", DRAM, tier=None)
        self.tracker.programs["resident"].served_turns = 9
        self.units.append(Unit("resident", None, DRAM, ("hbm",), ("resident",), True))
        learned = self.tracker.return_rate_per_s
        self.tracker.return_rate_per_s = lambda each, now: 100.0 if each.id == "resident" else learned(each, now)
        self.decide()
        self.policy.gates[0].budget.spend(owed_s)
        return self

    def play(self, seconds):
        """Passes go on, and a turn that enters ends after its prefill, as does its program. Gives who has entered."""
        for _ in range(round(4 * seconds)):
            self.decide(self.clock.now + 0.25)
            for turn in [turn for turn in self.tracker.in_engine if turn in self.sent]:
                if self.clock.now >= turn.admitted_at + self.policy.costs.prefill_s(0, turn.prompt_tokens):
                    self.loop.finish(turn, Outcome())
                    self.loop.end_program(turn.program.id)
        return [name for name, _ in self.entered]

    def rank(self):
        def usage(tier, capacity, locked=0):
            return TierUsage(capacity, sum(unit.tokens for unit in self.units if tier in unit.tiers), locked, 0)

        tiers = {"hbm": usage("hbm", HBM, self.locked_tokens), "dram": usage("dram", DRAM)}
        if self.disk_tokens:
            tiers["disk"] = usage("disk", self.disk_tokens)
        paces = {"disk_read_token_s": self.disk_read_token_s, "disk_write_token_s": self.disk_write_token_s}
        return RankState(0, 1, self.queued, tiers, self.units, **paces, **self.reported, prefill=self.work)

    def ranks(self):
        return [self.rank()]

    def decide(self, at=None):
        """Reads the state and makes a pass, at that time or now."""
        self.clock.now = self.clock.now if at is None else at
        self.has_changed = False
        self.clock._events.clear()
        self.loop._next_pass_at = float("inf")
        state = EngineState(PROTOCOL, "epoch", 1, 1, self.max_stamp, [], self.ranks(), codec=self.codec)
        self.loop.on_view(EngineView(state, self.clock.now))
        self.clock.run_until(self.clock.now)
        return self.passes[-1]

    def admitted(self, at=None):
        """Who has entered since the last call, after a pass."""
        self.decide(at)
        entered, self.entered = self.entered, []
        return entered

    def obstacles(self):
        return {turn.program.id: self.policy.obstacle(turn) for turn in self.tracker.held}

    def values(self, at=None):
        return {hint.context: hint.value for hint in self.decide(at).hints}

    def moves(self, at=None):
        return [(move.hash, move.add_tiers, move.remove_tiers) for move in self.decide(at).migrations]
