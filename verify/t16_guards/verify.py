"""Tokens, keys and limits hold, and bad input gets a clear error that costs nobody else anything."""

import asyncio
import contextlib
import json
from urllib.parse import quote

from aiohttp import web

from harness.apis import ROUTES, request_body, words
from harness.clients import Client, tokens
from harness.daemons import run_daemon
from harness.fake_engine import CHAT, fake_engine
from harness.guarded import AUTHORISED, BEARER, KEY, guarded_engine, guarded_stack
from harness.holding import busy_stack, cold, hold
from harness.overload import UNENDING_TEXT
from harness.processes import TOKEN, scratch
from harness.scripted import Say, streamed
from harness.stages import main, until
from harness.wire import check_refusal, connection, exchange, head, message, read_reply

ENGINE_CONTROL = "GET state", "POST migrate", "PUT hints", "PUT program_paused", "GET thresholds", "PUT thresholds"
DAEMON_CONTROL = (
    *("GET state", "GET overview", "GET programs", "DELETE programs/p", "POST event", "POST abort_held"),
    *("GET thresholds", "PUT thresholds", "GET mode", "PUT mode"),
)
MAX_BODY_BYTES = 64 << 20
WITH_TOKEN = f"x-aginfer-token: {TOKEN}".encode()


async def statuses(client, routes, headers):
    calls = (route.split() for route in routes)
    return {(await client.request(verb, f"/aginfer/{name}", headers=headers)).status_code for verb, name in calls}


async def stage_both_sides_need_the_token_and_keys_reach_the_engine():
    async with guarded_stack() as (daemon, engine):
        for side, routes in ((daemon, DAEMON_CONTROL), (engine, ENGINE_CONTROL)):
            async with Client(side.base_url, token=None, headers=BEARER) as stranger:
                for offered in ({}, *({"x-aginfer-token": guess} for guess in ("", TOKEN[:-1], b"\xe9"))):
                    assert await statuses(stranger, routes, offered) == {401}
                assert 401 not in await statuses(stranger, routes, {"x-aginfer-token": TOKEN})
        await until(lambda: '/aginfer/state HTTP/1.1" 401' in guarded_engine().process.log, "a refusal is logged")

        async with Client(daemon.base_url) as agent:
            for route in ROUTES:
                for headers, status in (({}, 401), ({"authorization": "Bearer wrong"}, 401), (BEARER, 200)):
                    reply = await agent.post(route, json=request_body(route, "Hello"), headers=headers)
                    assert reply.status_code == status, f"{route}: {reply.text}"
        assert len(await daemon.programs()) == len(ROUTES), "a refused request left a program behind"


async def stage_the_daemon_takes_the_keys_that_the_engine_takes():
    forms = "Bearer {}", "bearer {}", "BEARER {}", "Bearer  {}", "Bearer\t{}", "Basic {}", "{}", "Bearer {}x", "Bearer"
    offers = [[("authorization", form.format(KEY))] for form in forms] + [[("x-api-key", KEY)], []]
    offers += [[("authorization", f"Bearer {key}") for key in keys] for keys in ((KEY, "wrong"), ("wrong", KEY))]
    async with guarded_stack() as (daemon, engine), Client(daemon.base_url) as ours, Client(engine.base_url) as theirs:
        for headers in offers:
            for method in ("GET", "OPTIONS"):
                relayed, direct = [await side.request(method, "/v1/models", headers=headers) for side in (ours, theirs)]
                assert relayed.status_code == direct.status_code, (method, headers)
                assert ("aginfer: " in relayed.text) == (direct.status_code == 401)


async def stage_a_stranger_is_refused_unread_and_leaves_nothing():
    routes = (*ROUTES, "/v1/embeddings", "/v1/messages/count_tokens", "/programs/release", "/close_session")
    async with fake_engine() as engine:
        unit = {"hash": "h", "parent": None, "tokens": 64, "tiers": ["hbm"], "programs": ["adopted"], "locked": False}
        engine.state["ranks"][0]["units"] = [unit]
        async with run_daemon(engine.url, "--engine-api-key", KEY, "--max-programs", 1) as daemon:
            for route in routes:
                for extra in (b"authorization: Bearer wrong", b"x-api-key: " + KEY.encode(), b"expect: 100-continue"):
                    # No byte of the body is ever sent.
                    request = head(route.encode(), b"content-length: 9", b"x-aginfer-program: adopted", extra)
                    check_refusal(reply := await exchange(daemon, request), route, 401)
                    own = [name for name in reply.headers if name.startswith("x-aginfer")]
                    assert own == ["x-aginfer-request-id"] * (route in ROUTES)
            async with connection(daemon) as (reader, writer):
                writer.write(head(b"/generate", b"transfer-encoding: chunked") + b"0\r\n%s\r\n\r\n" % AUTHORISED)
                writer.write(message(b"/programs/release", {"program_id": "adopted", "padding": "x" * 1_000_000}))
                assert [(await read_reply(reader)).status_code for _ in range(2)] == [401, 401]
            assert list(await daemon.programs()) == ["adopted"] and not engine.requests
            assert await daemon.metric("turns_total") == 0


async def stage_unfinished_requests_are_bounded():
    async def stall(route, size_bytes):
        reader, writer = await connections.enter_async_context(connection(daemon))
        writer.write(head(route.encode(), b"content-length: %d" % (size_bytes + 1), WITH_TOKEN) + bytes(size_bytes))
        return await read_reply(reader)

    async with fake_engine() as engine, contextlib.AsyncExitStack() as connections:
        async with run_daemon(engine.url, "--max-upload-mib", 1) as daemon:
            replies = asyncio.as_completed([stall(route, 600_000) for route in (ROUTES[0], "/v1/embeddings") * 2])
            for _ in range(3):
                check_refusal(await next(replies), ROUTES[0], 429)
            assert (await daemon.post(ROUTES[0], json=CHAT | {"padding": "x" * 450_000})).is_success
            check_refusal(await next(replies), ROUTES[0], 429)

            for endless in (b"x-long: " + b"x" * 70_000, b"x: y\r\n" * 300):
                assert (await exchange(daemon, b"POST /generate HTTP/1.1\r\n" + endless)).status_code == 400
            async with connection(daemon) as (reader, writer):
                writer.write(head(b"/health", method=b"GET") * 200)
                with contextlib.suppress(ConnectionResetError):
                    assert (await reader.read()).count(b"200 OK") < 200

        async with run_daemon(engine.url, "--upload-timeout-s", 0.1) as daemon:
            for route in (*ROUTES, "/programs/release", "/aginfer/event"):
                check_refusal(await stall(route, 10), route, 408)


async def stage_an_operators_unknown_field_is_refused_and_the_engines_is_not():
    thresholds = {"theta_lo": 0.5, "theta_hi": 0.6, "theta_crit": 0.7}
    bodies = {"PUT mode": {"mode": "observe"}, "PUT thresholds": thresholds}
    async with busy_stack() as (daemon, _):
        held = await hold(daemon, ROUTES[0], "p")
        for route in set(DAEMON_CONTROL) - {"POST event"}:
            (verb, name), body = route.split(), bodies.get(route, {})
            reply = await daemon.request(verb, f"/aginfer/{name}", json=body | {"clas": "batch"})
            assert reply.status_code == 400 and "`clas`" in reply.text, route
            assert (await daemon.request(verb, f"/aginfer/{name}?class=batch", json=body)).status_code == 400, route
        for body in (b'{"class": null}', b'{"class": ""}', b'{"class": "bath"}', b"class=batch", b"null", b"[]"):
            assert (await daemon.post("/aginfer/abort_held", content=body)).status_code == 400, body
        assert await daemon.call("GET", "/aginfer/mode") == {"mode": "active"}
        assert await daemon.call("GET", "/aginfer/thresholds") != thresholds
        assert await daemon.is_in_state("p", "paused")
        await daemon.call("POST", "/aginfer/event", {"kind": "threshold", "from_a_later_release": 1})
        assert await daemon.call("POST", "/aginfer/abort_held", {"class": "default"}) == {"aborted": 1}
        check_refusal(await held, ROUTES[0], 503)


async def stage_no_spelling_reaches_an_admin_route():
    spellings = ["/{}", "//{}", "/{}/", "/./{}", "/%2F{}", "/generate;/../{}", "/generate?/../{}"]
    ups = "/../../../", "/%2e%2e/%2E%2E/", "%2f..%2f..%2f", "/%252e%252e/%252e%252e/", "\\..\\..\\", "/..;/..;/"
    for stem in ("/generate", "/v1/models/x", "/v1/models", "/v1/responses/x"):
        spellings += [stem + up + "{}" for up in (*ups, "/../../", "%0d%0a/", "%00/", "%3f/", "%23/")]
    async with guarded_stack() as (daemon, engine):
        epoch = (await engine.state())["epoch"]
        spellings.append(f"http://127.0.0.1:{daemon.base_url.port}/{{}}")
        for spelling in spellings:
            for method, name in ((b"POST", "flush_cache"), (b"GET", "flush_cache"), (b"GET", "server_info")):
                target = spelling.format(name).encode()
                reply = await exchange(daemon, message(target, {}, AUTHORISED, method=method))
                assert reply.status_code in (400, 404, 405), f"{target}: {reply.status_code} {reply.text}"
        assert (await engine.state())["epoch"] == epoch
        return f"{len(spellings)} spellings"


async def stage_bad_requests_never_count_towards_the_self_kill():
    async with guarded_stack("--sustained-escalate-fails", 1, "--sustained-escalate-age-s", 0) as (daemon, engine):
        for route in ROUTES:
            for stream in (False, True):
                reply = await daemon.post(route, json=request_body(route, words(9000), stream=stream))
                assert reply.status_code == 400 or (stream and '"error"' in reply.text), f"{route}: {reply.text}"
            for content in (b"", b"\xff", b"[" * 100_000, b'{"program_id": %s}' % (b"9" * 5000)):
                options = {"content": content, "headers": {"content-type": "application/json"}}
                direct, relayed = await engine.post(route, **options), await daemon.post(route, **options)
                assert relayed.status_code == direct.status_code
        for hints in (3, {"actions": "none"}, [None, None]):
            body = {"input_ids": tokens(20), "sampling_params": {"max_new_tokens": 1}, "kv_hints": hints}
            direct, relayed = await engine.post("/generate", json=body), await daemon.post("/generate", json=body)
            assert relayed.status_code == direct.status_code != 200, relayed.text
        assert await daemon.metric("turns_total", outcome="served") == 0
        await daemon.turn("p", tokens(20))
        await daemon.settled()
        assert await daemon.metric("outbound_failures_total") == 0


async def stage_one_key_cannot_touch_anothers_program():
    mine, theirs = {"authorization": "Bearer mine"}, {"x-api-key": "theirs"}
    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        named = CHAT | {"program_id": "p"}
        await daemon.post(ROUTES[0], json=named, headers=mine)
        for headers in (theirs, {"authorization": "Bearer theirs too"}):
            for route in ("/programs/release", "/close_session"):
                assert not (await daemon.post(route, json=named, headers=headers)).json()["released"]
            reply = await daemon.post(ROUTES[0], json=named, headers=headers | {"x-dynamo-session-final": "true"})
            assert reply.headers["x-aginfer-program"] == engine.requests[-1].headers["x-aginfer-program"] != "p"
        assert [(name, program["turns"]) for name, program in (await daemon.programs()).items()] == [("p", 1)]
        assert (await daemon.post("/programs/release", json=named, headers=mine)).json()["released"]


async def stage_body_and_id_limits():
    too_long = b"content-length: %d" % (MAX_BODY_BYTES + 1)
    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        for route in (*ROUTES, "/v1/messages/count_tokens", "/programs/release"):
            # No byte of the body is ever sent, so a reply that waited for it would not come.
            check_refusal(await exchange(daemon, head(route.encode(), too_long)), route, 413)
            asked = await exchange(daemon, head(route.encode(), too_long, b"expect: 100-continue"))
            check_refusal(asked, route, 413)
            assert asked.headers["connection"] == "close"
        for route in ROUTES:
            check_refusal(await daemon.post(route, json={"program_id": "x" * 257}), route, 400)

        async with connection(daemon) as (reader, writer):
            writer.write(head(b"/generate", b"transfer-encoding: chunked") + b"%x\r\n" % (MAX_BODY_BYTES + 1))
            writer.write(bytes(MAX_BODY_BYTES + 1))
            check_refusal(await read_reply(reader), "/generate", 413)
            assert not engine.requests
            writer.write(b"\r\n0\r\n\r\n" + message(b"/generate", CHAT))
            assert (await read_reply(reader)).status_code == 200
        assert (await daemon.post("/generate", content=bytes(MAX_BODY_BYTES))).status_code == 200


async def stage_held_limits_and_abort():
    flags = "--max-held", 2, "--max-held-mib", 1, "--max-programs", 4
    async with busy_stack(*flags) as (daemon, engine):
        # The second round fits only if the first gave back its places and bytes.
        for _ in range(2):
            held = {ROUTES[0]: await hold(daemon, ROUTES[0], "large", 700_000)}
            check_refusal(await cold(daemon, ROUTES[0], "over", 700_000), ROUTES[0], 429)
            held[ROUTES[2]] = await hold(daemon, ROUTES[2], "small")
            for route in ROUTES:
                check_refusal(await cold(daemon, route, "over"), route, 429)
            assert (await daemon.post(ROUTES[0], json=CHAT)).is_success, "a warm turn was refused"
            assert await daemon.call("POST", "/aginfer/abort_held") == {"aborted": 2}
            for route, request in held.items():
                check_refusal(await request, route, 503)
        assert len(await daemon.programs()) == 4 and not engine.occupant.done()

    (classes := scratch() / "classes.toml").write_text('[[class]]\nname = "interactive"\nweight = 10')
    async with busy_stack("--classes", classes) as (daemon, _):
        body = request_body(ROUTES[0], "y" * 20_000) | {"program_id": "person"}
        person = asyncio.create_task(daemon.post(ROUTES[0], json=body, headers={"x-aginfer-class": "interactive"}))
        await until(lambda: daemon.is_in_state("person", "paused"), "the person is held")
        job = await hold(daemon, ROUTES[0], "job")
        for name, request in (("default", job), ("interactive", person)):
            assert not request.done()
            assert await daemon.call("POST", "/aginfer/abort_held", {"class": name}) == {"aborted": 1}
            check_refusal(await request, ROUTES[0], 503)
        assert await daemon.call("POST", "/aginfer/abort_held", {"class": "interactive"}) == {"aborted": 0}

    async with busy_stack("--max-programs", 1) as (daemon, _):
        for route in ROUTES:
            check_refusal(await daemon.post(route, json=CHAT), route, 429)


async def stage_ids_stay_text_and_odd_requests_get_no_500():
    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        for name in ("a\r\nx-planted: 1", '<b>"marker"</b>', "\x00\x1b[2J", "é" * 128, "../%41 ?#"):
            reply = await daemon.post(ROUTES[0], json=CHAT | {"program_id": name})
            given = reply.headers["x-aginfer-program"]
            assert given.isascii() and given.isprintable() and "x-planted" not in reply.headers
            assert "marker" not in (await daemon.get("/metrics")).text
            assert await daemon.call("DELETE", f"/aginfer/programs/{quote(given, safe='')}") == {"ended": given}

        odd = [b"x-aginfer-program: \xff\xfe", b"authorization: \xff", b"x-empty:", b"x-tab: a\tb", b"x-del: \x7f"]
        odd += [b"host: [", b"content-encoding: odd", b"expect: wonders", b"cookie: ;;=", b"x-forwarded-for: ]["]
        requests = [message(b"/generate", CHAT, header) for header in odd]
        requests += [message(b"/generate" + tail, CHAT) for tail in (b"?", b"?%", b"?a=%zz&\xff", b'?"{|}', b"/")]
        requests += [head(b"/v1/models/%ff%00", method=b"GET"), head(b"/generate", b"content-length: " + b"0" * 5000)]
        for request in requests:
            assert (await exchange(daemon, request)).status_code < 500, request[:200]
        assert all(json.loads(line) for line in daemon.process.log.splitlines())


async def stage_served_means_that_the_turn_ended_well():
    endings = {"done": {"choices": [{"finish_reason": "stop"}]}, "error": {"error": {"message": "out of memory"}}}

    async def stream_and_linger(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        event = endings[request.headers["x-aginfer-program"]]
        await reply.write(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode())
        if event is endings["done"]:
            await asyncio.Event().wait()
        return reply

    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        engine.generate = stream_and_linger
        async with connection(daemon) as (reader, writer):
            writer.write(message(ROUTES[0].encode(), CHAT | {"program_id": "done"}))
            await reader.readuntil(b"[DONE]")
        assert "out of memory" in (await daemon.post(ROUTES[0], json=CHAT | {"program_id": "error"})).text
        await until(lambda: daemon.is_in_state("done", "acting"), "the daemon has seen the client hang up")
        assert {name: p["turns"] for name, p in (await daemon.programs()).items()} == {"done": 1, "error": 0}


async def stage_a_turn_ends_at_its_last_event_though_its_stream_is_open():
    """An agent with no id may send its next turn at once, which must not pass for another agent's."""
    may_close = asyncio.Event()

    async def stream_and_linger(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(streamed(request.path, Say(text="ok")).body)
        await may_close.wait()
        await reply.write(b": the end\n\n")
        return reply

    async def turns_by_program():
        return [program["turns"] for program in (await daemon.programs()).values()]

    last_events = {ROUTES[0]: b"[DONE]", ROUTES[2]: b"event: message_stop", ROUTES[3]: b"event: response.completed"}
    async with fake_engine() as engine, run_daemon(engine.url) as daemon, contextlib.AsyncExitStack() as streams:
        engine.generate, readers = stream_and_linger, []
        streams.callback(may_close.set)
        for route, last_event in last_events.items():
            history = [{"role": "user", "content": words(600)}]
            for _ in range(2):
                reader, writer = await streams.enter_async_context(connection(daemon))
                body = {"model": "default", "stream": True, "input" if route == ROUTES[3] else "messages": history}
                writer.write(message(route.encode(), body))
                await reader.readuntil(last_event)
                readers.append(reader)
                assert sum(await turns_by_program()) == len(readers), route
                history = [*history, {"role": "assistant", "content": "ok"}, {"role": "user", "content": "go on"}]
        may_close.set()
        for reader in readers:
            await reader.readuntil(b": the end\n\n\r\n0\r\n\r\n")
        assert await turns_by_program() == [2] * len(last_events)


async def stage_hanging_up_is_served_only_after_the_last_event():
    last_events = dict.fromkeys(ROUTES, b"[DONE]") | {
        ROUTES[2]: b"message_stop",
        ROUTES[3]: b"event: response.incomplete",
    }
    async with guarded_stack() as (daemon, _):
        for route, last_event in last_events.items():
            for new_tokens, marker, served in ((3500, b"data:", 0), (4, last_event, 1)):
                body = request_body(route, UNENDING_TEXT, new_tokens, stream=True) | {"program_id": route}
                async with connection(daemon) as (reader, writer):
                    writer.write(message(route.encode(), body, AUTHORISED))
                    await reader.readuntil(marker)
                await until(lambda route=route: daemon.is_in_state(route, "acting"), "the turn is closed")
                assert (await daemon.programs())[route]["turns"] == served, route


if __name__ == "__main__":
    main(globals())
