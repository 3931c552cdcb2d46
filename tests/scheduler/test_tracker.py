import random
from collections import Counter

import pytest

from aginfer.lab.simulator.request import BlockPrompt
from aginfer.scheduler.programs import Outcome, Terms
from aginfer.scheduler.tracker import TooManyPrograms, Tracker


def prompt(tokens, start=0, exact=True):
    return BlockPrompt((range(start, start + tokens),), 1, tokens, exact)


def serve(tracker, name, sent, now=0.0, outcome=None, key=""):
    turn = tracker.arrive(name, sent, now, Terms(key=key))
    tracker.admit(turn, 0, now)
    tracker.finish(turn, outcome or Outcome(), now)
    return turn.program


@pytest.fixture
def tracker():
    return Tracker(idle_expiry_s=100, max_programs=3, target_wait_s=60)


def test_a_turn_takes_its_program_through_each_state(tracker):
    turn = tracker.arrive("a", prompt(500), 0)
    assert (turn.program.state, list(tracker.held)) == ("paused", [turn])
    tracker.admit(turn, 0, 1)
    assert (turn.program.state, list(tracker.in_engine)) == ("reasoning", [turn])
    tracker.finish(turn, Outcome("tool_calls", "read"), 3)
    assert (turn.program.state, turn.context.pause, turn.program.tokens) == ("acting", "first/tool_calls/read", 500)
    assert not (tracker.held or tracker.in_engine)


def test_a_client_that_leaves_the_gate_changes_nothing(tracker):
    program = serve(tracker, "a", prompt(500))
    tracker.finish(tracker.arrive("a", prompt(900), 1), None, 2)
    assert (program.tokens, program.served_turns, len(tracker.in_engine), tracker.held) == (500, 1, 0, {})


def test_a_program_is_open_until_its_last_turn_finishes(tracker):
    first, second = tracker.arrive("a", prompt(5), 0), tracker.arrive("a", prompt(5), 0)
    tracker.end("a", 1)
    tracker.finish(first, None, 2)
    assert list(tracker.programs) == ["a"] and tracker.take_ended() == []
    tracker.finish(second, None, 3)
    assert not tracker.programs and tracker.take_ended() == ["a"] and tracker.take_ended() == []


def test_guessed_counts_are_scaled_by_what_the_engine_reported(tracker):
    serve(tracker, "a", prompt(500, exact=False), outcome=Outcome(prompt_tokens=1000))
    turn = tracker.arrive("a", prompt(600, exact=False), 1)
    assert (turn.prompt_tokens, turn.repeated_tokens) == (1200, 1000)


def test_rewrites_are_counted_until_a_turn_continues(tracker):
    for start in (0, 1000, 2000):
        program = serve(tracker, "a", prompt(500, start))
    assert program.rewrites == 2 and [context.pause for context in program.contexts[1:]] == ["superseded"] * 2
    assert serve(tracker, "a", prompt(600, 2000)).rewrites == 0


@pytest.mark.parametrize("title_first", [False, True])
def test_a_side_call_is_no_rewrite_and_never_the_main_context(tracker, title_first):
    calls = [prompt(30_000), prompt(500, 90_000)]
    for sent in calls[::-1] if title_first else calls:
        program = serve(tracker, "a", sent)
    assert (program.tokens, program.rewrites, len(program.contexts)) == (30_000, 0, 2)
    assert tracker.arrive("a", prompt(30_100), 1).repeated_tokens == 30_000


def test_a_parallel_call_of_the_same_size_is_a_side_context(tracker):
    serve(tracker, "a", prompt(5000))
    tracker.arrive("a", prompt(5100), 1)
    program = serve(tracker, "a", prompt(5000, 90_000), 1)
    assert (program.main.id, program.rewrites) == ("a", 0)


def test_a_compacted_history_becomes_the_main_context_once_it_goes_on(tracker):
    serve(tracker, "a", prompt(30_000), 0)
    assert serve(tracker, "a", prompt(5000), 1).tokens == 30_000
    assert serve(tracker, "a", prompt(5100), 2).tokens == 5100


def test_only_the_latest_side_contexts_are_kept(tracker):
    serve(tracker, "a", prompt(30_000))
    for number in range(1, 72):
        program = serve(tracker, "a", prompt(500, number * 90_000), number)
    assert [context.id for context in program.contexts] == list(tracker.contexts)
    assert list(tracker.contexts) == ["a", *(f"a {number}" for number in range(8, 72))]
    assert tracker.take_ended() == [f"a {number}" for number in range(1, 8)]


def test_an_engine_that_keeps_missing_what_only_grows_is_believed_until_it_hits(tracker):
    def reuse_after(cached_tokens):
        turn = tracker.arrive("a", prompt(5000), 0)
        tracker.admit(turn, turn.repeated_tokens, 0)
        tracker.finish(turn, Outcome(cached_tokens=cached_tokens), 0)
        return turn.context.reuse

    assert [reuse_after(tokens) for tokens in (0, 0, 0, 500, 500, 4990)] == [1, 1, 1, 1, 0.1, 1]


def test_waiting_on_a_subagent_is_its_own_kind_of_pause(tracker):
    parent = serve(tracker, "parent", prompt(500))
    turn = tracker.arrive("child", prompt(100), 1)
    turn.program.parent = "parent"
    tracker.admit(turn, 100, 1)
    tracker.finish(turn, Outcome(), 2)
    assert parent.main.pause == "subagent"


def test_idle_programs_expire_and_open_ones_do_not(tracker):
    serve(tracker, "idle", prompt(5))
    tracker.arrive("open", prompt(5), 0)
    tracker.review(101)
    assert list(tracker.programs) == ["open"] and tracker.take_ended() == ["idle"]


def test_the_longest_idle_makes_room_and_open_programs_never_do(tracker):
    for now, name in enumerate("aba"):
        serve(tracker, name, prompt(5), now)
    for name in "cd":
        serve(tracker, name, prompt(5), 5)
    assert tracker.take_ended() == ["b"]
    for name in "acd":
        tracker.arrive(name, prompt(5), 6)
    with pytest.raises(TooManyPrograms):
        tracker.arrive("e", prompt(5), 7)


def test_one_keys_flood_ends_only_its_own_programs():
    tracker = Tracker(idle_expiry_s=100, max_programs=10, target_wait_s=60)
    tracker.reconcile({"adopted": 500}, 0)
    agents = [serve(tracker, f"agent{number}", prompt(500), key="quiet").id for number in range(3)]
    flood = [serve(tracker, f"flood{number}", prompt(500), number, key="loud").id for number in range(50)]
    assert list(tracker.programs) == ["adopted", *agents, *flood[-6:]]
    assert tracker.take_ended() == flood[:-6]


def test_among_keys_with_one_program_each_the_longest_idle_goes(tracker):
    for now, name in enumerate("abcade"):
        serve(tracker, name, prompt(5), now, key=name)
    assert tracker.take_ended() == ["b", "c"]


@pytest.mark.parametrize("seed", range(5))
def test_whoever_makes_room_is_the_longest_idle_of_a_key_with_the_most(seed):
    draw, tracker = random.Random(seed), Tracker(idle_expiry_s=100, max_programs=8, target_wait_s=60)
    idle, open_turns, ends = [], [], 0
    for _ in range(1000):
        key = draw.choice("aaabbc")
        name = f"{key}{draw.randrange(12)}"
        if name in idle:
            idle.remove(name)
            if draw.random() < 0.2:
                tracker.end(name, 0)
                continue
        open_turns.append(tracker.arrive(name, prompt(5), 0, Terms(key=key)))
        if len(open_turns) < 4:
            continue
        turn = open_turns.pop(draw.randrange(4))
        tracker.finish(turn, Outcome(), 0)
        if not turn.program.turns:
            idle.append(turn.program.id)
        ended, counts = [each for each in idle if each not in tracker.programs], Counter(each[0] for each in idle)
        assert len(ended) == (len(idle) > 8)
        for victim in ended:
            assert counts[victim[0]] == max(counts.values())
            assert victim == next(each for each in idle if each[0] == victim[0])
            idle.remove(victim)
            ends += 1
    assert ends > 100


@pytest.mark.parametrize("agents", [1, 3])
@pytest.mark.parametrize("is_admitted", [False, True])
def test_requests_that_fail_never_end_a_program_that_was_served(tracker, agents, is_admitted):
    names = [serve(tracker, f"agent{number}", prompt(500)).id for number in range(agents)]
    for number in range(25):
        turn = tracker.arrive(f"retry{number}", prompt(500), number)
        if is_admitted:
            tracker.admit(turn, 0, number)
        tracker.finish(turn, None, number)
    assert list(tracker.programs)[:agents] == names and len(tracker.programs) == 3


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("step_tokens", [100, 900])
def test_rollouts_of_one_prompt_under_one_id_keep_their_kv_as_they_grow_apart(tracker, together, step_tokens):
    def rollout(number, steps):
        own = range(number << 20, (number << 20) + steps * step_tokens)
        return BlockPrompt((range(2000), own), 1, 2000 + len(own))

    for steps in range(12):
        turns = []
        for number in range(1, 9):
            turns.append(turn := tracker.arrive("a", rollout(number, steps), steps))
            tracker.admit(turn, 0, steps)
            if not together:
                tracker.finish(turn, Outcome(), steps)
        for turn in turns * together:
            tracker.finish(turn, Outcome(), steps)
        assert not steps or all(2 * turn.repeated_tokens >= turn.prompt_tokens for turn in turns)
    assert {turn.repeated_tokens for turn in turns} == {2000 + 10 * step_tokens}
    assert len({turn.context for turn in turns}) == 8 and not turns[0].program.rewrites


def test_side_contexts_expire_while_their_program_goes_on(tracker):
    serve(tracker, "a", prompt(30_000))
    serve(tracker, "a", prompt(500, 90_000))
    serve(tracker, "a", prompt(30_100), 90)
    tracker.review(101)
    assert tracker.take_ended() == ["a 1"] and list(tracker.contexts) == ["a"]


def test_a_context_known_only_to_the_engine_is_adopted_as_warm(tracker):
    tracker.reconcile({"a": 400}, 0)
    assert tracker.arrive("a", prompt(500), 1).repeated_tokens == 400


def test_an_adopted_program_keeps_its_contexts_apart(tracker):
    tracker.reconcile({"a": 400, "a 1": 9000}, 0)
    assert tracker.arrive("a", prompt(9100), 1).context.id == "a 1" == tracker.programs["a"].main.id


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
    assert [context.id for context in tracker.idle_from(1)] == ["c", "b"]
