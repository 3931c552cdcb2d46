import pytest

from aginfer.scheduler.placement import Placement
from aginfer.scheduler.programs import Terms, TrafficClass
from policy_world import World


class Replica(World):
    """It is overloaded, with ten cold turns in line."""

    def __init__(self, can_move=lambda _: True, sizes=(3000,) * 10):
        super().__init__(target_wait_s=5)
        self.crowd(owed_s=100)
        self.placement, self.moved = Placement(self.loop, can_move), []
        for number, tokens in enumerate(sizes):
            self.offer(f"cold{number}", tokens)
        self.decide(self.clock.now + 0.25)

    def offer(self, name, tokens):
        turn = self.arrive(name, tokens)

        def tell(verdict):
            if verdict == "moved":
                self.moved.append(name)
                self.loop.finish(turn, None)

        self.loop.submit(turn, tell)

    def review(self, *others):
        own = self.placement.report().load
        assert own > 1
        self.placement.review([own, *others])
        return self.moved


@pytest.mark.parametrize(
    ("others", "moved"),
    [
        ((), 0),
        ((0.0,), 1),
        ((0.7,), 1),
        ((0.9,), 0),
        ((1.1, 9), 0),
        # The one with room is the busier replica's partner.
        ((0.0, 9), 0),
        ((0.0, 0.0, 9), 1),
        ((0.0, 0.9, 9), 0),
    ],
)
def test_one_turn_is_shed_at_a_review_and_only_to_a_replica_with_room(others, moved):
    assert len(Replica().review(*others)) == moved


def test_a_replica_whose_load_has_risen_does_not_take_its_own_report_for_room():
    replica = Replica(sizes=())
    replica.placement._reported = 0.5
    for number in range(10):
        replica.offer(f"cold{number}", 3000)
    replica.decide(replica.clock.now + 5)
    replica.placement.review([0.5])
    assert replica.loop.load().ratio > 1 and not replica.moved


def test_a_batch_does_not_hide_the_overload_of_others():
    replica = Replica()
    alone = replica.loop.load().latest_ratio
    replica.run("rollout", 100, terms=Terms(TrafficClass("batch", target_wait_s=3600)))
    replica.decide()
    assert replica.loop.load().latest_ratio == pytest.approx(alone, rel=0.05) and alone > 1


def test_a_batchs_line_is_no_overload_of_others():
    replica, batch = Replica(sizes=()), Terms(TrafficClass("batch", target_wait_s=3600))
    alone = replica.loop.load().latest_ratio
    for number in range(50):
        replica.send(f"rollout{number}", 3000, terms=batch)
    replica.decide()
    assert len(replica.tracker.held) >= 49 and replica.loop.load().latest_ratio == pytest.approx(alone, rel=0.05)


def test_nothing_is_shed_while_the_gateway_does_not_answer():
    replica = Replica()
    replica.review(0.9)
    replica.placement.review([])
    assert not replica.moved and not replica.placement.refuses(replica.arrive("new", 100))


def test_the_turn_that_has_waited_longest_goes_unless_it_cannot():
    assert Replica().review(0.0) == ["cold0"]
    assert Replica(can_move=lambda turn: turn.program.id > "cold4").review(0.0) == ["cold5"]


def test_a_program_with_kv_here_goes_after_those_with_none():
    replica = Replica(sizes=())
    replica.serve("cached", 3000, cached=1500)
    replica.decide(replica.clock.now + 0.25)
    for name in ("cached", *"abcdefgh"):
        replica.offer(name, 3000)
    replica.decide(replica.clock.now + 0.25)
    assert len(replica.tracker.held) == 9 and replica.review(0.0) == ["a"]


def test_a_program_that_would_tip_the_balance_stays():
    assert Replica(sizes=(90_000,)).review(0.7) == []


def test_no_turn_is_refused_twice():
    replica = Replica(can_move=lambda turn: turn.program.id == "cold0")
    replica.review(0.0)
    replica.offer("cold0", 3000)
    replica.decide(replica.clock.now + 0.25)
    assert replica.review(0.0) == ["cold0"]


@pytest.mark.parametrize(("others", "refuses"), [((0.0,), True), ((1.01,), True), ((0.0, 9), False), ((), False)])
def test_only_the_busiest_refuses_a_new_program(others, refuses):
    replica = Replica()
    replica.review(*others)
    assert replica.placement.refuses(replica.arrive("new", 100)) == refuses
    assert not replica.placement.refuses(replica.arrive("resident", 100))
