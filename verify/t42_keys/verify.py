"""One key cannot read, continue, cancel, end or detect another's work in the real engine, also after a restart."""

import asyncio
import contextlib
import json
import secrets

import zstandard
from langchain_openai import ChatOpenAI

from aginfer.proxy.isolation import Isolation
from aginfer.proxy.reply import ReplyReader
from harness.apis import ROUTES, request_body, words
from harness.clients import EngineClient, tokens
from harness.daemons import run_daemon
from harness.engines import NO_DISK, own_engine
from harness.fake_engine import CHAT, fake_engine
from harness.guarded import BEARER, KEY, guarded_daemon, guarded_stack, served_model
from harness.models import with_a_bad_tensor
from harness.processes import scratch
from harness.stages import main, until
from harness.tenants import ALICE, BOB, CAROL, DAVE, bearer, tenants_file
from harness.wire import check_refusal

RESPONSES = "/v1/responses"
TEMPLATE_TOKENS = 64
"""A key may have the start of the chat template from its own earlier requests."""
WITH_PLUGIN, GATED = (), ("--engine-kind", "stock", "--cache-tokens", 8192)


@contextlib.asynccontextmanager
async def shared_by_keys(level):
    async with guarded_stack("--classes", tenants_file(), *level) as (daemon, engine):
        yield daemon, engine


async def ask(daemon, key, route, text, new_tokens=4, **fields):
    body = request_body(route, text, new_tokens) | (await served_model(daemon, key) if route == RESPONSES else {})
    reply = await daemon.post(route, json=body | fields, headers=key)
    assert reply.status_code == 200, reply.text
    return reply


def outcome(reply):
    reader = ReplyReader(streamed=reply.headers["content-type"].startswith("text/event-stream"))
    reader.feed(reply.content)
    return reader.outcome()


async def uses_of(daemon, key, response_id):
    continuing = (
        request_body(RESPONSES, "And?") | await served_model(daemon, key) | {"previous_response_id": response_id}
    )
    return [
        await daemon.get(f"{RESPONSES}/{response_id}", headers=key),
        await daemon.post(f"{RESPONSES}/{response_id}/cancel", headers=key),
        await daemon.post(RESPONSES, json=continuing, headers=key),
    ]


async def stage_a_stored_response_is_its_keys_alone_over_a_restart():
    stored, keys = [], (ALICE, BOB, CAROL, DAVE, BEARER)
    for level in (WITH_PLUGIN, GATED):
        async with shared_by_keys(level) as (daemon, _):
            for owner, stream in ((ALICE, False), (CAROL, True), (BEARER, False)):
                stored.append((owner, outcome(await ask(daemon, owner, RESPONSES, "Hi", stream=stream)).response_id))
            for owner, response_id in stored:
                assert len(response_id) == len("resp_") + 32
                for other in (key for key in keys if key is not owner):
                    for reply in await uses_of(daemon, other, response_id):
                        assert reply.status_code == 404 and f"'{response_id}' not found" in reply.text
                fetched, cancelled, continued = (reply.json() for reply in await uses_of(daemon, owner, response_id))
                assert fetched["id"] == cancelled["id"] == continued["previous_response_id"] == response_id


async def stage_one_request_id_makes_a_response_for_each_key():
    response_id, sizes = f"resp_{secrets.token_hex(4)}", ((ALICE, 20), (BOB, 200), (BEARER, 400))
    async with shared_by_keys(WITH_PLUGIN) as (daemon, _):
        firsts = [await ask(daemon, key, RESPONSES, words(size), request_id=response_id) for key, size in sizes]
        for (key, _), first in zip(sizes, firsts, strict=True):
            second = await ask(daemon, key, RESPONSES, "And?", previous_response_id=response_id)
            assert first.json()["id"] == response_id
            assert 0 < outcome(second).prompt_tokens - outcome(first).prompt_tokens < 100
            assert second.headers["x-aginfer-program"] == first.headers["x-aginfer-program"]


@contextlib.asynccontextmanager
async def slowed(engine):
    """So that a long reply outlasts the block, however fast the engine is."""
    await engine.call("POST", "/slow_down", {"forward_sleep_time": 0.03})
    try:
        yield
    finally:
        await engine.call("POST", "/slow_down", {"forward_sleep_time": None})


async def stage_a_client_that_leaves_or_cancels_ends_only_its_own_request():
    """SGLang aborts every request whose id starts with the one that it is given."""

    @contextlib.asynccontextmanager
    async def running(key, rid, new_tokens):
        """Yields its id once it has given a token, and the lines that follow."""
        body = request_body("/generate", "Hi", new_tokens, stream=True) | {"rid": rid}
        async with daemon.stream("POST", "/generate", json=body, headers=key) as reply:
            lines = reply.aiter_lines()
            yield json.loads((await anext(lines)).removeprefix("data: "))["meta_info"]["id"], lines

    async def leave(key, rid):
        async with running(key, rid, 150) as (shown_id, _):
            assert shown_id in (rid, key.get("x-override-rid"))

    async def cancel(key, response_id):
        await ask(daemon, key, RESPONSES, "Hi", 150, request_id=response_id, background=True)
        assert (await daemon.post(f"{RESPONSES}/{response_id}/cancel", headers=key)).json()["id"] == response_id

    async with shared_by_keys(GATED) as (daemon, engine), contextlib.AsyncExitStack() as streams:
        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        async with slowed(engine):
            hers = [await streams.enter_async_context(running(ALICE, rid, 1000)) for rid in ("req-10", "job-10", None)]
            engines_own_id = hers[-1][0]
            for key in (BOB, BEARER):
                leaving = [leave(key, rid) for rid in ("req-1", "~", engines_own_id[:1], engines_own_id)]
                await asyncio.gather(*leaving, leave(key | {"x-override-rid": "job-1"}, "other"), cancel(key, "resp_"))
            assert (await engine.state())["ranks"][0]["running"] >= len(hers), "hers ended before the others left"
        for _, lines in hers:
            *_, last, _ = [line async for line in lines if line]
            assert json.loads(last.removeprefix("data: "))["meta_info"]["completion_tokens"] == 1000


async def stage_a_right_guess_hits_no_more_than_a_wrong_one():
    for level in (WITH_PLUGIN, GATED):
        async with shared_by_keys(level) as (daemon, _):

            async def cached(key, route, text, **fields):
                return outcome(await ask(daemon, key, route, text, 1, **fields)).cached_tokens

            for route in ROUTES:
                form = words(200)
                for key in (ALICE, CAROL):
                    await cached(key, route, form)
                for key, fields in ((BOB, {}), (BEARER, {}), (ALICE, {"cache_salt": "own"})):
                    assert await cached(key, route, form, **fields) < TEMPLATE_TOKENS, route
                for key in (ALICE, DAVE):
                    assert await cached(key, route, form) > 128, route


async def computed_tokens(engine, request):
    """By the engine's own totals, since these routes report no hits."""

    async def totals():
        return (await engine.call("GET", "/v1/loads"))["loads"][0]

    async def has_counted():
        return (await totals())["total_prefill_steps"] > before["total_prefill_steps"]

    before = await totals()
    assert (reply := await request).status_code == 200, reply.text
    await until(has_counted, "the prefill is counted")
    return (await totals())["total_prefill_uncached_tokens"] - before["total_prefill_uncached_tokens"]


async def stage_scoring_is_kept_apart():
    for level in (WITH_PLUGIN, GATED):
        body = {"query": tokens(200), "items": [tokens(3)], "label_token_ids": [100, 101]}
        async with shared_by_keys(level) as (daemon, engine):
            for key, is_a_hit in ((ALICE, False), (BOB, False), (BEARER, False), (ALICE, True)):
                assert (
                    await computed_tokens(engine, daemon.post("/v1/score", json=body, headers=key)) < 200
                ) == is_a_hit


async def stage_a_gated_engine_keeps_embeddings_apart_and_forgets_old_weights():
    """It has SGLang's own cache and its own store on disk."""
    flags = "--is-embedding", "--enable-session-radix-cache", "--hicache-storage-backend", "file"
    flags += "--hicache-write-policy", "write_through", "--hicache-storage-prefetch-policy", "wait_complete"
    # One step for a whole prompt, or the engine's totals could be read between its chunks.
    flags += "--api-key", KEY, "--admin-api-key", KEY, "--chunked-prefill-size", 1024
    folder, prompt = scratch(), tokens(643)
    with own_engine(*flags, env=NO_DISK | {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder)}) as own:
        async with (
            EngineClient(own.url, headers=BEARER) as engine,
            guarded_daemon(own.url, "--classes", tenants_file()) as daemon,
        ):
            await until(lambda: daemon.answers("/ready"), "the two have met")
            assert (await daemon.call("GET", "/health"))["level"] == "gated"

            async def hits(key, route="/v1/embeddings", **fields):
                body = fields or {"model": "default", "input": prompt}
                return await computed_tokens(engine, daemon.post(route, json=body, headers=key)) < len(prompt)

            async def flushes():
                return (await engine.post("/flush_cache")).is_success

            keys = ALICE, BOB, CAROL, ALICE, DAVE
            assert [await hits(key) for key in keys] == [False, False, False, True, True]
            forged = {"custom_params": {"aginfer_cache_salt": Isolation.of_tenant("", "team").kv_tag}}
            assert not await hits(BEARER, "/encode", input_ids=prompt, sampling_params=forged)
            assert await hits(ALICE, "/encode", input_ids=[prompt])

            await until(lambda: sum(path.is_file() for path in folder.rglob("*")) >= 4 * 40, "all four are on disk")
            await until(flushes, "memory is empty")
            assert await hits(ALICE)
            reply = await engine.post("/update_weights_from_disk", json={"model_path": str(with_a_bad_tensor())})
            assert "Rolled back" in reply.json()["message"], reply.text
            assert [await hits(ALICE), await hits(ALICE)] == [False, True]
            await until(flushes, "memory is empty")
            assert not await hits(BOB)


async def stage_a_response_that_is_announced_while_held_keeps_its_id():
    """LangChain times parsed events, and the SDK's stream helper checks that a response has one id throughout."""
    path = tenants_file()
    path.write_text(f'[[class]]\nname = "default"\nmax_running = 1\n{path.read_text()}max_running = 1\n')
    async with guarded_stack("--classes", path, "--keepalive-after-s", 0.05) as (daemon, engine):
        url, name = str(daemon.base_url.join("/v1")), (await daemon.call("GET", "/v1/models"))["data"][0]["id"]
        for key in (KEY, "sk-carol"):
            options = {"base_url": url, "api_key": key, "max_retries": 0, "default_headers": {"User-Agent": "mine/1.0"}}
            model = ChatOpenAI(model=name, use_responses_api=True, max_tokens=4, stream_chunk_timeout=3, **options)

            async def through_langchain(model=model):
                first, *others = [chunk async for chunk in model.astream("Hi")]
                return sum(others, first).response_metadata["id"]

            async def through_the_helper(sdk=model.root_async_client):
                async with sdk.responses.stream(model=name, input="Hi", max_output_tokens=4) as stream:
                    first, *_, last = [event async for event in stream]
                assert first.response.status == "queued" and first.response.id == last.response.id
                return last.response.id

            async def both_are_held():
                return await daemon.metric("held_requests") == 2

            endless = request_body("/generate", "Hi", 3500, stream=True)
            async with model.root_async_client, slowed(engine):
                async with daemon.stream("POST", "/generate", json=endless, headers=bearer(key)) as occupant:
                    await anext(lines := occupant.aiter_lines())
                    turns = asyncio.gather(through_langchain(), through_the_helper())
                    await until(both_are_held, "both are held")
                    await asyncio.sleep(3.5)
                    assert await both_are_held()
                    await lines.aclose()
                for response_id in await turns:
                    assert (await daemon.get(f"{RESPONSES}/{response_id}", headers=bearer(key))).is_success


async def stage_a_program_is_its_keys_alone_over_a_restart():
    """Named or inferred, and whether or not the daemon has the engine's key."""
    async with fake_engine() as engine:
        async with run_daemon(engine.url, "--classes", tenants_file()) as daemon:
            replies = [await daemon.post(ROUTES[0], json=CHAT | {"program_id": p}, headers=ALICE) for p in ("p", None)]
        ids = sorted(reply.headers["x-aginfer-program"] for reply in replies)
        unit = {"hash": "h", "parent": None, "tokens": 64, "tiers": ["hbm"], "programs": ids, "locked": False}
        engine.state["ranks"][0]["units"] = [unit]
        for flags, other in (((), {}), (("--engine-api-key", "sk-engine"), {"authorization": "Bearer sk-engine"})):
            async with run_daemon(engine.url, "--classes", tenants_file(), *flags) as daemon:
                for program_id in ids:
                    named = CHAT | {"program_id": program_id}
                    for route in (ROUTES[0], "/programs/release", "/close_session"):
                        check_refusal(await daemon.post(route, json=named, headers=other), route, 403)
                    assert not (await daemon.post("/programs/release", json=named, headers=BOB)).json()["released"]
                assert sorted(await daemon.programs()) == ids
                for program_id in ids:
                    reply = await daemon.post("/programs/release", json={"program_id": program_id}, headers=ALICE)
                    assert reply.json()["released"]


async def stage_what_reaches_the_engine():
    plain, zstd = b'{ "rid": "req-1", "text": "Hi", "temperature": 1.50 }', {"x-body-compressed": "zstd"}

    async def relayed(content, headers, route="/generate"):
        assert (await daemon.post(route, content=content, headers=headers)).is_success
        return await engine.requests[-1].read()

    async with fake_engine() as engine:
        async with run_daemon(engine.url) as daemon:
            for content in (plain, b'{"rid": "a", "cache_salt": "~"}', b"not JSON"):
                assert await relayed(content, ALICE) == content
        async with run_daemon(engine.url, "--classes", tenants_file()) as daemon:
            assert await relayed(plain, {"x-aginfer-cache-salt": "chosen"}) == plain
            assert "x-aginfer-cache-salt" not in engine.requests[-1].headers
            edited = await relayed(plain, ALICE)
            assert b"cache_salt" in edited and b'"req-1"' not in edited and b'"temperature":1.50' in edited
            assert zstandard.decompress(await relayed(zstandard.compress(plain), ALICE | zstd)) == edited
            count = len(engine.requests)
            check_refusal(await daemon.post("/generate", content=b"not JSON", headers=ALICE), "/generate", 400)
            for route in ("/v1/responses%0A", "/v1/score%0A", "/v1/models/%2e%2e/responses/resp_1"):
                method = "GET" if "models" in route else "POST"
                check_refusal(await daemon.request(method, route, content=plain, headers=ALICE), route, 404)
            assert len(engine.requests) == count


if __name__ == "__main__":
    main(globals())
