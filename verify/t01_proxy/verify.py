"""The proxy: all five routes reach the engine and own KV, replies pass as they are, and a client may leave."""

import asyncio
import gzip
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import httpx
import pytest
from aiohttp import web

from harness.apis import ROUTES, request_body, words
from harness.clients import tokens
from harness.daemons import run_daemon, stack
from harness.engines import shared_engine
from harness.fake_engine import CHAT, fake_engine
from harness.stages import main, until

SURELY_UNFINISHED_TOKENS = 3500


async def stage_every_route_owns_kv():
    async with stack(shared_engine()) as (daemon, engine):
        for route in ROUTES:
            for stream in (False, True):
                name, body = f"{route}:{stream}", request_body(route, words(200), stream=stream)
                # The body names the program on one pass and the header on the other.
                named = {"headers": {"x-aginfer-program": name}} if stream else {}
                reply = await daemon.post(route, json=body if stream else body | {"program_id": name}, **named)
                assert reply.status_code == 200, reply.text
                assert reply.headers["x-aginfer-program"] == name and reply.headers["x-aginfer-wait-ms"].isdigit()
                assert reply.headers["content-type"].startswith("text/event-stream" if stream else "application/json")
                assert 192 <= await engine.resident(name) <= 256, name
                program = (await daemon.programs())[name]
                assert (program["state"], program["turns"]) == ("acting", 1)
                if not stream or route in ROUTES[2:]:
                    assert 200 <= program["tokens"] <= 256, f"{name}: usage was not read"


async def stage_answers_and_errors_match_the_engine():
    async with stack(shared_engine()) as (daemon, engine):
        prompt = tokens(100)
        assert (await daemon.turn("p", prompt)).same_as(await engine.turn(None, prompt))
        for route in ROUTES:
            for content in (b"{not json", b"[]", b'{"max_tokens": "many"}'):
                options = {"content": content, "headers": {"content-type": "application/json"}}
                direct, relayed = await engine.post(route, **options), await daemon.post(route, **options)
                assert relayed.status_code == direct.status_code >= 400
                assert relayed.content == direct.content
        assert (await daemon.get("/v1/models")).json()["data"][0]["id"]
        count = await daemon.post("/v1/messages/count_tokens", json=request_body("/v1/messages", words(50)))
        assert count.json()["input_tokens"] > 50
        assert (await daemon.call("GET", "/health"))["outbound_consecutive_failures"] == 0


async def stage_leaving_stops_the_generation():
    async with stack(shared_engine()) as (daemon, engine):

        async def running():
            return (await engine.state())["ranks"][0]["running"]

        for route in ROUTES:
            for stream in (True, False):
                body = request_body(route, words(20), SURELY_UNFINISHED_TOKENS, stream=stream) | {"program_id": "p"}
                request = asyncio.create_task(daemon.post(route, json=body))
                await until(running, f"{route} is generating")
                request.cancel()
                await until(lambda: daemon.is_in_state("p", "acting"), "the daemon lets the turn go")
                await engine.settled()
                assert (await engine.tier("hbm"))["used_tokens"] < SURELY_UNFINISHED_TOKENS, f"{route} ran to its end"
                await engine.flush()


async def stage_programs_end_and_expire():
    async with stack(shared_engine(), "--program-idle-s", 4) as (daemon, engine):
        for name in ("deleted", "released", "closed", "idle"):
            await daemon.turn(name, tokens(64))
        await daemon.call("DELETE", "/aginfer/programs/deleted")
        await daemon.call("POST", "/programs/release", {"program_id": "released"})
        await daemon.call("POST", "/close_session", {"session_id": "closed"})
        assert (await daemon.programs()).keys() <= {"idle"}
        assert (await daemon.delete("/aginfer/programs/deleted")).status_code == 404

        async def all_gone():
            return not await daemon.programs() and not await engine.units()

        await until(all_gone, "the idle program expires, and the engine hears of every end")


async def stage_bytes_pass_unchanged_and_unbuffered():
    chunks = [b"da", b'ta: {"a": "\xe2\x82', b'\xac"}\r\n\r\n: comment\n\n', b"\xff\x00data: [DONE]\n\n"]
    received = asyncio.Queue()

    async def one_chunk_at_a_time(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream", "x-engine": "yes"})
        await reply.prepare(request)
        for chunk in chunks:
            await reply.write(chunk)
            await received.get()
        return reply

    async def compressed(request):
        return web.Response(body=gzip.compress(b"{}", mtime=0), status=418, headers={"content-encoding": "gzip"})

    async with fake_engine() as engine, run_daemon(engine.url, env={"AGINFER_TOKEN": "secret"}) as daemon:
        engine.generate, body = one_chunk_at_a_time, b'{ "messages" : [] ,"x":1.50}'
        async with daemon.stream("POST", ROUTES[0] + "?a=%2F", content=body, headers={"authorization": "k"}) as reply:
            assert (reply.headers["x-engine"], reply.headers["x-accel-buffering"]) == ("yes", "no")
            arrived = []
            async for chunk in reply.aiter_raw():
                arrived.append(chunk)
                received.put_nowait(None)
        assert arrived == chunks
        (request,) = engine.requests
        assert (await request.read(), request.raw_path) == (body, ROUTES[0] + "?a=%2F")
        assert request.headers["authorization"] == "k" and "x-aginfer-token" not in request.headers

        engine.generate = compressed
        async with daemon.stream("POST", ROUTES[0], json=CHAT) as reply:
            assert reply.status_code == 418
            assert b"".join([chunk async for chunk in reply.aiter_raw()]) == gzip.compress(b"{}", mtime=0)


async def stage_a_cut_stream_does_not_look_complete():
    async def cut(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(b"data: {}\n\n")
        request.transport.close()
        return reply

    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        engine.generate = cut
        with pytest.raises(httpx.RemoteProtocolError):
            await daemon.post(ROUTES[0], json=CHAT)
        assert len(engine.requests) == 1


async def stage_a_client_that_does_not_read_holds_the_engine_back():
    """The reply is far larger than the buffers of its four sockets."""
    block, blocks, written, polls = bytes(range(256)) * 4096, 256, [], []

    async def flood(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        for number in range(blocks):
            await reply.write(block)
            written.append(number)
        return reply

    async with fake_engine() as engine, run_daemon(engine.url) as daemon:

        async def stalled():
            await daemon.call("GET", "/health")
            polls.append(len(written))
            return polls[-5:] == [len(written)] * 5

        engine.generate = flood
        async with daemon.stream("POST", ROUTES[0], json=CHAT) as reply:
            await until(stalled, "the engine can write no more")
            assert len(written) < blocks / 2
            size, pattern = 0, block * 2
            async for chunk in reply.aiter_raw():
                assert pattern.startswith(chunk, size % len(block))
                size += len(chunk)
        assert size == blocks * len(block)


async def stage_more_streams_than_a_round_serves_each_get_their_own_events():
    streams, events = 80, 20
    step = asyncio.Barrier(streams)

    async def in_step(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        for event in range(events):
            await step.wait()
            await reply.write(f"data: {request.query_string} {event}\n\n".encode())
        return reply

    async with fake_engine() as engine, run_daemon(engine.url, "--mode", "observe") as daemon:
        engine.generate = in_step
        replies = await asyncio.gather(*(daemon.post(f"{ROUTES[0]}?{n}", json=CHAT) for n in range(streams)))
        for number, reply in enumerate(replies):
            assert reply.text == "".join(f"data: {number} {event}\n\n" for event in range(events))


if __name__ == "__main__":
    main(globals())
