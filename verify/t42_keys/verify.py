"""One key cannot read, continue, cancel, end or detect another's work in the real engine, also after a restart."""

import asyncio
import contextlib
import json
import secrets

import zstandard

from aginfer.proxy.reply import ReplyReader
from harness.apis import ROUTES, request_body, words
from harness.clients import tokens
from harness.daemons import run_daemon
from harness.fake_engine import CHAT, fake_engine
from harness.guarded import BEARER, guarded_stack
from harness.stages import main
from harness.tenants import ALICE, BOB, CAROL, DAVE, tenants_file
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
    reply = await daemon.post(route, json=request_body(route, text, new_tokens) | fields, headers=key)
    assert reply.status_code == 200, reply.text
    return reply


def outcome(reply):
    reader = ReplyReader(streamed=reply.headers["content-type"].startswith("text/event-stream"))
    reader.feed(reply.content)
    return reader.outcome()


async def uses_of(daemon, key, response_id):
    continuing = request_body(RESPONSES, "And?") | {"previous_response_id": response_id}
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
        hers = [await streams.enter_async_context(running(ALICE, rid, 1000)) for rid in ("req-10", "job-10", None)]
        engines_own_id = hers[-1][0]
        for key in (BOB, BEARER):
            leaving = [leave(key, rid) for rid in ("req-1", "~", engines_own_id[:1])]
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


async def stage_scoring_is_kept_apart_or_refused():
    body = {"query": tokens(200), "items": [tokens(3)], "label_token_ids": [100, 101]}

    async def hits_of(key):
        before = sum((await engine.state())["ranks"][0]["hit_tokens"].values())
        assert (await daemon.post("/v1/score", json=body, headers=key)).status_code == 200
        await engine.settled()
        return sum((await engine.state())["ranks"][0]["hit_tokens"].values()) - before

    async with shared_by_keys(WITH_PLUGIN) as (daemon, engine):
        assert [await hits_of(key) > 0 for key in (ALICE, BOB, BEARER, ALICE)] == [False, False, False, True]
    async with shared_by_keys(GATED) as (daemon, _):
        for route in ("/v1/score", "/v1/embeddings", "/v1/rerank", "/encode", "/v1/audio/transcriptions"):
            check_refusal(await daemon.post(route, json=body, headers=ALICE), route, 403)
        assert (await daemon.post("/v1/score", json=body)).is_success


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
