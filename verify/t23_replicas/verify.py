"""Replicas behind the gateway, as deploy/gateway configures it: placement, and turns that are handed back."""

import asyncio
import itertools
import json
import re

from langchain_openai import ChatOpenAI

from harness.apis import ROUTES, request_body, words
from harness.daemons import run_daemon
from harness.fake_engine import fake_engine
from harness.gateway import LAUNCH, launched, run_gateway
from harness.holding import busy_stack
from harness.processes import Process, free_port
from harness.replicas import (
    CHAT,
    CLASS,
    CLASSES,
    KEY,
    REPLICA,
    classes_flags,
    gateway_address,
    has_loads,
    has_stopped,
    moved,
    send,
    turn,
)
from harness.scripted import Say, streamed
from harness.stages import main, until
from harness.tenants import bearer
from harness.wire import check_refusal


def url_of(daemon):
    return str(daemon.base_url)


async def homes(gateway, names):
    return {name: (await turn(gateway, name, words(4))).headers[REPLICA] for name in names}


async def warm_program(gateway, engine):
    """Its home. The fake engine says that it has the program's KV, so that its turns are not held."""
    unit = {"hash": "warm", "parent": None, "tokens": 64, "tiers": ["hbm"], "programs": ["warm"], "locked": False}
    engine.state["ranks"][0]["units"] = [unit]
    return await homes(gateway, ["warm"])


async def hold(gateway, daemon, names, start="", **fields):
    """Cold turns of new programs, once the daemon holds them all."""
    before = await daemon.metric("held_requests")
    requests = {name: asyncio.create_task(send(gateway, name, start + words(3000), **fields)) for name in names}

    async def are_held():
        return await daemon.metric("held_requests") == before + len(names)

    await until(are_held, "the turns are held")
    return requests


async def has_reviewed(gateway, times):
    """The daemons have read the gateway's loads that often from now."""
    before = gateway.process.log.count("/loads")
    await until(lambda: gateway.process.log.count("/loads") >= before + 2 * times, "the daemons have read the loads")


async def stage_an_overloaded_replica_sheds_what_it_must_and_takes_no_new_program():
    port, flags = gateway_address()
    async with (
        busy_stack(*flags) as (full, engine),
        fake_engine() as other,
        run_daemon(other.url, *flags) as empty,
        run_gateway([url_of(full)], port=port) as gateway,
    ):
        system = words(500)
        warm = await warm_program(gateway, engine)
        requests = await hold(gateway, full, [f"cold{number}" for number in range(6)], system)
        await has_loads(gateway, 1, least=1)
        await gateway.add(url_of(empty))
        await until(lambda: moved(full), "a turn has moved")

        # The gateway sends these after their system prompt, to the replica that has no room.
        for route in ROUTES:
            assert (await turn(gateway, f"new{route}", system + words(9), route)).headers[REPLICA] == url_of(empty)
        assert await homes(gateway, warm) == warm

        async def has_room():
            return await full.metric("held_requests") <= 2 and sum(each.done() for each in requests.values()) >= 4

        await until(has_room, "what is left fits, and the rest has been served")
        await has_reviewed(gateway, 4)
        shed = {name for name, request in requests.items() if request.done()}
        assert len(shed) == 4 and not shed & (await full.programs()).keys()
        engine.finish.set()
        first = {name: (await request).raise_for_status().headers[REPLICA] for name, request in requests.items()}
        assert {name for name, home in first.items() if home == url_of(empty)} == shed
        assert await homes(gateway, first) == first, "a program swung back"
        assert not await full.metric("turns_total", outcome="unserved")
        return f"{len(shed)} of {len(requests)} held turns moved"


async def stage_when_all_are_overloaded_nobody_moves_and_a_stopping_replica_fails_nobody():
    port, flags = gateway_address()
    async with (
        busy_stack(*flags, healthy=False) as (one, engine),
        busy_stack(*flags) as (other, other_engine),
        run_gateway([url_of(one)], port=port) as gateway,
    ):
        warm = await warm_program(gateway, engine)
        requests = await hold(gateway, one, [f"cold{number}" for number in range(6)])
        direct = await hold(other, other, [f"direct{number}" for number in range(6)])
        stateful = await hold(gateway, one, ["stateful"], route="/v1/responses", previous_response_id="resp_1")

        async def is_overloaded():
            return await other.metric("load") > 1

        await until(is_overloaded, "the other is overloaded too")
        await gateway.add(url_of(other))
        await has_loads(gateway, 2, least=1)
        await has_reviewed(gateway, 4)
        assert await homes(gateway, warm) == warm and not await moved(one, other)

        assert (await other.call("POST", "/aginfer/abort_held"))["aborted"] == len(direct)
        for request in direct.values():
            check_refusal(await request, CHAT, 503)
        other_engine.finish.set()

        assert (await one.post("/aginfer/drain", headers={"x-aginfer-token": "wrong"})).status_code == 401
        assert (await one.post("/aginfer/drain", json={"class": "batch"})).status_code == 400
        assert await one.answers("/ready")
        draining = asyncio.create_task(one.call("POST", "/aginfer/drain"))
        for request in requests.values():
            assert (await request).raise_for_status().headers[REPLICA] == url_of(other)
        assert (await stateful["stateful"]).raise_for_status().headers[REPLICA] == url_of(one)
        await until(lambda: gateway.has_replicas(1), "the gateway has noticed")
        assert await homes(gateway, warm) == {"warm": url_of(other)} and not draining.done()
        engine.finish.set()
        await draining
        await asyncio.sleep(1.5)
        assert one.process.alive, "its supervisor would start another before the engine had been stopped"
        one.process.popen.terminate()
        await has_stopped(one.process)


async def stage_large_and_chunked_requests_and_a_batchs_streams_are_handed_back_too():
    port, flags = gateway_address()
    flags += "--keepalive-after-s", 0.05, *classes_flags(f"{CLASSES}target_wait_s = 3600")
    async with (
        busy_stack(*flags, healthy=False) as (one, engine),
        busy_stack(*flags) as (other, other_engine),
        run_gateway([url_of(one)], port=port) as gateway,
    ):
        gateway.headers.update(bearer("anyone"))

        async def in_chunks():
            yield json.dumps(request_body(CHAT, words(3000))).encode()

        headers = {KEY: "chunked", "content-type": "application/json"}
        requests = [asyncio.create_task(gateway.post(CHAT, content=in_chunks(), headers=headers))]
        await until(lambda: one.is_in_state("chunked", "paused"), "the chunked turn is held")
        requests += (await hold(gateway, one, ["large"], user="x" * (2 << 20))).values()
        requests += (await hold(gateway, one, ["batch"], stream=True, service_tier="flex")).values()
        other_engine.finish.set()
        await other_engine.occupant
        await asyncio.sleep(0.15)
        await gateway.add(url_of(other))
        await until(lambda: gateway.has_replicas(2), "the gateway has met the other replica")
        one.process.popen.terminate()
        for request in requests:
            assert (await request).raise_for_status().headers[REPLICA] == url_of(other)
        engine.finish.set()


async def stage_the_gateway_hides_no_refusal_and_loses_no_key_silently():
    flags = "--max-held", 1, *classes_flags(CLASSES)
    async with busy_stack(*flags) as (daemon, _), run_gateway([url_of(daemon)]) as gateway:
        await until(lambda: "gateway_unknown" in daemon.process.log, "the daemon asks for --gateway-url")
        lost = await send(gateway, "a", headers={"x-api-key": "sk-alice"})
        assert lost.status_code == 401 and "drops `x-api-key`" in lost.text

        gateway.headers.update(bearer("anyone"))
        (leaver,) = (await hold(gateway, daemon, ["leaver"])).values()
        leaver.cancel()
        await until(lambda: daemon.is_in_state("leaver", "acting"), "the daemon hears that the client has left")
        (patient,) = (await hold(gateway, daemon, ["patient"])).values()
        check_refusal(await send(gateway, "too many", words(3000)), CHAT, 429)
        await daemon.call("POST", "/aginfer/abort_held")
        aborted = await patient
        assert aborted.status_code == 409 and "aborted" in aborted.text

        async def names_tenants_by(header):
            reloads = daemon.process.log.count("classes_reloaded")
            flags[-1].write_text(f'key_header = "{header}"\n{CLASSES}')
            await until(lambda: daemon.process.log.count("classes_reloaded") > reloads, "the file is read again")
            return await send(gateway, header, headers={header: "sk-bob"})

        lost = await names_tenants_by("x-tenant")
        assert lost.status_code == 403 and "x-request-id-" in lost.text
        assert (await names_tenants_by("x-request-id-tenant")).headers[CLASS] == "people"


async def stage_by_default_nobody_may_change_the_replicas_or_store_text_in_the_gateway():
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, launched([url_of(daemon)]) as gateway:
        await until(gateway.is_ready, "the gateway is ready")
        for headers in ({}, bearer("closed")):
            assert (await gateway.post("/workers", json={"url": url_of(daemon)}, headers=headers)).status_code == 401
        made = await gateway.call("POST", "/v1/conversations", {"metadata": {"topic": "private"}})
        assert (await gateway.get(f"/v1/conversations/{made['id']}")).status_code == 404


async def stage_by_default_no_tenant_learns_where_anothers_prompt_went():
    """Placed by its prompt, a right guess follows every time. By chance, 36 of 40 is one run in ten million."""
    flags = classes_flags(CLASSES)
    async with (
        fake_engine() as one,
        fake_engine() as other,
        run_daemon(one.url, *flags) as first,
        run_daemon(other.url, *flags) as second,
        run_gateway([url_of(first), url_of(second)]) as gateway,
    ):
        await has_loads(gateway, 2)
        followed = 0
        for number in range(40):
            hers = await turn(gateway, f"alice{number}", secret := words(100), headers=bearer("sk-alice"))
            for _ in range(number % 2):
                await turn(gateway, None, words(100), headers=bearer("sk-bob"))
            his = await turn(gateway, None, secret, headers=bearer("sk-bob"))
            followed += his.headers[REPLICA] == hers.headers[REPLICA]
        assert followed < 36


async def stage_the_script_places_by_prompts_only_on_the_word_of_replicas_with_no_tenants():
    async def policy(*words):
        """`echo` stands in for the gateway."""
        with Process([LAUNCH, *words], {"SMG": "echo"}) as script:
            await until(lambda: not script.alive, "the script has chosen")
            return re.findall(r"--policy[ =](\w+)", script.log)

    flags, late = classes_flags('[[class]]\nname = "plain"'), free_port()
    late_url = f"http://127.0.0.1:{late}"
    async with (
        fake_engine() as engine,
        run_daemon(engine.url, *flags) as plain,
        run_daemon(engine.url, *classes_flags(CLASSES)) as keyed,
    ):
        assert await policy("--worker-urls", late_url, url_of(plain), "--port", 1) == ["cache_aware"]
        assert await policy(f"--worker-urls={url_of(plain)}/") == ["cache_aware"]
        for urls in ([url_of(keyed)], [url_of(plain), url_of(keyed)], [engine.url], []):
            assert await policy("--worker-urls", *urls) == ["least_load"], urls
        assert await policy("--worker-urls", late_url, "--policy=manual") == ["manual"]

        waiting = asyncio.create_task(policy("--worker-urls", late_url))
        async with run_daemon(engine.url, port=late):
            assert await waiting == ["cache_aware"]

        async with run_gateway([url_of(plain)]) as gateway:
            await has_loads(gateway, 1)
            flags[-1].write_text(CLASSES)
            await until(lambda: "gateway_predates_tenants" in plain.process.log, "the daemon asks for a restart")


async def stage_a_held_response_outlasts_langchains_limit_between_chunks():
    async def says_hi(request):
        return streamed(request.path, Say("Hi"))

    async with busy_stack("--keepalive-after-s", 0.05) as (daemon, engine), run_gateway([url_of(daemon)]) as gateway:
        engine.generate, options = says_hi, {"base_url": str(gateway.base_url.join("/v1")), "api_key": "key"}
        model = ChatOpenAI(model="default", use_responses_api=True, max_retries=0, stream_chunk_timeout=3, **options)

        async def read():
            async with model.root_async_client:
                return [chunk async for chunk in model.astream(words(3000))]

        reading = asyncio.create_task(read())
        await until(lambda: daemon.metric("held_requests"), "the turn is held")
        await asyncio.sleep(3.5)
        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        assert (await reading)[-1].response_metadata["status"] == "completed"


async def stage_a_look_at_the_load_does_not_pass_for_a_gateway():
    async with fake_engine() as engine, run_daemon(engine.url, *classes_flags(CLASSES)) as daemon:
        assert (await daemon.get("/v1/loads")).is_success
        del daemon.headers["user-agent"]
        assert "x-aginfer-notice" not in (await turn(daemon, "a")).headers


async def stage_a_replica_that_dies_fails_no_new_request_and_only_its_programs_move():
    async with (
        fake_engine() as one,
        fake_engine() as other,
        run_daemon(one.url, healthy=False) as doomed,
        run_daemon(other.url) as survivor,
        run_gateway([url_of(doomed), url_of(survivor)]) as gateway,
    ):
        names = [f"p{number}" for number in range(24)]
        await has_loads(gateway, 2)
        await asyncio.gather(*(turn(gateway, name, words(20)) for name in names))
        before = await homes(gateway, names)
        assert len(set(before.values())) == 2
        for route, name in itertools.product(ROUTES, names[:4]):
            assert (await turn(gateway, name, words(4), route, model="default")).headers[REPLICA] == before[name]
        assert (await gateway.post("/programs/release", json={"program_id": names[0]})).status_code == 404
        doomed.process.kill()
        assert await homes(gateway, names) == dict.fromkeys(names, url_of(survivor))
        async with run_daemon(one.url, port=doomed.base_url.port):
            await until(lambda: gateway.has_replicas(2), "it is back")
            assert await homes(gateway, names) == dict.fromkeys(names, url_of(survivor)), "a program swung back"


if __name__ == "__main__":
    main(globals())
