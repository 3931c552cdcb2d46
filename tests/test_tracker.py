import pytest

from aginfer.programs.model import Outcome
from aginfer.programs.tracker import TooManyPrograms, Tracker
from aginfer.simulator.prompt import BlockPrompt


def prompt(tokens, start=0, exact=True):
    return BlockPrompt((range(start, start + tokens),), 1, tokens, exact)


def serve(tracker, name, sent, now=0.0, outcome=None):
    turn = tracker.arrive(name, sent, now)
    tracker.admit(turn, 0, now)
    tracker.finish(turn, outcome or Outcome(), now)
    return turn.program


@pytest.fixture
def tracker():
    return Tracker(idle_expiry_s=100, max_programs=3)


def test_a_turn_takes_its_program_through_each_state(tracker):
    turn = tracker.arrive("a", prompt(500), 0)
    assert (turn.program.state, list(tracker.held), list(tracker.open_programs)) == ("paused", [turn], ["a"])
    tracker.admit(turn, 500, 1)
    assert (turn.program.state, list(tracker.prefilling), len(tracker.in_engine)) == ("reasoning", [turn], 1)
    tracker.first_token(turn, 2)
    assert not tracker.prefilling
    tracker.finish(turn, Outcome("tool_calls", "read"), 3)
    assert (turn.program.state, turn.program.ending, turn.program.tokens) == ("acting", "first/tool_calls/read", 500)
    assert not (tracker.held or tracker.open_programs or tracker.in_engine)


def test_a_client_that_leaves_the_gate_changes_nothing(tracker):
    program = serve(tracker, "a", prompt(500))
    tracker.finish(tracker.arrive("a", prompt(900), 1), None, 2)
    assert (program.tokens, program.served_turns, len(tracker.in_engine), tracker.held) == (500, 1, 0, {})


def test_a_program_is_open_until_its_last_turn_finishes(tracker):
    first, second = tracker.arrive("a", prompt(5), 0), tracker.arrive("a", prompt(5), 0)
    tracker.end("a", 1)
    tracker.finish(first, None, 2)
    assert list(tracker.open_programs) == ["a"] and tracker.take_ended() == []
    tracker.finish(second, None, 3)
    assert not tracker.programs and tracker.take_ended() == ["a"] and tracker.take_ended() == []


def test_guessed_counts_are_scaled_by_what_the_engine_reported(tracker):
    serve(tracker, "a", prompt(500, exact=False), outcome=Outcome(prompt_tokens=1000))
    turn = tracker.arrive("a", prompt(600, exact=False), 1)
    assert (turn.prompt_tokens, turn.repeated_tokens) == (1200, 1000)


def test_repeated_rewrites_devalue_a_program_until_it_continues(tracker):
    steady = serve(tracker, "steady", prompt(500))
    for start in (0, 1000, 2000):
        program = serve(tracker, "a", prompt(500, start))
    assert program.rewrites == 2
    assert tracker.return_rate_per_s(program, 1) == tracker.return_rate_per_s(steady, 1) / 16
    assert serve(tracker, "a", prompt(600, 2000)).rewrites == 0


def test_waiting_on_a_subagent_is_its_own_kind_of_pause(tracker):
    parent = serve(tracker, "parent", prompt(500))
    turn = tracker.arrive("child", prompt(100), 1)
    turn.program.parent = "parent"
    tracker.admit(turn, 100, 1)
    tracker.finish(turn, Outcome(), 2)
    assert parent.ending == "subagent"


def test_idle_programs_expire_and_open_ones_do_not(tracker):
    serve(tracker, "idle", prompt(5))
    tracker.arrive("open", prompt(5), 0)
    tracker.review(101)
    assert list(tracker.programs) == ["open"] and tracker.take_ended() == ["idle"]


def test_the_longest_idle_makes_room_and_open_programs_never_do(tracker):
    for now, name in enumerate("aba"):
        serve(tracker, name, prompt(5), now)
    for name in "cd":
        tracker.arrive(name, prompt(5), 5)
    assert tracker.take_ended() == ["b"]
    tracker.arrive("a", prompt(5), 6)
    with pytest.raises(TooManyPrograms):
        tracker.arrive("e", prompt(5), 7)


def test_an_owner_known_only_to_the_engine_is_adopted_as_warm(tracker):
    tracker.reconcile({"a": 400}, 0)
    assert tracker.arrive("a", prompt(500), 1).repeated_tokens == 400


def test_an_end_that_the_engine_missed_is_repeated(tracker):
    serve(tracker, "a", prompt(5))
    tracker.end("a", 0)
    tracker.take_ended()
    tracker.reconcile({"a": 5}, 1)
    assert tracker.take_ended() == []
    tracker.reconcile({"a": 5}, 3)
    assert tracker.take_ended() == ["a"] and not tracker.programs


def test_recently_finished_programs_are_found_newest_first(tracker):
    for now, name in enumerate("abc"):
        serve(tracker, name, prompt(5), now)
    assert [program.id for program in tracker.idle_from(1)] == ["c", "b"]


def test_a_queued_turn_is_timed_from_the_first_token_before_it(tracker):
    first, second = (tracker.arrive(name, prompt(500), 0) for name in "ab")
    for turn in (first, second):
        tracker.admit(turn, 500, 1)
    tracker.first_token(first, 4)
    tracker.first_token(second, 6)
    assert [(turn.at_head_s, turn.was_queued) for turn in (first, second)] == [(3, False), (2, True)]


def test_traffic_is_one_shot_until_a_program_continues(tracker):
    for number in range(130):
        program = serve(tracker, f"p{number}", prompt(5))
    assert tracker.is_one_shot and tracker.return_rate_per_s(program, 1) == 0
    serve(tracker, program.id, prompt(9))
    assert not tracker.is_one_shot


def test_one_shot_programs_expire_early():
    tracker = Tracker(idle_expiry_s=3600, max_programs=1000)
    for name in ("agent", "agent", *(f"p{number}" for number in range(130))):
        serve(tracker, name, prompt(5))
    tracker.review(61)
    assert list(tracker.programs) == ["agent"]
