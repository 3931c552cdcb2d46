from aginfer.protocol import Mark
from aginfer.scheduler.migrations import IN_ENGINE_VALUE, NEXT_VALUE


def test_the_ranking(full):
    full.serve("long-idle", 2000)
    full.clock.now = 1000
    full.serve("idle-small", 2000)
    full.serve("idle-large", 9000)
    full.serve("evicted", 2000, tier=None)
    full.serve("in-line", 2000, cached=1000)
    full.serve("next", 2000)
    full.run("running-small", 4000)
    for name in ("in-line", "next"):
        full.arrive(name, 2100)
    full.max_stamp = 100
    values = full.values()
    del values["resident"]
    assert sorted(values, key=values.get)[:2] == ["long-idle", "in-line"]
    assert {"idle-small", "idle-large"} == set(sorted(values, key=values.get)[2:4])
    assert sorted(values, key=values.get)[4:] == ["next", "running-small", "busy"]
    assert NEXT_VALUE <= values["next"] < IN_ENGINE_VALUE <= values["running-small"]
    assert full.passes[-1].marks == [Mark("next", "paused")]


def test_hints_are_renewed_but_not_repeated(full):
    assert ["busy" in full.values(at) for at in (9, 11, 12)] == [False, True, False]


def test_stamps_continue_above_the_engines(full):
    full.max_stamp = 700
    assert {hint.stamp for hint in full.decide().hints} == {701}


def test_an_end_is_passed_on_for_every_context(full):
    full.serve("a", 5000)
    full.serve("a", 500, text="title")
    full.tracker.end("a", full.clock.now)
    assert full.decide().marks == [Mark("a", "ended"), Mark("a 1", "ended")]


def test_one_shot_requests_lose_their_worth_and_agents_keep_theirs(full):
    for _ in range(5):
        full.serve("agent", 2000, tier=None)
        full.clock.now += 5
    for number in range(120):
        full.serve(f"once{number}", 2000)
        full.decide(full.clock.now + 0.25)
    full.serve("agent", 2000)
    values = full.values(full.clock.now + 4)
    assert values["agent"] > 5 * values["once119"]
    full.decide(full.clock.now + 61)
    assert set(full.tracker.programs) == {"busy", "resident", "agent"}


def test_blind_the_gate_opens_and_only_traffic_makes_hints(full):
    full.serve("idle", 5000)
    full.send("cold", 5000)
    decisions = full.policy.decide(None, full.clock.now)
    assert [(each.turn.program.id, each.grounds) for each in decisions.admissions] == [("cold", "open")]
    assert {hint.context for hint in decisions.hints} == {"busy", "cold"}
    assert decisions.marks == decisions.migrations == []
