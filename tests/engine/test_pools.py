"""Which windows and recurrent states a program needs."""

import pytest

from aginfer_sglang.rank.pools import is_whole, max_contexts, needed, ranked
from fake_cache import FakeCache, Tails, prefix


def needs(pool, cache):
    return {prefix(node) for node, _ in needed(pool, cache.ledger)}


def test_a_state_is_needed_at_the_end_of_each_unit_and_of_the_last_prompt():
    cache = FakeCache()
    cache.turn("a", "sys", "sysA", "sysAA", "sysAAA")
    cache.turn("b", "sysB")
    cache.insert("sysX")
    assert needs(Tails(), cache) == {"sys", "sysAA", "sysAAA", "sysB"}


def test_a_window_is_needed_with_slack_but_is_whole_without():
    cache, pool = FakeCache(), Tails(window=2)
    for text in ("ab", "abcd"):
        cache.insert(text)
    tip = cache.turn("a", "abcdef")
    assert needs(pool, cache) == {"abcd", "abcdef"}
    pool.lost = {tip.parent}
    assert is_whole(pool, tip) and not is_whole(pool, tip.parent)


def test_a_prompts_end_that_its_program_no_longer_owns_is_not_needed():
    cache = FakeCache()
    tip = cache.turn("a", "ab", "abcd", "abcdef")
    cache.leave_tree(tip)
    cache.leave_tree(tip.parent)
    assert needs(Tails(), cache) == {"ab"}


def test_tails_rank_by_the_best_end_that_needs_them_and_then_by_age():
    cache, worths = FakeCache(), {"sys": (0, 0.0), "sysA": (1, 5.0), "sysB": (0, 9.0), "CC": (0, 9.0)}
    for program, text in [("c", "CC"), ("a", "sysA"), ("b", "sysB")]:
        cache.turn(program, text)
    order = ranked(Tails(window=2), cache.ledger, lambda end: worths[prefix(end)])
    assert list(map(prefix, order)) == ["CC", "sysB", "sysA", "sys"]
    assert list(order.values()) == [(0, 9.0)] * 2 + [(1, 5.0)] * 2


@pytest.mark.parametrize(
    ("lost_states", "lost_windows", "end"),
    [([], [], "abcdef"), (["cd"], [], "abcdef"), (["ef"], [], "abcd"), ([], ["cd"], "ab"), (["ef"], ["ab"], None)],
)
def test_a_claim_is_cut_back_to_where_every_pool_can_resume(lost_states, lost_windows, end):
    states, windows = Tails(), Tails(window=3)
    cache = FakeCache(tails=[states, windows])
    cache.turn("a", "ab", "abcd", "abcdef")
    nodes = {node.key: node for node in cache.root.subtree()}
    states.lost, windows.lost = {nodes[key] for key in lost_states}, {nodes[key] for key in lost_windows}
    cache.release_unusable()
    assert list(cache.units()) == ([end] if end else [])


def test_a_tail_in_dram_is_enough_to_resume():
    cache = FakeCache(tails=[pool := Tails()])
    pool.only_in_dram = {cache.turn("a", "ab")}
    cache.release_unusable()
    assert list(cache.units()) == ["ab"]


@pytest.mark.parametrize(
    ("has_pools", "is_saved", "is_kept"), [(True, True, True), (True, False, False), (False, False, True)]
)
def test_a_ghost_is_kept_only_with_its_tail_on_disk(has_pools, is_saved, is_kept):
    cache = FakeCache(tails=[Tails()] * has_pools)
    tip = cache.turn("a", "ab", "abcd")
    tip.tag.resumes_on_disk = is_saved
    cache.spill(tip)
    cache.release_unusable()
    assert list(cache.units()) == ["ab", "abcd"][: 1 + is_kept]


def test_max_contexts_is_what_the_tightest_pool_holds_at_the_present_average():
    cache, states, windows = FakeCache(), Tails(cache_slots=30), Tails(window=2, cache_slots=40)
    assert max_contexts([states], cache.ledger) is None
    cache.turn("a", "AAA", "AAAAAA")
    cache.turn("b", "BBBB")
    cache.spill(cache.turn("c", "CCCC"))
    limits = [max_contexts(pools, cache.ledger) for pools in ([], [states], [windows], [states, windows])]
    assert limits == [None, 30 * 2 // 3, 40 * 2 // 10, 8]
