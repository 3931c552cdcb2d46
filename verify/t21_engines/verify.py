"""Other shapes of engine. Each stage starts its own, so pytest runs them only when VERIFY_ALL_ENGINES is set."""

import itertools
import os

from aginfer.protocol import PROGRAM_HEADER, program_of_context
from harness.clients import tokens
from harness.daemons import stack
from harness.engines import A_CORE_A_RANK, HBM_TOKENS, NO_DISK, in_place_of_shared, own_engine
from harness.models import random_model
from harness.round_trip import DOWN, check_accounts, fuzz, through_disk, through_dram
from harness.stages import main, run_stages, until

__test__ = bool(os.environ.get("VERIFY_ALL_ENGINES"))


async def stage_gpt_neox():
    with own_engine(model=random_model("gpt_neox")) as own:
        for round_trip in (through_dram, through_disk):
            async with own.client() as engine:
                await round_trip(engine, system_tokens=320)


async def stage_pages_of_one_token():
    with in_place_of_shared("--page-size", 1):
        await run_stages("t26_stalled_disk/verify.py")


# In these an audited engine compares its ranks' units at every report, and exits if they differ.


async def stage_tensor_parallel():
    with in_place_of_shared("--tp-size", 2, env=A_CORE_A_RANK):
        await run_stages("t02_migrations/verify.py", "disk_with_shared_prompt", "queued_request_keeps_its_kv")
        await run_stages("t26_stalled_disk/verify.py")
        return await run_stages("t06_fuzz/verify.py", "three_tiers")


async def stage_tensor_parallel_without_disk():
    with in_place_of_shared("--tp-size", 2, env=A_CORE_A_RANK | NO_DISK):
        await run_stages("t03_hints/verify.py")
        return await run_stages("t06_fuzz/verify.py", "two_tiers")


async def ranks_of(engine, program):
    return {unit["rank"] for unit in await engine.units(program)}


async def check_orders_go_by_rank(engine):
    """One prompt on both ranks has one hash, so only `rank` can tell an order's target."""
    prompt = tokens(323)
    answers = {name: await engine.turn(name, prompt, routed_dp_rank="ab".index(name)) for name in "ab"}
    a, b = await engine.units()
    assert (a["rank"], a["programs"], b["rank"], b["programs"]) == (0, ["a"], 1, ["b"]) and a["hash"] == b["hash"]
    await engine.move("b", *DOWN)
    assert [unit["tiers"] for unit in await engine.units()] == [["hbm"], ["dram"]]
    for name, tier in (("b", "dram"), ("b", "hbm"), ("a", "hbm"), ("a", "hbm")):
        again = await engine.turn(name, prompt, routed_dp_rank="ab".index(name))
        assert again.hits == {tier: 320} and again.same_as(answers[name])


async def check_a_named_rank_counts_on_every_route(engine):
    chat = {"messages": [{"role": "user", "content": "Count the walruses. " * 20}], "max_tokens": 2}
    bodies = {
        "/generate": {"input_ids": tokens(100), "sampling_params": {"max_new_tokens": 2}},
        "/v1/completions": {"prompt": tokens(100), "max_tokens": 2},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": chat["messages"], "max_output_tokens": 16},
    }
    for number, ((route, body), rank) in enumerate(itertools.product(bodies.items(), (1, 1, 0, 0))):
        headers = {PROGRAM_HEADER: f"p{number}", "x-data-parallel-rank": str(rank)}
        (await engine.post(route, json=body | {"model": "default"}, headers=headers)).raise_for_status()
        assert await ranks_of(engine, f"p{number}") == {rank}, route
    for (route, body), rank in itertools.product(bodies.items(), ("2", "-1", "one")):
        reply = await engine.post(route, json=body | {"model": "default"}, headers={"x-data-parallel-rank": rank})
        assert reply.status_code == 400, (route, rank, reply.text)
    limits = (await engine.call("GET", "/server_info"))["internal_states"]
    assert [rank["max_running"] for rank in (await engine.state())["ranks"]] == [
        each["effective_max_running_requests_per_dp"] for each in limits
    ]


async def check_daemon_relieves_the_full_rank(daemon, engine):
    """The large programs ask for rank 1 at first. Later they name none, and the daemon sends them to their KV."""
    prompts = {f"p{number}": tokens((HBM_TOKENS // 16 if number % 2 else 32) + 3) for number in range(30)}
    answers = {
        name: await daemon.turn(name, prompt, routed_dp_rank=int(name[1:]) % 2) for name, prompt in prompts.items()
    }

    async def relieved():
        hbm = (await engine.state())["ranks"][1]["tiers"]["hbm"]
        return hbm["used_tokens"] - hbm["unowned_tokens"] <= 0.8 * HBM_TOKENS

    await until(relieved, "rank 1 is down to theta_lo")
    await until(lambda: daemon.metric("migrations_total", outcome="applied"), "the daemon has counted its orders")
    assert {unit["rank"] for unit in await engine.units() if "hbm" not in unit["tiers"]} == {1}
    for number, (name, prompt) in reversed(list(enumerate(prompts.items()))):
        again = await daemon.turn(name, prompt)
        assert again.cached == len(prompt) - 3 and again.same_as(answers[name])
        assert await ranks_of(engine, name) == {number % 2}
    check_accounts(await daemon.call("GET", "/aginfer/state"))


async def check_daemon_balances_agents_and_keeps_each_on_its_rank(daemon, engine):
    async def chat(program, text):
        body = {"model": "default", "messages": [{"role": "user", "content": text}], "max_tokens": 2}
        headers = {PROGRAM_HEADER: program} if program else {}
        (await daemon.post("/v1/chat/completions", json=body, headers=headers)).raise_for_status()

    async def ranks_with_side_calls(agent):
        units = await engine.units()
        return {unit["rank"] for unit in units if agent in map(program_of_context, unit["programs"])}

    agents = [f"agent{number}" for number in range(8)]
    for agent in agents:
        await chat(None, f"Give a title to the task of {agent}.")
        await chat(agent, f"{agent} counts walruses. " * 30)
    # They go by room, of which the daemon has an estimate between two readings, so one may fall either way.
    ranks = [await ranks_with_side_calls(agent) for agent in agents]
    assert sorted([ranks.count({0}), ranks.count({1})]) in ([4, 4], [3, 5]), ranks

    seen = set()
    for text in ("Give it a title. " * 8, "Count the narwhals. " * 40, *(f"{n}: a side call. " * 8 for n in range(3))):
        await chat("busy", text)
        seen |= await ranks_with_side_calls("busy")
    assert len(seen) == 1


async def stage_data_parallel():
    with own_engine("--dp-size", 2, env=A_CORE_A_RANK | NO_DISK) as own:
        async with own.client() as engine:
            await check_orders_go_by_rank(engine)
        async with own.client() as engine:
            await check_a_named_rank_counts_on_every_route(engine)
        async with stack(own) as (daemon, engine):
            await check_daemon_relieves_the_full_rank(daemon, engine)
        async with stack(own) as (daemon, engine):
            await check_daemon_balances_agents_and_keeps_each_on_its_rank(daemon, engine)
        async with own.client() as engine:
            return str(await fuzz(engine, seed=0, steps=300))


async def stage_data_parallel_replicas_share_the_hosts_memory():
    """A budget too small for one pool of the default size, so that each replica takes all that it is offered."""
    room_bytes, reserve_bytes, budget_bytes = 3 << 30, 1 << 30, 4_000_000
    memory = {"VERIFY_SITE": "steady_memory", "VERIFY_AVAILABLE_BYTES": str(room_bytes + reserve_bytes)}
    flags = "--dp-size", 2, "--hicache-host-memory-fraction", budget_bytes / room_bytes
    with own_engine(*flags, env=A_CORE_A_RANK | NO_DISK | memory) as own:
        async with own.client() as engine:
            state = await engine.state()
    pools = [rank["tiers"]["dram"]["capacity_tokens"] * state["bytes_per_token"] for rank in state["ranks"]]
    assert sum(pools) <= budget_bytes and min(pools) > 0.9 * max(pools), pools
    return f"pools of {pools} bytes, in a budget of {budget_bytes}"


if __name__ == "__main__":
    main(globals())
