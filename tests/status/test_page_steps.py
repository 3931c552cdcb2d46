import pytest

from aginfer.protocol import Support
from aginfer.scheduler.programs import PLAIN_TERMS, Outcome, Terms, TrafficClass
from page_world import PageWorld

HEALTHY = "Healthy", "good"


@pytest.fixture
def world():
    return PageWorld()


def test_a_class_at_its_cap_is_late_against_its_own_target_and_is_told_so(world):
    capped = TrafficClass("capped", target_wait_s=2, max_running=1)
    world.classes.append(capped)
    first = world.run("first", 100, terms=Terms(capped))
    world.send("second", 100, terms=Terms(capped))
    world.elapse(5)
    assert world.status() == [("Waits are over target", "warning")]
    assert [(each["held"], each["longest_s"], each["is_late"]) for each in world.read()["classes"]] == [
        (0, 0, False),
        (1, 5, True),
    ]
    world.loop.finish(first, Outcome())
    world.elapse(1)
    (step,) = world.read()["next_steps"]
    assert world.read()["classes"][1]["on_time_share"] == 0
    assert step.title == "Raise `max_running`" and "the class `capped`" in step.detail


def test_a_capped_class_that_is_on_time_is_not_blamed_for_anothers_trouble(world):
    capped = TrafficClass("capped", target_wait_s=300, max_running=1)
    world.classes.append(capped)
    world.run("first", 100, terms=Terms(capped))
    for number in range(5):
        world.send(f"capped-{number}", 100, terms=Terms(capped))
    world.elapse(5)
    assert world.status() == [HEALTHY] and world.steps() == []
    overload(world, turns=10, seconds=70)
    step, _ = world.read()["next_steps"]
    assert step.title == "Add a disk tier" and "the class `default` wait for memory" in step.detail


def overload(world, turns=20, seconds=3, terms=PLAIN_TERMS):
    world.crowd(owed_s=100)
    world.policy.settings.line_share = 0.001
    for number in range(turns):
        world.send(f"cold-{number}", 9000, terms=terms)
    world.elapse(seconds)


def limit_wear(world, allowance_tokens):
    world.reported["disk_allowance_tokens"] = allowance_tokens
    world.reported["disk_limit_bytes_per_day"] = allowance_tokens and 10**13


@pytest.mark.parametrize(
    ("disk_tokens", "used_tokens", "allowance_tokens", "step"),
    [
        (0, 0, None, "Add a disk tier"),
        (1000, 990, None, "Give the disk tier more room"),
        (10**6, 500, 10, "Allow the disk more writes"),
        (1000, 0, None, "Give the cache more DRAM"),
    ],
)
def test_the_next_step_for_want_of_memory(world, disk_tokens, used_tokens, allowance_tokens, step):
    world.disk_tokens = disk_tokens
    limit_wear(world, allowance_tokens)
    if used_tokens:
        world.serve("stored", used_tokens, "disk")
    assert world.steps() == []
    overload(world)
    assert world.status() == [("Overloaded", "warning")] and world.steps() == [step, "Use a KV codec"]
    for codec, further in (("exact", ["Consider a lossy codec"]), ("q6", [])):
        world.loop.view.state.support = Support(codec=codec)
        assert world.steps() == [step, *further]


def test_a_broken_disk_is_to_be_mended_and_not_made_up_for(world):
    world.reported["disk_fault"] = "its folder cannot be written"
    overload(world)
    assert ("The disk tier is out of use", "warning") in world.status() and world.steps() == ["Mend the disk tier"]


def test_an_outage_is_not_time_at_the_gate():
    world = PageWorld(target_wait_s=5)
    running = world.run("long", 14_000)
    world.serve("warm", 2000)
    held = world.send("warm", 2100)
    world.go_silent(10)
    assert world.read()["programs"]["rows"][0]["held_for"] == "no_state" and world.steps() == []
    world.loop.finish(running, None)
    world.elapse(4)
    assert held.admitted_at and world.steps() == [] and world.read()["classes"][0]["cause"] == "no_state"


def test_a_full_line_in_a_batch_class_is_no_alarm(world):
    world.classes.append(batch := TrafficClass("batch", target_wait_s=600))
    overload(world, turns=400, seconds=610, terms=Terms(batch))
    reading = world.read()
    assert reading["load"]["ratio"] > 1 and reading["classes"][1]["longest_s"] > 600
    assert world.status() == [HEALTHY] and world.steps() == []
    assert not reading["load"]["is_overloaded"] and not reading["classes"][1]["is_late"]


@pytest.mark.parametrize(
    ("is_overloaded", "missing", "is_blamed"), [(False, 1, True), (True, 1, False), (True, 30, True)]
)
def test_misses_are_put_down_to_the_template_unless_evictions_explain_them(world, is_overloaded, missing, is_blamed):
    for number in range(30):
        world.serve(f"agent-{number}", 100)
    for number in range(missing):
        world.tracker.programs[f"agent-{number}"].main.hit_shares = 0.1, 0.1
    if is_overloaded:
        overload(world)
    (row,) = world.read(search="agent-0")["programs"]["rows"]
    assert ("Check the chat template" in world.steps()) == ("template" in row["note"]) == is_blamed


def test_a_turn_that_is_late_in_an_engine_with_room_is_not_blamed_on_capacity():
    world = PageWorld(target_wait_s=2)
    world.metrics.count_stream(world.send("long", 3000))
    world.elapse(4)
    assert world.steps() == ["Allow a longer wait, or use a faster engine"]


def test_an_allowance_that_covers_a_program_is_not_the_limit_however_large_memory_is(world):
    for number in range(10):
        world.serve(f"p{number}", 100)
    world.disk_tokens = 10**6
    for allowance_tokens, is_reached in ((500, False), (50, True)):
        limit_wear(world, allowance_tokens)
        world.decide()
        assert world.read()["wear"]["is_limit_reached"] == is_reached


def test_an_overload_names_a_wait_only_if_one_is_expected(world):
    world.run("resident", 900_000)
    world.elapse(1)
    assert world.read()["status"][0].detail.endswith("within the target wait.")
    overload(world)
    assert "A cold turn can expect to wait" in world.read()["status"][0].detail


def test_a_gated_engine_is_not_offered_a_disk(world):
    overload(world)
    world.loop.view.state.support = Support("gated")
    assert world.steps() == ["Give the engine a larger cache", "Use a KV codec"]


def test_a_full_gpu_is_not_blamed_on_the_cache():
    world = PageWorld(target_wait_s=5)
    world.queued = 1
    world.run("long", 14_000)
    world.serve("warm", 2000)
    world.send("warm", 2100)
    world.elapse(8)
    assert world.read()["classes"][0]["cause"] == "engine_full"
    assert world.steps() == ["Add a replica, or run fewer agents"]


@pytest.mark.parametrize(
    ("others", "step"), [("default", "Add a replica"), ("other", "Raise the class's `weight`, or add a replica")]
)
def test_a_weight_is_to_be_raised_only_against_another_class(others, step):
    world = PageWorld(target_wait_s=1)
    world.classes.append(TrafficClass("other"))
    world.run("busy", 100, terms=Terms(TrafficClass(others), "theirs"))
    world.send("theirs", 100, terms=Terms(TrafficClass(others), "theirs"))
    world.send("first", 5000, terms=Terms(key="mine"))
    world.send("second", 2000, terms=Terms(key="mine"))
    world.elapse(2)
    assert world.read()["classes"][0]["cause"] == "fair_share" and world.steps() == [step]


def test_an_engine_that_was_restarted_to_report_hits_is_not_asked_to_again(world):
    world.metrics.history.open.totals.update(repeated_tokens=1000, untold_tokens=1000)
    world.elapse(3)
    assert world.steps() == ["Find out whether the cache thrashes"]
    world.go_silent(3)
    world.elapse(6)
    assert world.steps() == []


@pytest.mark.parametrize(
    ("limit_bytes", "text"), [(1e12 - 1, "1.0 TB"), (999e9, "999 GB"), (5e7, "0.05 GB"), (1.5e16, "15,000.0 TB")]
)
def test_a_size_is_written_without_an_exponent(world, limit_bytes, text):
    world.disk_tokens = 10**6
    world.reported.update(disk_allowance_tokens=0, disk_limit_bytes_per_day=limit_bytes)
    overload(world)
    assert f"its limit of {text} a day" in world.read()["next_steps"][0].detail


def test_an_observer_that_sees_rebuilds_is_told_to_schedule(world):
    world.loop.mode = "observe"
    world.metrics.history.open.totals["rebuild_s"] = 3
    world.elapse(10)
    assert world.read()["load"]["ratio"] is None and world.steps() == ["Start scheduling"]


@pytest.mark.parametrize(("allowance_tokens", "steps"), [(None, ["Limit the disk's wear"]), (10**6, [])])
def test_heavy_wear_is_told_once_it_has_lasted_and_has_no_limit(world, allowance_tokens, steps):
    world.disk_tokens = 10**6
    world.reported["disk_written_bytes"] = 15 * 10**9
    limit_wear(world, allowance_tokens)
    world.elapse(10)
    assert world.steps() == []
    world.elapse(290)
    assert world.read()["wear"]["bytes_per_day"] == pytest.approx(4.32e12) and world.steps() == steps


def test_one_compaction_is_no_broken_prefix_but_a_habit_is(world):
    for text, steps in (("a", []), ("b", []), ("c", ["Fix a client that breaks its own prefix"])):
        world.serve("agent", 1000, None, text=text)
        assert world.steps() == steps
