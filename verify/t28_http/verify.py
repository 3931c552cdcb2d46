"""Ordinary HTTP: what a client can send to SGLang directly, it can send through the daemon."""

import gzip
import json
import socket
import unittest
import zlib

import psutil
import pytest
import zstandard
from aiohttp import web

from harness.apis import ROUTES, request_body
from harness.clients import Client
from harness.daemons import run_daemon, stack
from harness.engines import shared_engine
from harness.fake_engine import CHAT, fake_engine
from harness.holding import busy_stack
from harness.stages import main, until
from harness.wire import check_refusal, connection, exchange, head, message, read_reply

H2C = b"connection: Upgrade, HTTP2-Settings", b"upgrade: h2c", b"http2-settings: AAMAAABkAAQCAAAAAAIAAAAA"
ORIGIN = {"origin": "http://localhost:3000"}
ZSTD = {"x-body-compressed": "zstd"}


def chunked(content, *trailers):
    chunks = (b"%x;note=1\r\n%s\r\n" % (len(piece), piece) for piece in (content[:7], content[7:]))
    return b"".join(chunks) + b"\r\n".join([b"0", *trailers, b"", b""])


async def stage_a_body_arrives_whole_however_it_is_sent():
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, connection(daemon) as (reader, writer):
        for size in (10, 1_000_000):
            content = json.dumps(CHAT | {"program_id": "p", "padding": "x" * size}).encode()
            framings = {
                b"content-length: %d" % len(content): content,
                b"transfer-encoding: chunked": chunked(content, b"x-aginfer-program: trailer", b"x-late: 1"),
            }
            for framing, data in framings.items():
                for upgrade in ((), H2C, (b"proxy-connection: upgrade", b"upgrade: TLS/1.2")):
                    writer.write(head(b"/generate", framing, *upgrade) + data)
                    at_once = await read_reply(reader)
                    writer.write(head(b"/generate", framing, *upgrade, b"expect: 100-continue"))
                    assert (await read_reply(reader)).status_code == 100
                    writer.write(data)
                    for reply in (at_once, await read_reply(reader)):
                        assert (reply.status_code, reply.headers["x-aginfer-program"]) == (200, "p")
                    for request in engine.requests[-2:]:
                        assert await request.read() == content
                        assert not {"upgrade", "http2-settings", "x-late"} & {name.lower() for name in request.headers}

        writer.write(head(b"/v1/models", *H2C, method=b"GET") + message(b"/generate", CHAT, *H2C) * 2)
        assert [(await read_reply(reader)).status_code for _ in range(3)] == [200] * 3
        assert (await exchange(daemon, head(b"127.0.0.1:1", method=b"CONNECT"))).status_code == 400


async def stage_end_to_end_headers_pass_and_no_others():
    async def answer(_):
        hop = [("connection", "x-hop"), ("x-hop", "1"), ("proxy-authenticate", "Basic"), ("keep-alive", "timeout=5")]
        kept = [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("location", "/elsewhere"), ("x-long", "x" * 20_000)]
        return web.Response(status=307, headers=hop + kept)

    hop = b"connection: X-One , x-two", b"connection: x-three", b"x-one: 1", b"x-two: 2", b"x-three: 3", b"te: trailers"
    hop += b"proxy-authorization: Basic c2VjcmV0", b"proxy-connection: keep-alive", b"keep-alive: 5"
    kept = [(b"x-twice", b"1"), (b"x-twice", b"2"), (b"x-title", "研究".encode()), (b"cookie", b'a="b c";;d')]
    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        engine.generate = answer
        for _ in range(2):
            reply = await exchange(daemon, head(b"/v1/embeddings", *hop, *map(b": ".join, kept), b"x-name: Jos\xe9"))
            assert (reply.status_code, reply.headers.get_list("set-cookie")) == (307, ["a=1", "b=2"])
            assert not {"x-hop", "proxy-authenticate", "keep-alive"} & set(reply.headers) and reply.headers["x-long"]
            _, *received, _ = engine.requests.pop().raw_headers
            assert received == [*kept, (b"x-name", "José".encode())] and not engine.requests


async def stage_a_websocket_is_refused_with_426():
    handshake = b"connection: Upgrade", b"upgrade: WebSocket", b"sec-websocket-version: 13", b"sec-websocket-key: a2V5"
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, connection(daemon) as (reader, writer):
        for route in ("/v1/responses", "/v1/realtime", "/v1/models"):
            writer.write(head(route.encode(), *handshake, method=b"GET"))
            check_refusal(await read_reply(reader), route, 426)
        writer.write(message(b"/v1/responses", CHAT))
        assert (await read_reply(reader)).status_code == 200


async def stage_http_1_0_gets_no_chunks_and_a_reset_if_its_stream_is_cut():
    async def stream(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(b"data: {}\n\n")
        if "cut" in request.query:
            request.transport.close()
        return reply

    async def ask(target):
        async with connection(daemon) as (reader, writer):
            writer.write(message(target, CHAT).replace(b"HTTP/1.1", b"HTTP/1.0"))
            return (await reader.read()).partition(b"\r\n\r\n")[2]

    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        assert json.loads(await ask(b"/generate"))["choices"]
        engine.generate = stream
        assert await ask(b"/generate") == b"data: {}\n\n"
        with pytest.raises(ConnectionResetError):
            await ask(b"/generate?cut")


async def stage_any_address_includes_ipv4():
    if not socket.has_dualstack_ipv6():
        raise unittest.SkipTest("it needs IPv6")
    async with fake_engine() as engine, run_daemon(engine.url, "--host", "::") as daemon:
        assert (await daemon.post(ROUTES[0], json=CHAT)).is_success and await daemon.programs()


async def stage_methods_and_cross_origin_requests_get_the_engines_answer():
    def seen(reply):
        return reply.status_code, {name: value for name, value in reply.headers.items() if "access-control" in name}

    preflight = ORIGIN | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    async with stack(shared_engine()) as (daemon, engine):
        asks = [("OPTIONS", route, preflight) for route in (*ROUTES, "/v1/models", "/close_session")]
        asks += [(method, "/v1/models", ORIGIN) for method in ("OPTIONS", "GET", "HEAD")]
        asks += [("PUT", "/generate", ORIGIN), ("POST", "/generate/", {}), ("POST", "/separate_reasoning", {})]
        for method, route, headers in asks:
            body = request_body("/generate", "Hello") if method in ("PUT", "POST") else None
            direct, relayed = [
                await side.request(method, route, headers=headers, json=body) for side in (engine, daemon)
            ]
            assert seen(relayed) == seen(direct), (method, route)
        assert len(await daemon.programs()) == 1

        _, engines_own = seen(await engine.get("/v1/models", headers=ORIGIN))
        assert seen(await daemon.post(ROUTES[0], json={"program_id": "x" * 300}, headers=ORIGIN)) == (400, engines_own)
        assert seen(await daemon.options("/aginfer/mode", headers=preflight)) == (405, {})
        assert seen(await daemon.post("/aginfer/abort_held", headers=ORIGIN | {"x-aginfer-token": ""})) == (401, {})


async def stage_a_web_page_needs_a_key_unless_it_is_local_or_listed():
    page = {"origin": "https://site.example"}
    asks = [
        ("OPTIONS", ROUTES[0], page | {"access-control-request-method": "POST"}),
        # A browser sends these with no preflight.
        *(("POST", route, page | {"content-type": "text/plain"}) for route in (*ROUTES, "/programs/release")),
        # The site has pointed its own name at loopback.
        ("POST", ROUTES[0], {"origin": "http://site.example:8300", "host": "site.example:8300"}),
        ("GET", "/v1/responses/resp_1", {"host": "site.example:8300"}),
    ]
    async with fake_engine() as engine:
        async with run_daemon(engine.url, "--allow-origins", "https://app.example") as daemon:
            for method, route, headers in asks:
                reply = await daemon.request(method, route, headers=headers, json=CHAT)
                check_refusal(reply, route, 403)
                assert "access-control-allow-origin" not in reply.headers
            assert not engine.requests
            for headers in (ORIGIN, {"origin": "https://app.example"}, {}):
                assert (await daemon.post(ROUTES[0], json=CHAT, headers=headers)).is_success
                assert ("via" in engine.requests[-1].headers) == bool(headers)
        async with run_daemon(engine.url, "--engine-api-key", "key") as daemon:
            assert (await daemon.options(ROUTES[0], headers=page)).is_success
            assert (await daemon.post(ROUTES[0], json=CHAT, headers=page)).status_code == 401
            assert (await daemon.post(ROUTES[0], json=CHAT, headers=page | {"authorization": "Bearer key"})).is_success


async def stage_a_compressed_body_is_scheduled_and_relayed_as_sent():
    plain = json.dumps(request_body(ROUTES[0], "x" * 20_000) | {"program_id": "packed"}).encode()
    content = zstandard.compress(plain[:100]) + zstandard.compress(plain[100:])
    async with busy_stack() as (daemon, engine), connection(daemon) as (reader, writer):
        writer.write(
            head(ROUTES[0].encode(), b"x-body-compressed: zstd", b"content-length: %d" % len(content)) + content
        )
        await until(lambda: daemon.is_in_state("packed", "paused"), "it is held like a plain one")
        engine.finish.set()
        assert (await read_reply(reader)).status_code == 200
        assert (await engine.requests[-1].read(), engine.requests[-1].headers["x-body-compressed"]) == (content, "zstd")
        assert (await daemon.post("/programs/release", content=content, headers=ZSTD)).json()["released"]
        assert (await daemon.post(ROUTES[0], content=b"not zstd", headers=ZSTD)).is_success

        relayed, bomb = len(engine.requests), zstandard.compress(bytes(1 << 24)) * 4096
        for route in (*ROUTES, "/v1/embeddings", "/programs/release"):
            check_refusal(await daemon.post(route, content=bomb, headers=ZSTD), route, 413)
        assert len(engine.requests) == relayed and psutil.Process(daemon.process.popen.pid).memory_info().rss < 1 << 30


async def stage_a_compressed_reply_is_counted_and_relayed_as_sent():
    plain = json.dumps({"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 777}}).encode()
    replies = {"gzip": gzip.compress(plain), "deflate": zlib.compress(plain), "zstd": zstandard.compress(plain)}

    async def answer(request):
        coding = request.headers["accept-encoding"]
        return web.Response(body=replies.get(coding, b"opaque"), headers={"content-encoding": coding})

    async with fake_engine() as engine, run_daemon(engine.url) as daemon, Client(daemon.base_url) as client:
        engine.generate = answer
        for coding in (*replies, "other"):
            headers = {"accept-encoding": coding, "x-aginfer-program": coding}
            async with client.stream("POST", ROUTES[0], json=CHAT, headers=headers) as reply:
                assert b"".join([chunk async for chunk in reply.aiter_raw()]) == replies.get(coding, b"opaque")
            assert ((await daemon.programs())[coding]["tokens"] == 777) == (coding in replies)


if __name__ == "__main__":
    main(globals())
