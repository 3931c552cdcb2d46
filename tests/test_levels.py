import pytest

from aginfer import levels
from aginfer.levels import Demands
from aginfer.protocol import SGLANG_VERSION, Support


@pytest.mark.parametrize(
    ("pools", "level"),
    [
        (["attention"], "managed"),
        (["latent", "state", "draft"], "managed"),
        (["attention", "window"], "managed"),
        (["attention", "window", "window"], "hinted"),
        (["attention", "window", "state"], "hinted"),
        (["latent", "indexer"], "managed"),
        (["APoolOfNextYear"], "hinted"),
        (["window"], "gated"),
        (["attention", "ring"], "gated"),
    ],
)
def test_an_unknown_pool_lowers_the_level(pools, level):
    assert levels.of_pools(pools).level == level


def test_the_lowest_level_gives_the_reason():
    found = [Support("managed", "a"), Support("gated", "b"), Support("hinted", "c"), Support("gated", "d")]
    assert levels.lowest(found) == Support("gated", "b")


@pytest.mark.parametrize(
    ("demands", "level", "obstacles", "words"),
    [
        (Demands(), "gated", {}, None),
        (Demands("hinted", "q6", disk=True), "hinted", {}, None),
        (Demands("managed"), "hinted", {}, ["--require-level", "the reason"]),
        (Demands(codec="q6", one_copy=False), "gated", {}, None),
        (Demands(codec="exact"), "gated", {"no_codec": "an obstacle"}, ["--kv-codec", "an obstacle"]),
        (Demands(disk=True), "gated", {}, ["--disk-gb", "the reason"]),
        (Demands(codec="q6"), "managed", {"no_codec": "an obstacle"}, ["--kv-codec", "an obstacle"]),
        (Demands(disk=True), "managed", {"no_disk": "an obstacle"}, ["--disk-gb", "an obstacle"]),
        (Demands(), "managed", {"no_codec": "an obstacle", "no_disk": "an obstacle"}, None),
    ],
)
def test_what_is_asked_for_and_lacking_is_named_with_its_cause(monkeypatch, demands, level, obstacles, words):
    for name, value in demands.variables().items():
        monkeypatch.setenv(name, value)
    unmet = Demands.from_variables().unmet(Support(level, "the reason"), **obstacles)
    assert all(word in unmet for word in words) if words else unmet is None


def test_another_sglang_is_gated_unless_it_is_allowed(monkeypatch):
    monkeypatch.delenv("AGINFER_ALLOW_UNTESTED_SGLANG", raising=False)
    assert [levels.of_version(version).level for version in (SGLANG_VERSION, "9.9")] == ["managed", "gated"]
    monkeypatch.setenv("AGINFER_ALLOW_UNTESTED_SGLANG", "1")
    assert levels.of_version("9.9").level == "managed"


def test_one_copy_grows_every_pool_alike_in_the_same_bytes():
    assert levels.one_copy_gain([(100, 8)]) == 8
    gain = levels.one_copy_gain([(90, 4), (10, 1)])
    assert gain * (90 + 4 * 10) == pytest.approx(4 * 100)


def test_options_that_spread_kv_over_ranks_rule_out_one_copy():
    assert levels.why_no_one_copy({"pp_size": 1, "attn_dp_size": 2, "disaggregation_mode": "prefill"}) is None
    assert "--dcp-size is 2" in levels.why_no_one_copy({"dcp_size": 2})


@pytest.mark.parametrize(("value", "is_on"), [("", True), ("1", True), ("0", False), ("False ", False)])
def test_one_copy_is_on_unless_it_is_switched_off(monkeypatch, value, is_on):
    monkeypatch.setenv("AGINFER_ONE_COPY", value)
    assert Demands.from_variables().one_copy is is_on
    monkeypatch.setenv("AGINFER_ONE_COPY", "perhaps")
    with pytest.raises(ValueError, match="AGINFER_ONE_COPY is 'perhaps'"):
        Demands.from_variables()


def test_variables_count(monkeypatch):
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "rust")
    assert levels.of_variables().level == "gated"
