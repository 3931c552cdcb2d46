import asyncio

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aginfer.proxy.naming import canonical_id
from aginfer.scheduler.programs import Terms, TrafficClass, Trail
from aginfer.status.page.programs import PAGE_ROWS, readable_name, take_census
from aginfer.status.page.routes import Query
from aginfer.status.programs import listing
from page_world import PageWorld


@pytest.fixture
def world():
    return PageWorld()


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((name.encode(), name) for name in ("研究助手", "José", "my agent", "my%20agent", "100%", "a/b~c", "🦊")),
        (b"a\nb", "a⟨0A⟩b"),
        (b" a  b ", "⟨20⟩a ⟨20⟩b⟨20⟩"),
        (b"a\xff", "a⟨DCFF⟩"),
        ("a\u202eb".encode(), "a⟨202E⟩b"),
        ("Jose\u0301".encode(), "Jose⟨301⟩"),
        ("a⟨0A⟩b".encode(), "a⟨27E8⟩0A⟩b"),
    ],
)
def test_a_name_reads_as_it_was_written_with_what_cannot_be_seen_spelled_out(name, shown):
    assert readable_name(canonical_id(name)) == shown


@given(st.sets(st.binary(min_size=1, max_size=4) | st.text("%20A⟨⟩ \né\u0301e", min_size=1).map(str.encode)))
def test_no_two_names_read_alike(names):
    shown = {readable_name(canonical_id(name)) for name in names}
    assert len(shown) == len(names) and all(name.isprintable() for name in shown)


@pytest.mark.parametrize("search", ["JOSÉ", "jose\u0301", " sé 1 ", "Jos%C3%A9"])
def test_search_ignores_case_and_spelling(world, search):
    for name in ("José 1", "Joe 1"):
        world.serve(canonical_id(name.encode()), 100)
    assert world.names(search=search) == ["José 1"]


def test_the_longest_wait_is_first_the_quiet_are_last_and_turns_move_nobody(world):
    world.serve("quiet", 100)
    world.clock.now += 400
    for name in ("a", "b", "c", "d", "b", "a"):
        world.serve(name, 100)
    world.run("c", 100)
    assert world.names() == ["a", "b", "c", "d", "quiet"]
    for name in ("d", "c"):
        world.clock.now += 1
        world.arrive(name, 100)
    assert world.names() == ["d", "c", "a", "b", "quiet"] and world.names(group="held") == ["d", "c"]


def test_a_class_filters_the_rows_and_their_counts(world):
    for name in ("a", "b", "c"):
        world.serve(name, 100, terms=Terms(TrafficClass("batch" if name == "b" else "default")))
    world.arrive("c", 100, terms=Terms(TrafficClass("batch")))
    assert world.names(class_name="batch") == ["c", "b"] and world.names(class_name="default") == ["a"]
    assert world.read(class_name="batch")["programs"]["counts"] == {
        "all": 2,
        "held": 1,
        "running": 0,
        "idle": 1,
        "noted": 0,
    }


def test_a_turn_behind_others_is_given_the_cause_that_holds_the_first(world):
    world.crowd()
    for number in range(3):
        world.send(f"cold-{number}", 9000)
    world.decide()
    assert list(world.obstacles().values()) == ["no_room", "in_line", "in_line"]
    assert [row["held_for"] for row in world.read(group="held")["programs"]["rows"]] == ["no_room"] * 3


def test_ten_thousand_programs_are_all_within_reach_of_a_small_reply(world):
    names = [f"agent-{number}" for number in range(10_000)]
    world.tracker.reconcile(dict.fromkeys(names, 96), now=0)
    assert world.names(page=7) == names[7 * PAGE_ROWS : 8 * PAGE_ROWS]
    assert world.names(page=10**9) == names[-PAGE_ROWS:] and world.names(search="t-9999") == ["agent-9999"]
    assert len(msgspec.json.encode(world.read())) < 10_000


def test_other_tasks_run_during_a_census_and_may_end_programs(world):
    world.tracker.reconcile({f"agent-{number}": 96 for number in range(10_000)}, now=0)

    async def end_programs_meanwhile():
        census = asyncio.create_task(take_census(world.tracker.programs.values(), Query(), 0))
        while not census.done():
            await asyncio.sleep(0)
            world.tracker.end(next(iter(world.tracker.programs)), 0)

    asyncio.run(end_programs_meanwhile())
    assert 10_000 - len(world.tracker.programs) > 20


def test_turns_that_arrive_during_a_listing_are_listed_with_their_reason(world):
    names = [f"agent-{number}" for number in range(10_000)]
    world.tracker.reconcile(dict.fromkeys(names, 96), now=0)

    async def send_turns_meanwhile():
        listed = asyncio.create_task(listing(world.loop, world.clock.time))
        while not listed.done():
            await asyncio.sleep(0)
            world.arrive(names.pop(), 5000)
        return listed.result()

    rows = asyncio.run(send_turns_meanwhile())
    assert len(rows) == 10_000 and all(row["held_for"] for row in rows[-20:]) and rows[0]["held_for"] is None


def test_a_row_says_what_is_known_of_a_program(world):
    def row():
        (row,) = world.read()["programs"]["rows"]
        return row["state"], row["note"], row["timeline"]

    world.tracker.reconcile({"a": 96}, now=0)
    assert row() == ("adopted", None, [])
    trail, world.clock.now = world.tracker.programs["a"].trail, 200
    trail.add(10, 10, 20, None)
    trail.add(70, 150, 160, "the engine answered 500")
    stretches = [("held", 120, 50), ("failed", 50, 40)]
    assert row() == ("failed", "its latest turn failed: the engine answered 500", stretches)
    trail.add(190, 190, 195, None)
    assert row() == ("idle", None, [*stretches, ("running", 10, 5)])


def test_a_trail_is_bounded():
    trail = Trail()
    for at in range(1000):
        trail.add(at, None, at + 1, "refused")
    assert (len(trail), trail.failures, list(trail)[-1]) == (32, 1000, (999, 1000, 1000, True))


@pytest.mark.parametrize(
    "query", [{"page": "-1"}, {"page": "x"}, {"span_s": "7"}, {"group": "x"}, {"class": "a"}, {"search": "x" * 2000}]
)
def test_a_bad_query_is_refused(query):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(query, Query, strict=False)
