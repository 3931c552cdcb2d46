"""The proxy: all five routes reach the engine and own KV, replies pass as they are, and a client may leave."""

import asyncio
import contextlib
import gzip
import re
import socket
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
from harness.tls import self_signed
from harness.wire import check_refusal

SURELY_UNFINISHED_TOKENS = 3500
OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"content-length: 5\r\n\r\nhello"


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


class ScriptedEngine:
    """Answers each relayed request with `reply`, as it is. Control requests get a 503."""

    def __init__(self):
        self.reply, self.hangs_up = HELLO, False
        self.heads, self.readers = [], []

    @contextlib.asynccontextmanager
    async def up(self, tls=None):
        async with await asyncio.start_server(self._serve, "127.0.0.1", ssl=tls) as server:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                size = re.search(rb"(?i)content-length: (\d+)", head)
                await reader.readexactly(int(size[1]) if size else 0)
                if b"/aginfer/" in head:
                    writer.write(b"HTTP/1.1 503 Busy\r\nconnection: close\r\n\r\n")
                    return
                self.heads.append(head)
                self.readers.append(reader)
                writer.write(self.reply)
                if self.hangs_up:
                    return


async def stage_every_framing_of_a_reply_is_read():
    engine = ScriptedEngine()
    async with engine.up() as address, run_daemon(f"http://{address}", healthy=False) as daemon:
        for engine.reply, engine.hangs_up in (
            (b"HTTP/1.1 103 Early Hints\r\nx-other: 1\r\n\r\n" + HELLO, False),
            (OK + b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\nx-other: 1\r\n\r\n", False),
            (HELLO + OK + b"content-length: 5\r\nx-other: 1\r\n\r\nstray", False),
            (OK + b"\r\nhello", True),
        ):
            reply = await daemon.post(ROUTES[0], json=CHAT)
            assert (reply.status_code, reply.text) == (200, "hello") and "x-other" not in reply.headers, engine.reply

        engine.reply, engine.hangs_up = HELLO.removesuffix(b"hello"), False
        assert (await daemon.head("/v1/models")).headers["content-length"] == "5"
        for engine.reply, engine.hangs_up in ((b"SSH-2.0\r\n", False), (OK, True)):
            check_refusal(await daemon.post(ROUTES[0], json=CHAT), ROUTES[0], 502)
        engine.reply = HELLO[:-1]
        with pytest.raises(httpx.RemoteProtocolError):
            await daemon.post(ROUTES[0], json=CHAT)
        assert "Traceback" not in daemon.process.log


async def stage_connections_are_kept_and_expire_and_nothing_is_sent_twice():
    engine = ScriptedEngine()
    async with engine.up() as address, run_daemon(f"http://{address}", healthy=False) as daemon:

        async def is_reused():
            replies = [await daemon.post(ROUTES[0], json=CHAT) for _ in range(2)]
            assert all(reply.text == "hello" for reply in replies)
            return engine.readers[-1] is engine.readers[-2]

        await until(is_reused, "a connection serves two requests")
        await until(engine.readers[-1].at_eof, "the daemon closes the idle connection")
        await until(is_reused, "another takes its place")
        engine.reply, engine.hangs_up, sent = b"", True, len(engine.heads)
        check_refusal(await daemon.post(ROUTES[0], json=CHAT), ROUTES[0], 502)
        assert len(engine.heads) == sent + 1


async def stage_an_engine_url_may_have_tls_a_login_and_a_path():
    tls, certificate = self_signed()
    engine, large = ScriptedEngine(), bytes(4 << 20)
    engine.reply = OK + b"content-length: %d\r\n\r\n" % len(large) + large
    async with engine.up(tls) as address:
        url = f"https://me:secret@{address}/base/"
        async with run_daemon(url, env={"SSL_CERT_FILE": str(certificate)}, healthy=False) as daemon:
            for engine.hangs_up in (False, True):
                assert (await daemon.post("/generate", content=large)).content == large
        assert engine.heads[0].startswith(f"POST /base/generate HTTP/1.1\r\nhost: {address}\r\n".encode())
        assert b"\r\nauthorization: Basic bWU6c2VjcmV0\r\n" in engine.heads[0]
        async with run_daemon(url, healthy=False) as distrustful:
            check_refusal(await distrustful.post("/generate", json=CHAT), "/generate", 502)


async def stage_an_engine_that_stops_writing_before_it_has_read_a_body_gives_502():
    done = asyncio.Event()

    async def half_close(reader, writer):
        with contextlib.closing(writer):
            if b"/aginfer/" not in await reader.readline():
                writer.get_extra_info("socket").shutdown(socket.SHUT_WR)
                await done.wait()

    async with await asyncio.start_server(half_close, "127.0.0.1") as server:
        async with run_daemon(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", healthy=False) as daemon:
            check_refusal(await daemon.post("/v1/embeddings", content=bytes(20 << 20), timeout=20), ROUTES[0], 502)
        done.set()


if __name__ == "__main__":
    main(globals())
