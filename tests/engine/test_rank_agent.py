"""One rank's answers to the HTTP processes' commands."""

import pytest
from msgspec import msgpack

from aginfer.protocol import DEFAULT_THRESHOLDS, PAUSE_TTL_S, Hint, Mark, MigrateReply, Skipped, Thresholds
from aginfer.rules import UNHINTED, Priority
from aginfer_sglang.messages import Answer, Migrate, Order, PutHints, PutMarks, PutThresholds, Report
from aginfer_sglang.rank.agent import RankAgent
from fake_cache import FakeCache, Tails

REPORT = Report(with_units=True)


@pytest.fixture
def cache():
    return FakeCache()


@pytest.fixture
def ask(cache):
    """Of the second of two data-parallel ranks."""
    agent = RankAgent(1, cache, cache.state)
    return lambda command, now=0.0: msgpack.decode(agent.handle(msgpack.encode(Order(now, command))), type=Answer)


def test_a_report_has_units_only_if_asked(cache, ask):
    cache.turn("a", "abcd")
    report = ask(REPORT)
    assert (report.generation, report.page_size, report.bytes_per_token) == (1, 1, 8)
    assert [unit.contexts for unit in report.state.units] == [("a",)] and ask(Report(False)).state.units == []


def test_hints_and_pauses_expire_by_the_commands_time(cache, ask):
    assert ask(PutHints([Hint("a", 2.0, 7, 10.0)]), now=1000.0) is None
    ask(PutMarks([Mark("a", "paused")]), now=1000.0)
    for after_s, priorities in [(9.9, {"a": Priority(True, 2.0)}), (10, {"a": Priority(True, 0.0)}), (PAUSE_TTL_S, {})]:
        report = ask(REPORT, now=1000.0 + after_s)
        assert (cache.order.priorities, report.paused, report.max_stamp) == (priorities, list(priorities), 7)


def test_a_hint_that_was_overtaken_is_ignored(cache, ask):
    ask(PutHints([Hint("a", 2.0, 7, 10.0)]))
    ask(PutHints([Hint("a", 1.0, 6, 10.0)]))
    assert cache.order.priorities == {"a": Priority(False, 2.0)}


def test_eviction_takes_the_unhinted_then_the_idle_the_paused_and_the_queued(cache, ask):
    tips = {program: cache.turn(program, "sys" + program) for program in "qpiu"}
    ask(PutHints([Hint("i", 9.0, 1, 10.0), Hint("p", 2.0, 1, 10.0), Hint("q", 1.0, 1, 10.0)]))
    ask(PutMarks([Mark("p", "paused"), Mark("i", "paused"), Mark("i", "active")]))
    cache.order.queued_contexts = lambda: {"q"}
    cache.order.begin_walk()
    assert sorted(tips, key=lambda program: cache.order.worth(tips[program])) == list("uipq")
    assert cache.order.worth(tips["u"].parent) == cache.order.worth(tips["q"]) > UNHINTED


def test_an_ended_program_loses_its_kv_its_hint_and_its_pause(cache, ask):
    cache.turn("a", "abcd")
    ask(PutHints([Hint("a", 2.0, 1, 10.0)]))
    ask(PutMarks([Mark("a", "paused"), Mark("a", "ended"), Mark("stranger", "ended")]))
    report = ask(REPORT)
    assert not (report.state.units or report.paused or cache.order.priorities)


def test_thresholds_that_defer_do_not_replace_those_that_were_set(ask):
    first, second = Thresholds(0.1, 0.2, 0.3), Thresholds(0.4, 0.5, 0.6)
    assert ask(REPORT).thresholds == DEFAULT_THRESHOLDS
    for thresholds, unless_set, now in [(first, True, first), (second, True, first), (second, False, second)]:
        ask(PutThresholds(thresholds, unless_set))
        assert ask(REPORT).thresholds == now


def test_each_crossing_is_told_once_and_a_level_is_left_only_at_the_threshold_below(cache, ask):
    ask(PutThresholds(Thresholds(0.2, 0.4, 0.6)))
    for tokens, levels in [
        (30, []),
        (50, ["high"]),
        (50, []),
        (70, ["critical"]),
        (50, []),
        (30, ["high"]),
        (10, ["ok"]),
    ]:
        cache.turn("a", "a" * tokens)
        assert [event.level for event in ask(REPORT).events] == levels


def test_a_rank_carries_out_its_own_actions_and_reports_a_late_failure_once(cache, ask):
    cache.turn("a", "AAAA")
    cache.turn("b", "BBBB")
    cache.takes_writes = False
    ours, theirs = cache.migration("AAAA", "disk", rank=1), cache.migration("BBBB", "disk")
    assert ask(Migrate(5, [99, 1], [theirs, ours])).reply == MigrateReply([ours.hash], [])
    cache.step()
    cache.step()
    [event] = ask(REPORT).events
    assert (event.batch_id, event.rank, event.hash, event.reason) == (5, 1, ours.hash, "copy_failed")
    assert ask(REPORT).events == [] and cache.units()["BBBB"] == ("hbm", "b")


@pytest.mark.parametrize(("is_managed", "generation", "reason"), [(False, 1, "no_such_tier"), (True, 0, "stale")])
def test_a_hinted_rank_refuses_migrations_and_so_does_a_flushed_one(cache, ask, is_managed, generation, reason):
    cache.turn("a", "abcd")
    cache.is_managed, action = is_managed, cache.migration("abcd", remove="hbm", rank=1)
    assert ask(Migrate(5, [1, generation], [action])).reply == MigrateReply([], [Skipped(action.hash, reason)])
    assert cache.units() == {"abcd": ("hbm", "a")}


def test_kv_that_no_turn_could_resume_from_is_not_reported_as_owned(cache, ask):
    cache.tails = [pool := Tails()]
    pool.lost = {cache.turn("a", "ab", "abcde")}
    state = ask(REPORT).state
    assert [unit.tokens for unit in state.units] == [2] and state.tiers["hbm"].unowned_tokens == 3
