"""Data-parallel ranks: where a program goes, and that each rank has its own gate."""

import pytest
from msgspec.structs import replace

from aginfer.protocol import TierUsage, Unit
from aginfer.scheduler.programs import Outcome
from aginfer.scheduler.shadow import CacheSize
from policy_world import DRAM, HBM, World


class Ranks(World):
    """Each rank keeps all that it has served."""

    count = 2

    def ranks(self):
        states = []
        for dp_rank in range(self.count):
            own = [each for each in self.tracker.contexts.values() if self.served_on.get(each) == dp_rank]
            units = [Unit(each.id, None, each.tokens, ("dram",), (each.id,), False) for each in own]
            tiers = {"hbm": TierUsage(HBM, 0, 0, 0), "dram": TierUsage(DRAM, sum(unit.tokens for unit in units), 0, 0)}
            states.append(replace(self.rank(), rank=dp_rank, units=units, tiers=tiers))
        return states

    def __init__(self):
        self.served_on = {}
        super().__init__()

    def finish(self, turn):
        self.served_on[turn.context] = turn.dp_rank
        self.loop.finish(turn, Outcome())
        self.decide(self.clock.now + 0.01)
        return turn.dp_rank

    def turn(self, *args, **kwargs):
        return self.finish(self.send(*args, **kwargs))


@pytest.mark.parametrize("gap_s", [0, 1000])
def test_agents_that_each_begin_with_an_unnamed_title_are_balanced(gap_s):
    world, ranks = Ranks(), []
    for number in range(8):
        world.turn(f"title{number}", 100)
        ranks.append(world.turn(f"agent{number}", 3000))
        world.decide(world.clock.now + gap_s / 8)
    assert sorted(ranks) == [0] * 4 + [1] * 4


def test_agents_that_arrive_together_are_balanced():
    world = Ranks()
    turns = [world.send(f"agent{number}", 3000) for number in range(8)]
    assert sorted(turn.context.dp_rank for turn in turns) == [0] * 4 + [1] * 4


def test_a_program_stays_on_its_rank_through_its_side_calls():
    world = Ranks()
    calls = [("title", 100), ("main", 5000), *((f"side{number}", 400) for number in range(3)), ("main", 5100)]
    assert len({world.turn("agent", tokens, text=text) for text, tokens in calls}) == 1


def test_a_conversation_with_no_kv_leaves_a_full_rank_for_one_with_room():
    world = Ranks()
    home = world.turn("agent", 100, text="title")
    for number in range(3):
        world.turn(f"other{number}", 8000, dp_rank=home)
    assert world.turn("agent", 5000) == world.turn("agent", 5100) == 1 - home
    assert world.entered[-1] == ("agent", "warm")


@pytest.mark.parametrize("dp_rank", [0, 1, 7])
def test_a_rank_that_the_client_names_is_left_as_it_is(dp_rank):
    assert Ranks().send("agent", 1000, dp_rank=dp_rank).dp_rank == dp_rank


def test_each_rank_has_its_own_fill():
    world = Ranks()
    for number in range(4):
        for dp_rank in (0, 1):
            world.send(f"p{dp_rank}{number}", 200, dp_rank=dp_rank, max_output_tokens=4000 if dp_rank else 1)
    world.send("last0", 200, dp_rank=0)
    world.send("last1", 200, dp_rank=1)
    assert world.obstacles() == {"last1": "engine_full"}


def test_a_restarted_daemon_finds_each_program_on_its_rank():
    world = Ranks()
    world.turn("agent", 3000, dp_rank=1)
    world.tracker.programs["agent"].main.dp_rank = None
    world.decide()
    assert world.turn("agent", 3100) == 1


def test_no_rank_is_named_to_an_engine_that_comes_back_with_one():
    world = Ranks()
    world.turn("agent", 3000, dp_rank=1)
    world.count = 1
    world.decide()
    assert world.send("agent", 3100).dp_rank is None


def test_ranks_are_named_and_their_caches_estimated_without_the_plugin():
    world = World()
    world.loop.support = world.loop.shadow.support
    world.loop.shadow.start_over(CacheSize(2 * HBM, 2 * DRAM, dp_ranks=2))
    world.ranks = lambda: world.loop.shadow.state().ranks
    ranks = {}
    for tokens in (5000, 5100):
        for number in range(8):
            world.decide()
            turn = world.send(f"p{number}", tokens)
            assert ranks.setdefault(number, turn.dp_rank) == turn.dp_rank
            world.loop.shadow.on_served(turn, Outcome())
            world.loop.finish(turn, Outcome())
            world.clock.now += 0.01
    assert sorted(ranks.values()) == [0] * 4 + [1] * 4 and {grounds for _, grounds in world.entered[8:]} == {"warm"}


def test_a_rank_that_holds_nobody_takes_the_turns_that_wait_for_a_full_one():
    world = Ranks()
    world.turn("old", 9000, dp_rank=0)
    turns = [world.send(f"p{number}", 24, max_output_tokens=900) for number in range(60)]
    pinned = world.send("pinned", 24, dp_rank=1)
    world.decide()
    assert sorted(turn.dp_rank for turn in turns if turn.admitted_at is not None) == [0] * 15 + [1] * 15
    assert pinned.admitted_at is None and pinned.context.dp_rank == 1


def test_a_held_turn_does_not_leave_its_kv_or_a_rank_with_room_for_one_with_none():
    world = Ranks()
    for number in range(4):
        world.turn(f"other{number}", 8000, dp_rank=0)
    world.turn("agent", 3000, dp_rank=1)
    for number in range(4):
        world.send(f"more{number}", 200, dp_rank=1, max_output_tokens=4000)
    turns = world.send("agent", 3100), world.send("new", 5000)
    world.decide()
    assert [(turn.admitted_at, turn.context.dp_rank) for turn in turns] == [(None, 1)] * 2
