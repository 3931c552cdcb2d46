from aginfer.policy.ranking import HELD_VALUE, IN_ENGINE_VALUE
from aginfer.protocol import Mark


def test_the_ranking(full):
    full.serve("long idle", 2000)
    full.now = 50
    full.serve("idle small", 2000)
    full.serve("idle large", 9000)
    full.serve("evicted", 2000, tier=None)
    full.arrive("held", 5000)
    full.run("running small", 1000)
    values = full.values()
    assert sorted(values, key=values.get) == ["long idle", "idle small", "idle large", "held", "running small", "busy"]
    assert values["held"] == HELD_VALUE and values["running small"] >= IN_ENGINE_VALUE


def test_hints_are_renewed_but_not_repeated(full):
    assert list(full.values()) == ["busy"]
    full.now = 9
    assert full.values() == {}
    full.now = 11
    assert list(full.values()) == ["busy"]


def test_stamps_continue_above_the_engines(full):
    full.max_stamp = 700
    assert [hint.stamp for hint in full.decide().hints] == [701]


def test_an_end_is_passed_on(full):
    full.serve("a", 100)
    full.tracker.end("a", full.now)
    assert full.decide().marks == [Mark("a", "ended")]


def test_blind_the_gate_opens_and_only_traffic_makes_hints(full):
    full.serve("idle", 5000)
    full.arrive("cold", 5000)
    decisions = full.policy.decide(None, full.tracker, [], full.now)
    assert [entry.grounds for entry in decisions.gate.admissions] == ["open"]
    assert {hint.program for hint in decisions.hints} == {"busy", "cold"}
    assert decisions.marks == decisions.migrations == []
