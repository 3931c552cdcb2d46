"""Every turn leaves a record, usage adds up to what the replies said, and a batch runs beside people."""

import asyncio
import contextlib
import json
import os
import re
import signal
from pathlib import Path

import grpc
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from harness.apis import ROUTES, request_body, words
from harness.clients import tokens
from harness.daemons import DaemonClient, run_daemon, serving, stack
from harness.engines import HBM_TOKENS, shared_engine
from harness.fake_engine import CHAT, fake_engine
from harness.gateway import run_gateway
from harness.holding import busy_stack, cold, hold
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, until
from harness.tenants import ALICE, BOB, bearer, digest, tenants_file
from harness.wire import check_refusal, connection, message, read_reply

DOCS = Path(__file__).parents[2] / "docs"
ID = "x-aginfer-request-id"
SECRET = "swordfish"
LONG_STREAM = request_body(ROUTES[0], f"{SECRET} " * 2000, stream=True)
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def logged_turns(log):
    return [line for line in map(json.loads, log[: log.rfind("\n")].splitlines()) if line["event"] == "turn"]


async def found(daemon, **query):
    reply = await daemon.get("/aginfer/turns", params=query)
    assert reply.status_code == 200, reply.text
    return reply.json()["turns"]


async def record_of(daemon, reply):
    """Once it has ended, which may be a moment after its client has had all of it."""

    async def ended():
        (record,) = await found(daemon, id=reply.headers[ID])
        return record["outcome"] not in ("held", "running") and record

    return await until(ended, "the turn has ended")


async def begun(client, name, **headers):
    """A held stream, once its first keep-alive has come."""
    request = client.build_request("POST", ROUTES[0], json=LONG_STREAM, headers={"x-smg-routing-key": name} | headers)
    return await client.send(request, stream=True)


async def misbehave(request):
    if request.headers["x-aginfer-program"] == "error":
        return web.json_response({"error": {"message": SECRET}}, status=500)
    reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await reply.prepare(request)
    await reply.write(b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % SECRET.encode() * 3)
    if request.headers["x-aginfer-program"] == "cut":
        request.transport.close()
    return await asyncio.Event().wait()


async def stage_every_ending_has_an_id_and_one_line_with_no_text():
    flags = "--keepalive-after-s", 0.05, "--max-held", 1
    async with busy_stack(*flags, healthy=False) as (daemon, engine):
        seen = []

        async def check(reply, outcome, status, cause):
            seen.append(record := await record_of(daemon, reply))
            assert (record["outcome"], record["status"]) == (outcome, status) and cause in str(record["cause"]), record
            return record

        await check(await daemon.post(ROUTES[2], json=CHAT | {"program_id": SECRET * 99}), "refused", 400, "256 bytes")
        foreign = await daemon.post(ROUTES[4], json=CHAT, headers={"origin": "https://site.example"})
        assert (await check(foreign, "refused", 403, "origin"))["key"] is None

        leaver = await begun(daemon, "a leaver", **{"x-request-id": "mine 1"})
        for query in ({"id": leaver.headers[ID]}, {"id": "mine 1"}, {"program": "a leaver"}, {"q": "a%20leaver"}):
            (waiting,) = await found(daemon, **query)
            assert (waiting["id"], waiting["outcome"]) == (leaver.headers[ID], "held") and waiting["held_s"] > 0
        await check(await cold(daemon, ROUTES[0], "one too many"), "refused", 429, "too many")
        await leaver.aclose()
        record = await check(leaver, "cancelled", None, "at the gate")
        assert abs(sum(record["held_for"].values()) - record["held_s"]) < 1e-3 and record["gpu_s"] == 0

        aborted = await begun(daemon, "aborted")
        await daemon.call("POST", "/aginfer/abort_held")
        await check(aborted, "aborted", 503, "an operator")

        patient = await hold(daemon, ROUTES[0], "patient")
        await daemon.has_read_the_state()
        engine.finish.set()
        await check(await engine.occupant, "served", 200, "None")
        record = await check(await patient, "served", 200, "None")
        assert record["held_for"].keys() & {"hbm_locked", "no_room"} and record["grounds"] == "idle"
        assert record["held_s"] <= record["duration_s"] and (record["rank"], record["output_tokens"]) == (0, 4)
        assert (record["program"], record["class"], record["key"]) == ("patient", "default", "none")

        engine.generate = misbehave
        await check(await daemon.post(ROUTES[0], json=CHAT | {"program_id": "error"}), "failed", 500, "answered 500")
        await check(await begun(daemon, "cut"), "failed", 200, "broke off")
        stopped = await begun(daemon, "stopped")
        async for line in stopped.aiter_lines():
            if SECRET in line:
                break
        await stopped.aclose()
        assert (await check(stopped, "cancelled", 200, "None"))["first_token_s"] > 0

        assert await found(daemon, q="nobody") == [] and await found(daemon, limit=2) == seen[:-3:-1]
        for query in ("limit=0", "ids=1", "id=a&id=b", "id=a&program=b", "class=nameless", "id="):
            check_refusal(await daemon.get(f"/aginfer/turns?{query}"), "", 400)
        for path in ("/aginfer/turns", "/aginfer/usage"):
            check_refusal(await daemon.get(path, headers={"x-aginfer-token": "wrong"}), "", 401)
        assert ID not in (await daemon.get("/v1/models")).headers

        daemon.process.popen.send_signal(signal.SIGTERM)
        await until(lambda: not daemon.process.alive, "it exits")
        lines = logged_turns(daemon.process.log)
        assert len(lines) == len(seen) and all(record in lines for record in seen)
        assert SECRET not in daemon.process.log
        table = (DOCS / "monitoring.md").read_text().partition("## Turn records")[2]
        assert [name for name in lines[0] if f"`{name}`" not in table] == []


async def stage_a_log_that_nobody_reads_loses_lines_and_stalls_nothing():
    os.mkfifo(pipe := scratch() / "log")
    reading, port, count = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), free_port(), 9000
    refused = message(b"/generate", {}, b"origin: https://site.example")
    async with fake_engine() as engine, DaemonClient(f"http://127.0.0.1:{port}") as daemon:
        command = [*AGINFER, "daemon", "--engine-url", engine.url, "--port", port]
        with Process(["sh", "-c", 'exec "$@" 2>"$0"', pipe, *command]) as daemon.process, open(reading, "rb", 0) as log:
            await until(lambda: daemon.answers("/ready"), "the daemon is up")
            async with connection(daemon) as (reader, writer):
                for _ in range(count // 50):
                    writer.write(refused * 50)
                    assert {(await read_reply(reader)).status_code for _ in range(50)} == {403}
            assert (lost := await daemon.metric("log_lines_lost_total")) > 0
            await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
            assert (await record_of(daemon, await daemon.post(ROUTES[0], json=CHAT)))["outcome"] == "served"
            lost, text = await daemon.metric("log_lines_lost_total"), bytearray()

            def has_caught_up():
                while chunk := log.read(1 << 20):
                    text.extend(chunk)
                return b"mode_changed" in text and text.count(b'"event":"turn"') + lost == count + 1

            await until(has_caught_up, "every line has been read or counted")
            assert len(logged_turns(text.decode())) + lost == count + 1

            async with connection(daemon) as (reader, writer):
                for _ in range(300):
                    writer.write(refused)
                    await read_reply(reader)
            daemon.process.popen.send_signal(signal.SIGTERM)
            await until(lambda: not daemon.process.alive, "it exits with its log full")
            assert daemon.process.popen.returncode == 0


@contextlib.asynccontextmanager
async def collector(protocol):
    """Yields the variables that name it, and its spans by the ids of their turns."""
    spans, port = {}, free_port()

    def values(attributes):
        return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}

    class Service(otlp_grpc.TraceServiceServicer):
        async def Export(self, request, _=None):
            for each in request.resource_spans:
                for span in (span for scope in each.scope_spans for span in scope.spans):
                    attributes = values(each.resource.attributes) | values(span.attributes)
                    spans[attributes["aginfer.id"]] = span, attributes
            return otlp.ExportTraceServiceResponse()

    async def receive(request):
        assert request.path == "/v1/traces"
        await Service().Export(otlp.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response()

    async with contextlib.AsyncExitStack() as servers:
        if protocol == "grpc":
            otlp_grpc.add_TraceServiceServicer_to_server(Service(), server := grpc.aio.server())
            server.add_insecure_port(f"127.0.0.1:{port}")
            await server.start()
            servers.push_async_callback(server.stop, None)
        else:
            await servers.enter_async_context(serving(receive, port))
        yield (
            {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol},
            spans,
        )


async def stage_the_id_and_the_clients_trace_pass_through_the_gateway():
    async with (
        collector("") as (env, spans),
        busy_stack("--keepalive-after-s", 0.05, env=env | {"OTEL_BSP_SCHEDULE_DELAY": "50"}) as (daemon, engine),
        run_gateway([daemon.base_url]) as gateway,
    ):
        held = await begun(gateway, "held", traceparent=f"00-{TRACE}-{PARENT}-01")
        assert [each["outcome"] for each in await found(daemon, id=held.headers[ID])] == ["held"]
        refused = await gateway.post(ROUTES[0], json=CHAT | {"program_id": "x" * 300}, headers={"traceparent": "junk"})
        assert refused.status_code == 400 and (await record_of(daemon, refused))["outcome"] == "refused"

        async def stream(_):
            event = {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
            return web.Response(text=f"data: {json.dumps(event)}\n\n", content_type="text/event-stream")

        answer, engine.generate = engine.generate, stream
        engine.finish.set()
        await held.aread()
        record, engine.generate = await record_of(daemon, held), answer
        unsampled = await gateway.post(ROUTES[0], json=CHAT, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        for route in ROUTES:
            reply = await gateway.post(route, json=request_body(route, "Hello"), headers={"x-request-id": route})
            assert [await record_of(daemon, reply)] == await found(daemon, id=route)
        await until(lambda: reply.headers[ID] in spans, "the last span has come")

        span, attributes = spans[record["id"]]
        assert (span.trace_id.hex(), span.parent_span_id.hex(), record["trace_id"]) == (TRACE, PARENT, TRACE)
        assert (attributes["service.name"], attributes["gen_ai.usage.input_tokens"]) == ("aginfer", 7)
        for name in ("program", "key", "class", "rank", "outcome", "held_s", "first_token_s", "output_tokens"):
            assert attributes[f"aginfer.{name}"] == record[name]
        assert record["held_for"] and SECRET not in str(span)
        assert all(attributes[f"aginfer.held_for.{name}"] == each for name, each in record["held_for"].items())
        assert [event.name for event in span.events] == ["admitted", "first_token"]
        assert abs((span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 - record["duration_s"]) < 1e-6
        span, _ = spans[refused.headers[ID]]
        assert span.status.code == span.status.STATUS_CODE_ERROR and not span.parent_span_id
        assert unsampled.headers[ID] not in spans


async def stage_the_last_spans_go_out_at_exit_over_grpc():
    async with collector("grpc") as (env, spans), fake_engine() as engine:
        env |= {"OTEL_SERVICE_NAME": "replica-1", "OTEL_BSP_SCHEDULE_DELAY": "3600000"}
        async with run_daemon(engine.url, env=env, healthy=False) as daemon:
            reply = await daemon.post(ROUTES[0], json=CHAT)
            daemon.process.popen.send_signal(signal.SIGTERM)
            await until(lambda: not daemon.process.alive, "it exits")
        assert spans[reply.headers[ID]][1]["service.name"] == "replica-1"


async def stage_a_propagator_that_is_missing_costs_only_the_spans():
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_PROPAGATORS": "tracecontext,absent"}
    async with fake_engine() as engine, run_daemon(engine.url, env=env, healthy=False) as daemon:
        refused = await daemon.post(ROUTES[0], json=CHAT | {"program_id": "x" * 300})
        assert refused.status_code == 400 and (await record_of(daemon, refused))["outcome"] == "refused"
        await until(lambda: "traces_not_exported" in daemon.process.log, "the daemon says why")


def said(route, reply):
    """Prompt, cached and output tokens, read as a client of that API would."""
    is_stream = "event-stream" in reply.headers["content-type"]
    events = list(
        map(json.loads, re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE) if is_stream else [reply.text])
    )
    parts = (each.get("response") or each.get("message") or each for each in events)
    usage = {key: value for part in parts for key, value in (part.get("usage") or part.get("meta_info") or {}).items()}
    if route == "/v1/messages":
        cached = usage.get("cache_read_input_tokens") or 0
        return usage["input_tokens"] + cached, cached, usage["output_tokens"]
    if route == "/v1/responses":
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    cached = (usage.get("prompt_tokens_details") or usage).get("cached_tokens", 0)
    return usage["prompt_tokens"], cached, usage["completion_tokens"]


def counted(figures):
    return figures["prompt_tokens"], figures["cached_tokens"], figures["output_tokens"]


async def stage_usage_is_the_sum_of_the_real_engines_replies():
    async def busy_s():
        rank = (await engine.state())["ranks"][0]
        return rank["prefill"]["seconds"] + rank["decode"]["seconds"]

    async def send(route, stream, key, text):
        body = request_body(route, text, 16, stream=stream)
        body |= {"stream_options": {"include_usage": True}} if stream and route in ROUTES[:2] else {}
        reply = await daemon.post(route, json=body, headers=key | {"x-aginfer-program": route})
        record = await record_of(daemon, reply)
        assert counted(record) == said(route, reply), (record, reply.text[-1000:])
        assert (record["first_token_s"] is not None) == stream and 0 < record["gpu_s"] <= record["duration_s"]
        assert sum(record["tier_tokens"].values()) == record["cached_tokens"]
        return said(route, reply)

    async with stack(shared_engine(), "--classes", tenants_file()) as (daemon, engine):
        await daemon.turn("timed", tokens(600), 32)
        await daemon.has_read_the_state()
        sent, texts, before_s = {"sk-alice": [], "sk-bob": []}, [words(150) for _ in ROUTES], await busy_s()
        for key, stream in (("sk-alice", False), ("sk-alice", True), ("sk-bob", True)):
            sent[key] += await asyncio.gather(*map(send, ROUTES, [stream] * 5, [bearer(key)] * 5, texts))
        await engine.settled()
        engine_s = await busy_s() - before_s
        for key, replies in sent.items():
            (row,) = (await daemon.call("GET", f"/aginfer/usage?key={digest(key)}"))["keys"]
            assert (row["key"], row["class"], row["turns"]["served"]) == (digest(key)[:12], "strangers", len(replies))
            assert counted(row) == tuple(map(sum, zip(*replies, strict=True))) and not any(
                row["uncounted_turns"].values()
            )
        assert all(cached > 100 for _, cached, _ in sent["sk-alice"][5:])
        (whole,) = (await daemon.call("GET", "/aginfer/usage?class=strangers"))["classes"]
        assert counted(whole) == tuple(map(sum, zip(*sent["sk-alice"], *sent["sk-bob"], strict=True)))
        assert (
            abs(await daemon.metric("class_gpu_seconds_total", **{"class": "strangers"}) - whole["gpu_seconds"]) < 1e-3
        )

        silent = await daemon.post(
            ROUTES[0], json=request_body(ROUTES[0], texts[0], 16, stream=True), headers=bearer("x")
        )
        assert counted(await record_of(daemon, silent)) == (None, None, None)
        (row,) = (await daemon.call("GET", f"/aginfer/usage?key={digest('x')}"))["keys"]
        assert counted(row) == (None, None, None) and row["uncounted_turns"]["output_tokens"] == 1
        assert row["gpu_seconds"] > 0 and all(row["uncounted_estimate"].values())

        later = await daemon.post(
            ROUTES[3], json=request_body(ROUTES[3], "Hello") | {"background": True}, headers=ALICE
        )
        assert later.json()["status"] == "queued" and (await record_of(daemon, later))["output_tokens"] == 4
        refused = await daemon.post(ROUTES[4], json={"input_ids": tokens(2 * HBM_TOKENS)}, headers=BOB)
        assert [(await record_of(daemon, refused))[name] for name in ("outcome", "status")] == ["failed", 400]
        (row,) = (await daemon.call("GET", f"/aginfer/usage?key={digest('sk-bob')}"))["keys"]
        assert row["turns"]["failed"] == 1 and not any(row["uncounted_turns"].values())
    return f"{whole['gpu_seconds']:.2f} GPU seconds by the cost model, and {engine_s:.2f} by the engine's own clock"


async def stage_a_record_names_the_tier_that_the_real_engine_used():
    """An active gate might rebuild so small a model's KV sooner than read it, so this daemon only observes."""
    prompt, chat = tokens(HBM_TOKENS // 4 + 3), request_body(ROUTES[0], words(HBM_TOKENS // 4))
    chat |= {"program_id": "chat", "return_cached_tokens_details": True}
    moves = {"hbm": None, "dram": (["dram"], ["hbm"]), "disk": (["disk"], ["hbm", "dram"])}
    async with stack(shared_engine(), "--mode", "observe") as (daemon, engine):
        await daemon.turn("native", prompt)
        await daemon.post(ROUTES[0], json=chat)
        for tier, move in moves.items():
            for name in ("native", "chat") if move else ():
                await engine.move(name, *move)
            await daemon.has_read_the_state()
            native, reply = await daemon.turn("native", prompt), await daemon.post(ROUTES[0], json=chat)
            told, estimated = await record_of(daemon, native), await record_of(daemon, reply)
            assert told["tier_tokens"] == dict.fromkeys(moves, 0) | {tier: native.cached}, told
            assert native.hits == {tier: HBM_TOKENS // 4} and told["recomputed_tokens"] == 3
            truth = reply.json()["sglext"]["cached_tokens_details"]
            assert [*estimated["tier_tokens"].values()] == [truth[name] for name in ("device", "host", "storage")]
            assert estimated["tier_tokens"][tier] > 0 and estimated["tiers_estimated"] and not told["tiers_estimated"]


async def stage_a_batch_shows_its_progress_and_is_aborted_alone():
    classes = re.search(r"```toml\n(.*?)```", (DOCS / "batches.md").read_text(), re.DOTALL)[1]
    (path := scratch() / "classes.toml").write_text(re.sub(r"max_held = \d+", "max_held = 3", classes))

    def rollout(name):
        body = request_body(ROUTES[0], name * 20_000) | {"program_id": name, "service_tier": "flex"}
        return asyncio.create_task(daemon.post(ROUTES[0], json=body))

    async def progress():
        (row,) = (await daemon.call("GET", "/aginfer/usage?class=batch"))["classes"]
        return {"held": row["held"], "running": row["running"]} | {end: n for end, n in row["turns"].items() if n}

    async def has_got_to(**expected):
        return await progress() == {"held": 0, "running": 0} | expected

    async with busy_stack("--classes", path) as (daemon, engine):
        assert await has_got_to()
        person, line = await hold(daemon, ROUTES[0], "person"), list(map(rollout, "abc"))
        await until(lambda: has_got_to(held=3), "the line is full")
        for name in "defg":
            check_refusal(await rollout(name), ROUTES[0], 429)
        assert await daemon.call("POST", "/aginfer/abort_held", {"class": "batch"}) == {"aborted": 3}
        for request in line:
            check_refusal(await request, ROUTES[0], 503)
        await until(lambda: has_got_to(refused=4, aborted=3), "the line is empty")
        assert await daemon.is_in_state("person", "paused")

        line = list(map(rollout, "abc"))
        await until(lambda: has_got_to(held=3, refused=4, aborted=3), "the line is full again")

        assert [notice["tone"] for notice in (await daemon.call("GET", "/aginfer/page"))["status"]] == ["good"]
        assert [await daemon.metric("turns_total", outcome=each) for each in ("deferred", "unserved")] == [7, 0]
        assert await daemon.metric("class_batch", **{"class": "batch"}) == await daemon.metric("class_batch") == 1
        engine.finish.set()
        assert {reply.status_code for reply in await asyncio.gather(person, *line)} == {200}
        await until(lambda: has_got_to(served=3, refused=4, aborted=3), "the batch is done")
        (row,) = (await daemon.call("GET", "/aginfer/usage?class=batch"))["keys"]
        assert row["output_tokens"] == 12 and row["prompt_tokens"] > 15_000
        check_refusal(await daemon.get("/aginfer/usage?class=bacth"), "", 400)


if __name__ == "__main__":
    main(globals())
