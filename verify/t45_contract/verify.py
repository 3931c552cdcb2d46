"""One contract for the real plugin and its stand-ins: the simulator's engine, and the harnesses' fake engine.

Each clause starts from an empty cache. The fake engine has no KV, and the simulator has no replies to orders, so each
is held to the clauses that it can show. Where the simulator departs from the plugin, DEPARTURES says how.
"""

import asyncio
import contextlib
import traceback
from collections import Counter

import msgspec

from aginfer.protocol import PROTOCOL, EngineState
from harness.clients import EngineClient, tokens
from harness.engines import HBM_TOKENS, shared_engine
from harness.fake_engine import CHAT, fake_engine
from harness.simulated import LONG_REPLY_TOKENS, SimulatedClient
from harness.stages import main, until

CONTEXT = 1280
"""Three contexts fit in HBM, and a fourth evicts most of one."""
OF_ORDERS, OF_REPLIES, OF_KV = [], [], []
DEPARTURES = {
    "a_program_owns_its_latest_reply": "A reply belongs to nobody, since no replayed prompt repeats one.",
    "a_reply_takes_room_as_it_grows": "A reply takes all of its room when it starts.",
    "the_state_counts_hits_by_tier": "It counts no hits by tier, which only the daemon's metrics read.",
    "a_context_comes_back_to_hbm_on_order": "It ignores an order to load into HBM, which the scheduler never gives.",
}


class RealClient(EngineClient):
    sleep = staticmethod(asyncio.sleep)

    @contextlib.asynccontextmanager
    async def decoding(self, program, prompt):
        async def has_begun():
            return (await self.state())["ranks"][0]["running"]

        turn = asyncio.create_task(self.turn(program, prompt, LONG_REPLY_TOKENS))
        await until(has_begun, "the turn decodes")
        yield
        turn.cancel()
        await asyncio.wait([turn])
        await self.settled()


def clause(kind):
    return lambda check: kind.append(check) or check


async def send(engine, program, context):
    """Returns the cached tokens. One token more and a reply of one leave exactly `context` in the cache's pages."""
    cached = (await engine.turn(program, [*context, 99], 1)).cached
    await engine.settled()
    return cached


async def layout(engine):
    return sorted([(tuple(sorted(unit["programs"])), unit["tokens"]) for unit in await engine.units()])


async def by_tiers(engine, program):
    found = Counter()
    for unit in await engine.units(program):
        found["+".join(unit["tiers"])] += unit["tokens"]
    return found


async def order(engine, units, add, remove):
    await engine.migrate(*((unit, add, remove) for unit in reversed(units)))
    await engine.settled()


async def fill_hbm(engine):
    for program in "abc":
        await send(engine, program, tokens(CONTEXT))


async def evicted_by_a_newcomer(engine):
    await send(engine, "new", tokens(CONTEXT))
    return [program for program in "abc" if await engine.resident(program, ["hbm"]) < CONTEXT]


async def valued_context(engine, context):
    """A daemon moves only what it has hinted, and the engine writes such KV to disk only on its order."""
    await engine.hint({"a": 1.0})
    await send(engine, "a", context)
    return await engine.units("a")


@clause(OF_ORDERS)
async def an_empty_state_is_the_protocols(engine):
    state = msgspec.convert(await engine.state(), EngineState)
    [rank] = state.ranks
    assert (state.protocol, state.ready, state.paused) == (PROTOCOL, True, [])
    assert (rank.rank, rank.running, rank.queued, rank.units) == (0, 0, 0, [])
    assert (rank.tiers["hbm"].capacity_tokens, rank.tiers["hbm"].used_tokens) == (HBM_TOKENS, 0)


@clause(OF_ORDERS)
async def the_state_has_the_highest_stamp(engine):
    stamp = (await engine.state())["max_stamp"] + 5
    await engine.hint({"a": 1.0}, stamp=stamp)
    await engine.hint({"b": 1.0}, stamp=stamp - 1)
    assert (await engine.state())["max_stamp"] == stamp


@clause(OF_ORDERS)
async def the_state_lists_the_paused(engine):
    await engine.mark("paused", "a", "b", "c")
    await engine.mark("active", "a")
    await engine.mark("ended", "b")
    assert (await engine.state())["paused"] == ["c"]


@clause(OF_REPLIES)
async def a_refused_migration_has_a_reason(engine):
    unit = {"rank": 0, "hash": "absent", "tokens": 16}
    for epoch, reason in (None, "unknown"), ("old", "stale"):
        reply = await engine.migrate((unit, ["dram"], ["hbm"]), epoch=epoch)
        assert reply == {"applied": [], "skipped": [{"hash": "absent", "reason": reason}]}


@clause(OF_REPLIES)
async def thresholds_are_kept(engine):
    thresholds = {"theta_lo": 0.5, "theta_hi": 0.6, "theta_crit": 0.7}
    await engine.call("PUT", "/aginfer/thresholds", thresholds)
    assert await engine.call("GET", "/aginfer/thresholds") == thresholds


@clause(OF_REPLIES)
async def a_chat_has_a_stop_and_usage(engine):
    reply = await engine.call("POST", "/v1/chat/completions", CHAT | {"ignore_eos": True})
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 4)


@clause(OF_KV)
async def a_program_owns_its_latest_prompt(engine):
    stem, first, second = tokens(256), tokens(128), tokens(192)
    assert await send(engine, "a", stem + first) == 0
    assert await layout(engine) == [(("a",), 384)]
    assert await send(engine, "a", stem + second) == 256
    assert await engine.resident("a") == 448
    hbm = await engine.tier("hbm")
    assert (hbm["used_tokens"] - hbm["unowned_tokens"], hbm["locked_tokens"]) == (448, 0)
    assert await send(engine, "a", stem + first) == 384


@clause(OF_KV)
async def a_program_owns_its_latest_reply(engine):
    await engine.turn("a", tokens(256), 65)
    await engine.settled()
    assert await engine.resident("a") == 320


@clause(OF_KV)
async def a_shared_prefix_is_one_unit_above_its_owners(engine):
    stem = tokens(256)
    await send(engine, "a", stem + tokens(128))
    assert await send(engine, "b", stem + tokens(64)) == 256
    assert await layout(engine) == [(("a",), 128), (("a", "b"), 256), (("b",), 64)]
    top, *leaves = await engine.units()
    assert [unit["parent"] for unit in (top, *leaves)] == [None, top["hash"], top["hash"]]


@clause(OF_KV)
async def an_ended_program_owns_nothing_and_its_kv_stays(engine):
    stem = tokens(256)
    await send(engine, "a", context := stem + tokens(128))
    await send(engine, "b", stem)
    await engine.mark("ended", "a")
    assert await layout(engine) == [(("b",), 256)]
    assert await send(engine, "c", context) == 384


@clause(OF_KV)
async def the_state_counts_the_work_done(engine):
    [before] = (await engine.state())["ranks"]
    await send(engine, "a", context := tokens(256))
    await engine.turn("a", context + tokens(100), 1)
    await engine.settled()
    [after] = (await engine.state())["ranks"]
    assert after["prefill"]["tokens"] - before["prefill"]["tokens"] == 257 + 100
    assert after["prefill"]["seconds"] > before["prefill"]["seconds"]


@clause(OF_KV)
async def the_state_counts_hits_by_tier(engine):
    [before] = (await engine.state())["ranks"]
    units = await valued_context(engine, context := tokens(256))
    await order(engine, units, ["dram"], ["hbm"])
    await send(engine, "a", context + tokens(64))
    [after] = (await engine.state())["ranks"]
    assert after["prompt_tokens"] - before["prompt_tokens"] == 257 + 321
    assert after["hit_tokens"]["dram"] - before["hit_tokens"].get("dram", 0) == 256


@clause(OF_KV)
async def a_running_turn_locks_its_context(engine):
    await valued_context(engine, context := tokens(512))
    async with engine.decoding("a", [*context, 99]):
        [rank] = (await engine.state())["ranks"]
        assert (rank["running"], rank["queued"]) == (1, 0) and rank["tiers"]["hbm"]["locked_tokens"] >= 512
        units = await engine.units("a")
        assert all(unit["locked"] for unit in units)
        await engine.migrate(*((unit, ["dram"], ["hbm"]) for unit in reversed(units)))
        assert await engine.resident("a", ["hbm"]) >= 512


@clause(OF_KV)
async def a_reply_takes_room_as_it_grows(engine):
    async with engine.decoding("a", tokens(512)):
        assert (await engine.tier("hbm"))["locked_tokens"] < 512 + LONG_REPLY_TOKENS


@clause(OF_KV)
async def with_no_hints_the_oldest_goes_to_dram(engine):
    await fill_hbm(engine)
    assert await evicted_by_a_newcomer(engine) == ["a"]
    assert await engine.resident("a") == CONTEXT


@clause(OF_KV)
async def the_lowest_hint_goes_first(engine):
    await fill_hbm(engine)
    await engine.hint({"a": 3.0, "b": 1.0, "c": 2.0})
    assert await evicted_by_a_newcomer(engine) == ["b"]


@clause(OF_KV)
async def the_unhinted_go_before_the_hinted(engine):
    await fill_hbm(engine)
    await engine.hint({"a": 1.0, "b": 1.0})
    assert await evicted_by_a_newcomer(engine) == ["c"]


@clause(OF_KV)
async def dram_drops_its_lowest_hint_first(engine):
    values = {"a": 9.0, "b": 1.0} | dict.fromkeys("cdefghij", 5.0)
    await engine.hint(values)
    for program in values:
        await send(engine, program, tokens(CONTEXT))
    assert [program for program in values if await engine.resident(program) < CONTEXT] == ["b"]


@clause(OF_KV)
async def a_paused_program_outranks_any_hint(engine):
    await fill_hbm(engine)
    await engine.hint({"a": 1.0, "b": 3.0, "c": 2.0})
    await engine.mark("paused", "a", "c")
    await engine.mark("active", "c")
    assert await evicted_by_a_newcomer(engine) == ["c"]


@clause(OF_KV)
async def an_ended_programs_kv_goes_first(engine):
    await fill_hbm(engine)
    await engine.hint({"a": 1.0, "b": 2.0, "c": 3.0})
    await engine.mark("ended", "c")
    assert await evicted_by_a_newcomer(engine) == ["c"]


@clause(OF_KV)
async def an_older_stamp_changes_nothing(engine):
    await fill_hbm(engine)
    stamp = (await engine.state())["max_stamp"] + 2
    await engine.hint({"a": 3.0, "b": 1.0, "c": 2.0}, stamp=stamp)
    await engine.hint({"b": 9.0}, stamp=stamp - 1)
    assert await evicted_by_a_newcomer(engine) == ["b"]


@clause(OF_KV)
async def a_hint_expires(engine):
    await fill_hbm(engine)
    await engine.hint({"a": 1.0, "b": 2.0})
    await engine.hint({"c": 3.0}, ttl_s=0.1)
    await engine.sleep(0.2)
    await engine.state()
    assert await evicted_by_a_newcomer(engine) == ["c"]


@clause(OF_KV)
async def an_ended_turn_is_copied_to_dram_once_hbm_is_half_full(engine):
    await engine.hint({"a": 1.0, "b": 1.0})
    for program in "ab":
        await send(engine, program, tokens(CONTEXT))
    assert [await by_tiers(engine, program) for program in "ab"] == [{"hbm": CONTEXT}, {"hbm+dram": CONTEXT}]


@clause(OF_KV)
async def a_context_goes_down_to_disk_and_comes_back_to_dram(engine):
    await valued_context(engine, context := tokens(512))
    for add, remove, tiers in ("dram", ["hbm"], "dram"), ("disk", ["dram"], "disk"), ("dram", [], "dram+disk"):
        await order(engine, await engine.units("a"), [add], remove)
        assert await by_tiers(engine, "a") == {tiers: 512}
    assert await send(engine, "a", context) == 512
    assert await engine.resident("a", ["hbm"]) == 512


@clause(OF_KV)
async def a_context_comes_back_to_hbm_on_order(engine):
    await order(engine, await valued_context(engine, tokens(512)), ["dram"], ["hbm"])
    await order(engine, await engine.units("a"), ["hbm"], [])
    assert await engine.resident("a", ["hbm"]) == 512


@clause(OF_KV)
async def a_context_that_is_dropped_is_a_miss(engine):
    await order(engine, await valued_context(engine, context := tokens(512)), ["dram"], ["hbm"])
    await order(engine, await engine.units("a"), [], ["dram"])
    assert await engine.units("a") == []
    assert await send(engine, "a", context) == 0


@clause(OF_KV)
async def a_prefix_stays_while_anothers_context_hangs_from_it(engine):
    await valued_context(engine, (stem := tokens(256)) + tokens(128))
    await send(engine, "b", stem + tokens(64))
    await order(engine, await engine.units("a"), ["dram"], ["hbm"])
    assert [await by_tiers(engine, program) for program in "ab"] == [{"hbm": 256, "dram": 128}, {"hbm": 320}]


@clause(OF_KV)
async def an_order_for_a_unit_that_has_changed_does_nothing(engine):
    units = await valued_context(engine, context := tokens(512))
    await send(engine, "a", context + tokens(128))
    await order(engine, units, ["dram"], ["hbm"])
    assert await by_tiers(engine, "a") == {"hbm": 640}


async def broken(clauses, connect):
    """The clauses that fail, each with its traceback."""
    failures = {}
    for check in clauses:
        async with connect() as engine:
            try:
                await check(engine)
            except (AssertionError, KeyError):
                failures[check.__name__] = traceback.format_exc(limit=-1)
    return failures


async def stage_real_plugin():
    @contextlib.asynccontextmanager
    async def connect():
        async with shared_engine().client(), RealClient(shared_engine().url) as client:
            yield client
            await client.mark("ended", *"abcdefghij", "new")

    failures = await broken([*OF_ORDERS, *OF_REPLIES, *OF_KV], connect)
    assert not failures, "\n".join(failures.values())


async def stage_simulator():
    failures = await broken([*OF_ORDERS, *OF_KV], SimulatedClient)
    assert failures.keys() <= DEPARTURES.keys(), "\n".join(failures[name] for name in failures.keys() - DEPARTURES)
    assert not (mended := DEPARTURES.keys() - failures), f"these are no longer departures: {mended}"
    return "it departs from the plugin: " + " ".join(DEPARTURES.values())


async def stage_fake_engine():
    @contextlib.asynccontextmanager
    async def connect():
        async with fake_engine() as engine, EngineClient(engine.url) as client:
            yield client

    failures = await broken([*OF_ORDERS, *OF_REPLIES], connect)
    assert not failures, "\n".join(failures.values())


if __name__ == "__main__":
    main(globals())
