"""Migrations between tiers."""

import pytest
from msgspec.structs import replace

from aginfer.protocol import ApplyFailedEvent
from aginfer_sglang.rank.nodes import lineage
from fake_cache import FakeCache

TEXT = "abcdef"


@pytest.fixture
def cache():
    """One unit in HBM, of three nodes."""
    cache = FakeCache()
    cache.tip = cache.turn("a", "ab", "abcd", TEXT)
    return cache


@pytest.fixture
def on_disk(cache):
    assert cache.migrate(TEXT, "disk", "hbm") == []
    return cache


def tiers(cache):
    return {text: tiers for text, (tiers, _) in cache.units().items()}


def locks(cache):
    return [unit.locked for unit in cache.state(with_units=True).units]


def test_a_unit_goes_down_the_tiers_and_up_again_and_leaves_nothing_behind(cache):
    for add, remove, now in [
        ("dram", "", "hbm+dram"),
        ("", "hbm", "dram"),
        ("disk", "dram", "disk"),
        ("dram", "", "dram+disk"),
        ("hbm", "dram disk", "hbm"),
        ("disk", "hbm", "disk"),
        ("hbm", "", "hbm+dram+disk"),
    ]:
        assert cache.migrate(TEXT, add, remove) == [] and cache.units() == {TEXT: (now, "a")}
        used = {tier: usage.used_tokens for tier, usage in cache.state(with_units=False).tiers.items()}
        assert used == {tier: 6 * (tier in now) for tier in used} and locks(cache) == [False]
    assert cache.migrate(TEXT, remove="hbm dram disk") == []
    assert not (cache.units() or cache.root.children or cache.disk)


@pytest.mark.parametrize(("add", "stages"), [("dram", ["hbm", "dram"]), ("disk", ["hbm", "hbm+dram", "disk"])])
def test_a_source_is_freed_only_after_its_copy_exists(cache, add, stages):
    assert cache.start(cache.migration(TEXT, add, "hbm")) == []
    for stage in stages[:-1]:
        cache.mover.advance()
        assert tiers(cache) == {TEXT: stage} and cache.mover.busy and locks(cache) == [True]
        cache.step()
    assert tiers(cache) == {TEXT: stages[-1]} and not cache.mover.busy


def test_a_failed_write_keeps_the_source_and_is_told_once(cache):
    cache.takes_writes, action = False, cache.migration(TEXT, "disk", "hbm")
    assert cache.start(action) == []
    cache.step()
    cache.step()
    assert cache.mover.take_failures() == [ApplyFailedEvent("batch", 0, action.hash, "copy_failed")]
    assert cache.finish() == [] and tiers(cache) == {TEXT: "hbm+dram"} and locks(cache) == [False]


def test_pages_that_the_store_has_evicted_are_written_again(cache):
    cache.migrate(TEXT, "disk")
    cache.disk.clear()
    assert cache.migrate(TEXT, "disk", "hbm dram") == cache.migrate(TEXT, "hbm") == []


REFUSALS = [
    ("unknown", lambda cache: cache.ledger.release("a")),
    ("stale", lambda cache: cache.turn("b", "ab")),
    ("no_such_tier", lambda cache: setattr(cache, "has_disk", False)),
    ("locked", lambda cache: setattr(cache.tip.parent.parent, "is_in_use", True)),
    ("locked", lambda cache: setattr(cache.insert(TEXT + "gh"), "is_writing", True)),
    ("locked", lambda cache: cache.queued.add("a")),
    ("not_leaf", lambda cache: cache.turn("b", TEXT + "gh")),
    ("tier_full", lambda cache: setattr(cache, "dram_capacity_tokens", 5)),
    ("tier_full", lambda cache: setattr(cache, "other_pools_have_room", False)),
]


@pytest.mark.parametrize(("reason", "change"), REFUSALS, ids=[reason for reason, _ in REFUSALS])
def test_a_refusal_changes_nothing(cache, reason, change):
    action = cache.migration(TEXT, "disk", "hbm")
    change(cache)
    before = cache.state(with_units=True)
    assert cache.start(action) == [reason]
    assert cache.state(with_units=True) == before and not cache.mover.busy


def test_an_action_that_is_repeated_is_refused(cache):
    action = cache.migration(TEXT, "dram", "hbm")
    assert cache.start(action, action) == ["locked"] and cache.finish() == []
    assert cache.start(action, replace(action, hash="other")) == ["stale", "unknown"]
    assert tiers(cache) == {TEXT: "dram"}


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("locked", lambda cache: setattr(cache.tip, "is_in_use", True)),
        ("locked", lambda cache: cache.queued.add("a")),
        ("not_leaf", lambda cache: cache.turn("b", "abcXX")),
        ("stale", lambda cache: cache.ledger.release("a")),
    ],
)
def test_a_source_that_is_wanted_while_its_copy_is_in_flight_stays(cache, reason, change):
    cache.start(cache.migration(TEXT, "dram", "hbm"))
    change(cache)
    assert cache.finish() == [reason] and all(node.in_hbm for node in lineage(cache.tip))


def test_a_unit_that_is_split_in_flight_moves_whole_and_takes_unowned_branches_along(cache):
    cache.start(cache.migration(TEXT, "dram", "hbm"))
    cache.insert("aXX")
    cache.insert(TEXT + "gh")
    assert cache.finish() == [] and tiers(cache) == {TEXT: "dram"} and cache.free_hbm_tokens == 100


@pytest.mark.parametrize("tier", ["dram", "disk"])
def test_a_batch_takes_a_whole_path_down_if_it_lists_the_leaf_first(cache, tier):
    cache.turn("b", "ab")
    leaf, top = (cache.migration(text, tier, "hbm") for text in (TEXT, "ab"))
    assert cache.start(top) == ["not_leaf"]
    assert cache.start(leaf, top) == cache.finish() == [] and tiers(cache) == {"ab": tier, TEXT: tier}


def test_a_parent_stays_if_its_child_fails_to_go(cache):
    cache.turn("b", "ab")
    cache.takes_writes = False
    assert cache.start(cache.migration(TEXT, "disk", "hbm"), cache.migration("ab", "dram", "hbm")) == []
    assert cache.finish() == ["copy_failed", "not_leaf"] and set(tiers(cache).values()) == {"hbm+dram"}


def test_a_unit_is_not_dropped_from_above_a_ghost(cache):
    cache.spill(cache.tip)
    assert cache.migrate("abcd", remove="hbm") == ["not_leaf"]


def test_room_is_made_from_unowned_kv_and_second_copies_only(cache):
    cache.dram_capacity_tokens = 10
    cache.turn("b", "BBBB")
    cache.turn("c", "CCCC")
    cache.insert("xx", "dram")
    assert cache.migrate("BBBB", "dram") == cache.migrate("CCCC", "dram", "hbm") == []
    assert cache.migrate(TEXT, "dram", "hbm") == []
    assert cache.migrate("BBBB", "dram", "hbm") == ["tier_full"]
    assert tiers(cache) == {TEXT: "dram", "BBBB": "hbm", "CCCC": "dram"}


@pytest.mark.parametrize(("owned", "reasons"), [(4, []), (5, ["tier_full"])])
def test_a_load_evicts_unowned_kv_only_if_that_makes_it_fit(cache, owned, reasons):
    cache.hbm_capacity_tokens = 10
    cache.migrate(TEXT, "dram", "hbm")
    cache.turn("b", "B" * owned)
    unowned = cache.insert("xxxx")
    assert cache.migrate(TEXT, "hbm") == reasons and unowned.in_hbm == bool(reasons)
    assert tiers(cache)["B" * owned] == "hbm"


@pytest.mark.parametrize(
    ("reason", "name", "value"),
    [
        ("too_short", "shortest_disk_read_tokens", 7),
        ("tier_full", "dram_capacity_tokens", 5),
        ("locked", "takes_reads", False),
    ],
)
def test_a_read_that_cannot_start_keeps_the_ghost(on_disk, reason, name, value):
    setattr(on_disk, name, value)
    assert on_disk.migrate(TEXT, "hbm", "disk") == [reason] and tiers(on_disk) == {TEXT: "disk"}


def test_a_read_brings_the_ghosts_above_it_too(on_disk):
    on_disk.spill(on_disk.turn("b", "ab"))
    assert on_disk.migrate(TEXT, "dram") == [] and on_disk.reads == [TEXT]
    assert on_disk.units() == {"ab": ("dram+disk", "ab"), TEXT: ("dram+disk", "a")}


def test_a_claim_ends_where_the_store_has_lost_a_page(on_disk):
    on_disk.disk.remove("abcd")
    assert on_disk.migrate(TEXT, "hbm") == ["copy_failed"] and tiers(on_disk) == {"abc": "dram+disk"}


def test_a_read_for_a_program_that_ends_meanwhile_loads_nothing(on_disk):
    on_disk.start(on_disk.migration(TEXT, "hbm"))
    on_disk.ledger.release("a")
    assert on_disk.finish() == ["stale"] and on_disk.free_hbm_tokens == 100


def test_a_read_that_a_request_overtakes_succeeds(on_disk):
    on_disk.start(on_disk.migration(TEXT, "hbm"))
    on_disk.insert(TEXT + "gh")
    assert on_disk.finish() == [] and tiers(on_disk) == {TEXT: "hbm+disk"}


@pytest.mark.parametrize(
    ("ends", "reads"),
    [([], [TEXT]), (["ab", "ef"], [TEXT]), (["cd", "ef"], ["abcd", "ef"])],
    ids=["none", "spare", "stem"],
)
def test_a_read_is_split_where_a_needed_window_or_state_ends(on_disk, ends, reads):
    for ghost in lineage(on_disk.tip):
        ghost.tag.resumes_on_disk = ghost.key in ends
    assert on_disk.migrate(TEXT, "dram") == [] and on_disk.reads == reads and tiers(on_disk) == {TEXT: "dram+disk"}
