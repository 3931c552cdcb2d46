"""Who owns which nodes, and the units and sizes that are reported for them."""

import random

import pytest

from aginfer.protocol import TierUsage
from aginfer_sglang.rank import ledger as ledger_module
from aginfer_sglang.rank.nodes import lineage
from fake_cache import FakeCache, prefix


@pytest.fixture
def cache():
    return FakeCache()


def reported(cache):
    return cache.state(with_units=True).units


def test_claims_follow_splits(cache):
    cache.turn("a", "sysAAA")
    cache.turn("b", "sysBB")
    cache.insert("sysAx")
    assert cache.units() == {"sys": ("hbm", "ab"), "sysAAA": ("hbm", "a"), "sysBB": ("hbm", "b")}
    top, *below = reported(cache)
    assert (top.parent, top.tokens) == (None, 3)
    assert [(unit.parent, unit.tokens) for unit in below] == [(top.hash, 3), (top.hash, 2)]


def test_a_units_name_does_not_depend_on_where_the_tree_splits_it(cache):
    cache.turn("a", "abcdef")
    before, other = reported(cache), FakeCache()
    cache.insert("abx")
    other.turn("a", "a", "abcd", "abcdef")
    assert reported(cache) == reported(other) == before


def test_units_merge_when_an_owner_leaves(cache):
    cache.turn("a", "sysAAA")
    cache.turn("b", "sysBB")
    assert len(cache.units()) == 3
    cache.ledger.release("b")
    cache.ledger.release("nobody")
    assert cache.units() == {"sysAAA": ("hbm", "a")} and reported(cache)[0].tokens == 6


def test_a_program_keeps_its_last_turn_until_the_next_has_ended(cache):
    cache.turn("a", "sysOLD")
    cache.ledger.follow("next", "a", cache.insert("sysNEW"))
    cache.ledger.settle("a request that reached no node")
    assert set(cache.units()) == {"sys", "sysOLD", "sysNEW"}
    cache.ledger.settle("next")
    assert set(cache.units()) == {"sysNEW"}


def test_past_the_limit_the_longest_idle_program_is_released(cache, monkeypatch):
    monkeypatch.setattr(ledger_module, "MAX_CONTEXTS", 2)
    for program in "abac":
        cache.turn(program, program * 2)
    assert set(cache.units()) == {"aa", "cc"}


def test_a_claim_ends_above_a_node_that_is_in_no_tier(cache):
    tip = cache.turn("a", "ab", "abcd", "abcdef")
    cache.spill(tip)
    assert cache.ledger.ends_on_disk("a")
    cache.leave_tree(tip.parent)
    assert cache.units() == {"ab": ("hbm", "a")} and not cache.ledger.ends_on_disk("a")


def test_only_owned_text_becomes_a_ghost(cache):
    text, image, unowned = cache.turn("a", "aa"), cache.turn("b", "bb"), cache.insert("cc")
    image.is_text = False
    for node in (text, image, unowned):
        cache.spill(node)
    assert cache.units() == {"aa": ("disk", "a")}
    cache.ledger.release("a")
    cache.insert("aa")
    assert not cache.units() and not cache.root.tag.ghosts


@pytest.mark.parametrize("page_size", [1, 2])
@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("abcdefgh", {"abcdefgh": "hbm+disk"}),
        ("abcdefghij", {"abcdefgh": "hbm+disk"}),
        ("abcd", {"abcd": "hbm+disk", "abcdefgh": "disk"}),
        ("ab", {"ab": "hbm+disk", "abcdefgh": "disk"}),
        ("abcdefXX", {"abcdef": "hbm+disk", "abcdefgh": "disk"}),
        ("XX", {"abcdefgh": "disk"}),
    ],
)
def test_ghosts_revive_as_far_as_the_tree_grows_over_them(page_size, text, units):
    cache = FakeCache(page_size=page_size)
    for node in list(lineage(cache.turn("a", "abcd", "abcdefgh"))):
        cache.spill(node)
    [before] = reported(cache)
    cache.insert(text)
    assert cache.units() == {end: (tiers, "a") for end, tiers in units.items()}
    assert reported(cache)[-1].hash == before.hash and sum(unit.tokens for unit in reported(cache)) == 8


@pytest.mark.parametrize("stays", ["", "ab"])
def test_ghosts_revive_when_the_new_node_is_split_as_it_is_added(cache, monkeypatch, stays):
    if stays:
        cache.insert(stays)
    cache.spill(cache.turn("a", "abcdef"))
    with monkeypatch.context() as unheard:
        unheard.setattr(cache.ledger, "on_grow", lambda parent: None)
        tip = cache.insert("abcdef")
        cache.insert("abcd")
    cache.ledger.on_grow(tip.parent)
    assert cache.units()["abcdef"] == ("hbm+disk", "a") and not cache.ledger.ends_on_disk("a")


def test_a_revived_node_takes_over_as_tip_and_stem(cache):
    for node in list(lineage(cache.turn("a", "ab", "abcd"))):
        node.tag.resumes_on_disk = True
        cache.spill(node)
    tip, [claim] = cache.insert("abcd"), cache.ledger.claims()
    assert (claim.tip, claim.stem) == (tip, tip.parent) and not cache.ledger.ends_on_disk("a")
    assert tip.tag.resumes_on_disk and tip.parent.tag.resumes_on_disk


def test_the_oldest_ghosts_are_forgotten_when_the_disk_cannot_hold_them(cache):
    for program in "abc":
        cache.spill(cache.turn(program, program * 4))
    cache.insert("cc")
    cache.ledger.trim_ghosts(10)
    assert "aaaa" in cache.units()
    cache.ledger.trim_ghosts(9)
    assert set(cache.units()) == {"bbbb", "cc", "cccc"}


def test_sizes_tell_owned_from_locked_and_unowned(cache):
    cache.turn("a", "aa", "aaaaa").parent.is_in_use = True
    cache.insert("xxxxxxx")
    cache.insert("yy", "dram")
    cache.spill(cache.turn("b", "bbbb"))
    cache.spill(cache.insert("z"))
    state = cache.state(with_units=True)
    assert state.tiers == {
        "hbm": TierUsage(100, 12, 2, 7),
        "dram": TierUsage(100, 2, 0, 2),
        "disk": TierUsage(1000, 5, 0, 1),
    }
    assert [unit.locked for unit in state.units] == [True, False]
    brief = cache.state(with_units=False)
    assert (brief.tiers, brief.units) == (state.tiers, [])


@pytest.mark.parametrize("seed", range(10))
def test_units_always_cover_each_programs_path_exactly(cache, seed):
    rng = random.Random(seed)
    for _ in range(200):
        program, text, dice = rng.choice("abcd"), "".join(rng.choices("xy", k=rng.randint(1, 6))), rng.random()
        leaves = [node for node in cache.root.subtree()[:-1] if not node.children]
        if dice < 0.25:
            cache.turn(program, text)
        elif dice < 0.35:
            cache.insert(text)
        elif dice < 0.4:
            cache.ledger.release(program)
        elif dice < 0.45:
            cache.ledger.trim_ghosts(4)
        elif leaves:
            rng.choice([cache.spill] * 4 + [cache.leave_tree])(rng.choice(leaves))
        units = reported(cache)
        assert len({unit.hash for unit in units}) == len(units) and all(unit.tiers for unit in units)
        assert all(unit.parent in [None, *(each.hash for each in units[:at])] for at, unit in enumerate(units))
        for claim in cache.ledger.claims():
            assert sum(unit.tokens for unit in units if claim.context in unit.contexts) == len(prefix(claim.tip))
