"""A stream that waits is kept alive, at the gate and in the engine's queue, and a late error reaches its client."""

import asyncio
import contextlib
import gzip
import json
import re
import signal
import types

import anthropic
import httpx
import openai
import pytest
from aiohttp import web
from langchain_openai import ChatOpenAI

from harness.apis import ROUTES, request_body, words
from harness.daemons import run_daemon, stack
from harness.engines import HBM_TOKENS, shared_engine
from harness.fake_engine import fake_engine
from harness.holding import busy_stack, hold
from harness.scripted import Say, streamed
from harness.sdks import sdk_clients
from harness.stages import main, until
from harness.wire import check_refusal

QUICK = "--keepalive-after-s", 0.05
SSE = {"content-type": "text/event-stream"}
CHUNK = (
    b'data: {"id":"","object":"%b","created":0,"model":"default","choices":[{"index":0,%b,"finish_reason":null}]}\n\n'
)
KEEP_ALIVES = {
    "/v1/chat/completions": CHUNK % (b"chat.completion.chunk", b'"delta":{}'),
    "/v1/completions": CHUNK % (b"text_completion", b'"text":""'),
    "/v1/messages": b'event: ping\ndata: {"type":"ping"}\n\n',
    "/v1/responses": b": keep-alive\n\n",
    "/generate": b"\n\n",
}
TOKEN = b'event: text.delta\ndata: {"delta": "Hi"}\n\n'
COLD = "x" * 20_000


class Listener:
    """Reads a streamed turn in the background."""

    def __init__(self, daemon, route, **headers):
        self.received, self.beat = b"", KEEP_ALIVES[route]
        body = request_body(route, COLD, stream=True) | {"program_id": route}
        self.done = asyncio.create_task(self._read(daemon.stream("POST", route, json=body, headers=headers)))

    async def _read(self, stream):
        async with stream as self.reply:
            async for chunk in self.reply.aiter_raw():
                self.received += chunk
        # A keep-alive counts only between two events.
        return b"".join(event for event in re.findall(rb".*?\n\n|.+", self.received, re.DOTALL) if event != self.beat)

    async def hears_more(self):
        heard = self.received.count(self.beat)
        await until(lambda: self.received.count(self.beat) >= heard + 2, "two more keep-alives have come")


def scripted(steps):
    """The engine's reply: None sends its head, bytes are written, and anything else ends it."""

    async def answer(request):
        reply = web.StreamResponse(headers=SSE)
        while (step := await steps.get()) is None or isinstance(step, bytes):
            await reply.prepare(request)
            await reply.write(step or b"")
        if step == "cut":
            request.transport.close()
        return reply

    return answer


@contextlib.asynccontextmanager
async def sdk_streams(server, **headers):
    """For each API with an SDK, a function that streams a turn through its strictest reader, and returns the text."""
    async with sdk_clients(server) as (oai, ant):
        common = {"model": "default", "extra_body": {"temperature": 0}, "extra_headers": headers}

        async def chat(text):
            said = [{"role": "user", "content": text}]
            async with oai.chat.completions.stream(messages=said, max_tokens=4, **common) as stream:
                await stream.until_done()
            return stream.current_completion_snapshot.choices[0].message.content

        async def completions(text):
            stream = await oai.completions.create(prompt=text, max_tokens=4, stream=True, **common)
            return "".join([chunk.choices[0].text async for chunk in stream])

        async def messages(text):
            async with ant.messages.stream(messages=[{"role": "user", "content": text}], max_tokens=4, **common) as s:
                return await s.get_final_text()

        async def responses(text):
            async with oai.responses.stream(input=text, max_output_tokens=4, **common) as stream:
                events = [event async for event in stream]
            # SGLang's own failure is an event, at which the SDK does not raise.
            if events[-1].type == "response.failed":
                raise RuntimeError(events[-1].response.error)
            return "".join(event.delta for event in events if event.type == "response.output_text.delta")

        yield chat, completions, messages, responses


async def stage_it_goes_on_from_the_gate_to_the_first_token():
    announcement = b'event: response.created\ndata: {"instructions": "mind the delta"}\n\n'
    steps = {route: asyncio.Queue() for route in ROUTES}

    def engine_sends(step):
        for queue in steps.values():
            queue.put_nowait(step)

    async def all_hear_more():
        await asyncio.gather(*(client.hears_more() for client in clients.values()))

    async with busy_stack(*QUICK) as (daemon, engine):
        engine.generate = lambda request: scripted(steps[request.path])(request)
        clients = {route: Listener(daemon, route, origin="http://localhost:3000") for route in ROUTES}
        await all_hear_more()
        for route, client in clients.items():
            assert await daemon.is_in_state(route, "paused") and client.reply.status_code == 200
            expected = {"x-aginfer-program": route, "x-aginfer-wait-ms": "50", "x-accel-buffering": "no"}
            expected |= {"access-control-allow-origin": "http://localhost:3000"}
            assert expected.items() <= client.reply.headers.items()
            assert client.reply.headers["content-type"].startswith("text/event-stream")

        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        await until(lambda: len(engine.requests) > len(ROUTES), "the turns are in the engine's queue")
        await all_hear_more()
        engine_sends(None)
        await all_hear_more()
        # No keep-alive may land inside an event, or after a token, however long the pause.
        engine_sends(announcement[:30])
        await asyncio.sleep(0.15)
        engine_sends(announcement[30:])
        await all_hear_more()
        engine_sends(TOKEN)
        await asyncio.sleep(0.15)
        engine_sends("end")
        for route, client in clients.items():
            assert await client.done == announcement + TOKEN
            assert announcement in client.received and client.received.endswith(TOKEN)
            assert (await daemon.programs())[route]["turns"] == 1


async def stage_none_follows_a_reply_that_ends_with_no_token():
    failure = {"code": "server_error", "message": "too long"}
    empty = {"output": [], "usage": {"input_tokens": 5, "output_tokens": 0}}
    endings = [
        ("/v1/responses", "response.failed", {"response": {"status": "failed", "error": failure}}),
        ("/v1/responses", "response.completed", {"response": {"status": "completed"} | empty}),
        ("/v1/responses", "response.incomplete", {"response": {"status": "incomplete"} | empty}),
        ("/v1/messages", "error", {"error": failure}),
    ]
    async with fake_engine() as engine, run_daemon(engine.url, *QUICK, "--mode", "observe") as daemon:
        for route, kind, fields in endings:
            last = f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n".encode()
            engine.generate = scripted(steps := asyncio.Queue())
            client = Listener(daemon, route)
            await client.hears_more()
            steps.put_nowait(last)
            await asyncio.sleep(0.15)
            steps.put_nowait("end")
            await client.done
            assert client.received.endswith(last), kind


async def stage_codex_gets_an_event_and_a_failed_response():
    async with busy_stack(*QUICK) as (daemon, _):
        client = Listener(daemon, "/v1/responses", originator="codex_exec")
        client.beat = b'event: keepalive\ndata: {"type":"keepalive","sequence_number":0}\n\n'
        await client.hears_more()
        await daemon.call("POST", "/aginfer/abort_held")
        last = json.loads((await client.done).rpartition(b"data:")[2])
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")


async def stage_a_late_error_comes_in_the_stream():
    def hang_up(request):
        request.transport.close()
        return web.Response()

    answers = {
        "too long": (400, lambda _: web.json_response({"object": "error", "message": "too long"}, status=400)),
        "no such model": (404, lambda _: web.json_response({"error": {"message": "no such model"}}, status=404)),
        "Gateway Time-out": (504, lambda _: web.Response(body=b"<h1>Gateway Time-out</h1>\n\n\xff", status=504)),
        "aginfer: the engine answered 200": (502, lambda _: web.json_response({})),
        "aginfer: the engine's stream held nothing": (502, lambda _: web.Response(headers=SSE)),
        "aginfer: the engine did not answer": (502, hang_up),
    }
    async with fake_engine() as engine, run_daemon(engine.url, *QUICK, "--mode", "observe") as daemon:
        for text, (status, answer) in answers.items():
            heard = asyncio.Event()

            async def answer_late(request, answer=answer, heard=heard):
                await heard.wait()
                return answer(request)

            engine.generate = answer_late
            clients = {route: Listener(daemon, route) for route in ROUTES}
            for client in clients.values():
                await client.hears_more()
            heard.set()
            for route, client in clients.items():
                events = await client.done
                error = json.loads(events.partition(b"data:")[2].splitlines()[0])["error"]
                assert text in error["message"] and error["type"], events
                assert events.startswith(b"event: error\n") if route in ROUTES[2:4] else events.endswith(b"[DONE]\n\n")
                assert route == "/v1/messages" or error["code"] == status
        assert await daemon.metric("turns_total", outcome="served") == 0


async def stage_a_late_stream_is_decoded_and_a_cut_one_does_not_look_complete():
    async def compressed(_):
        await steps.get()
        return web.Response(body=gzip.compress(TOKEN), headers=SSE | {"content-encoding": "gzip"})

    steps = asyncio.Queue()
    async with fake_engine() as engine, run_daemon(engine.url, *QUICK) as daemon:
        engine.generate, client = compressed, Listener(daemon, ROUTES[0])
        await client.hears_more()
        steps.put_nowait(None)
        assert await client.done == TOKEN

        engine.generate, client = scripted(steps), Listener(daemon, ROUTES[0])
        await client.hears_more()
        steps.put_nowait(TOKEN)
        steps.put_nowait("cut")
        with pytest.raises(httpx.RemoteProtocolError):
            await client.done


async def stage_the_sdks_raise_the_daemons_late_errors():
    async with busy_stack(*QUICK) as (daemon, _), sdk_streams(daemon) as streams:
        for stream in streams:
            turn = asyncio.create_task(stream(COLD))
            later = await is_kept_alive(daemon, 1)
            await daemon.call("POST", "/aginfer/abort_held")
            with pytest.raises((openai.APIError, anthropic.APIError), match="aginfer: an operator aborted") as caught:
                await turn
            assert getattr(caught.value, "status_code", 200) == 200 and b"aborted" in await later.done


async def is_kept_alive(daemon, turns):
    """Their timers were set first, so they have had a keep-alive once a later stream has. Returns that one."""

    async def all_are_held():
        return await daemon.metric("held_requests") == turns

    await until(all_are_held, "the turns are held")
    later = Listener(daemon, "/v1/messages")
    await later.hears_more()
    return later


async def says_hi(request):
    return streamed(request.path, Say("Hi"))


async def stage_a_stream_that_has_begun_is_served_through_a_drain():
    async with busy_stack(*QUICK, "--drain-s", 600, healthy=False) as (daemon, engine), sdk_streams(daemon) as streams:
        engine.generate, (chat, _, messages, _) = says_hi, streams
        turns = [asyncio.create_task(stream(COLD)) for stream in (chat, messages)]
        later = await is_kept_alive(daemon, len(turns))
        unstreamed = await hold(daemon, ROUTES[0], "unstreamed")
        daemon.process.popen.terminate()
        assert await asyncio.gather(*turns) == ["Hi", "Hi"] and b"message_stop" in await later.done
        check_refusal(await unstreamed, ROUTES[0], 503)


async def stage_a_stopping_daemon_begins_no_stream():
    """The turn is in the engine's queue when the drain runs out, and its client can still be told to retry."""
    flags = "--keepalive-after-s", 4, "--drain-s", 4.5
    async with fake_engine() as engine, run_daemon(engine.url, *flags, healthy=False) as daemon:
        engine.generate, client = scripted(asyncio.Queue()), Listener(daemon, ROUTES[0])
        await until(lambda: engine.requests, "the turn is in the engine")
        daemon.process.popen.terminate()
        await client.done
        assert client.reply.status_code == 503


async def stage_langchain_waits_longer_than_its_limit_between_chunks():
    async with busy_stack(*QUICK) as (daemon, engine):
        engine.generate, url = says_hi, str(daemon.base_url.join("/v1"))
        model = ChatOpenAI(model="default", base_url=url, api_key="key", max_retries=0, stream_chunk_timeout=4)

        async def read():
            async with model.root_async_client:
                return "".join([chunk.content async for chunk in model.astream(COLD)])

        turn = asyncio.create_task(read())
        await until(lambda: daemon.metric("held_requests"), "the turn is held")
        await asyncio.sleep(4.5)
        await daemon.call("PUT", "/aginfer/mode", {"mode": "observe"})
        assert await turn == "Hi"


async def stage_sglangs_own_benchmark_reads_a_stream_with_keep_alives():
    from sglang.benchmark import traffic_requests as benchmark

    # Its own class of flags imports its data sets, which are not installed.
    off = "header disable_stream disable_ignore_eos print_requests cache_report return_logprob return_routed_experts"
    sampling = {"temperature": 0, "top_p": 1, "top_logprobs_num": 0, "logprob_start_len": -1, "token_ids_logprob": None}
    flags = types.SimpleNamespace(**dict.fromkeys(off.split(), False), **sampling)
    backends = {
        "/v1/chat/completions": benchmark.async_request_openai_chat_completions,
        "/v1/completions": benchmark.async_request_openai_completions,
        "/generate": benchmark.async_request_sglang_generate,
    }
    async with stack(shared_engine(), "--keepalive-after-s", 0.001) as (daemon, engine):
        for route, backend in backends.items():
            text = words(300)
            urls = [str(server.base_url.join(route)) for server in (daemon, engine)]
            turns = [
                benchmark.RequestFuncInput(text, url, 300, 4, "default", None, None, {}, args=flags) for url in urls
            ]
            relayed, direct = [await backend(turn) for turn in turns]
            assert relayed.success and relayed.generated_text, relayed.error
            assert (relayed.generated_text, relayed.output_len) == (direct.generated_text, direct.output_len)


async def stage_a_stop_ends_waiting_streams_with_an_error():
    async with fake_engine() as engine, run_daemon(engine.url, *QUICK, "--drain-s", 0, healthy=False) as daemon:
        engine.generate, client = scripted(asyncio.Queue()), Listener(daemon, "/v1/messages")
        await client.hears_more()
        daemon.process.popen.send_signal(signal.SIGTERM)
        assert b'"overloaded_error","message":"aginfer: the daemon is shutting down"' in await client.done


async def stage_unstreamed_requests_and_a_zero_flag_get_none():
    async with busy_stack(*QUICK) as (daemon, _):
        unstreamed = await hold(daemon, ROUTES[0], "unstreamed")
        await Listener(daemon, ROUTES[0]).hears_more()
        await daemon.call("POST", "/aginfer/abort_held")
        check_refusal(await unstreamed, ROUTES[0], 503)
    async with busy_stack("--keepalive-after-s", 0) as (daemon, _):
        client = Listener(daemon, ROUTES[0])
        await until(lambda: daemon.is_in_state(ROUTES[0], "paused"), "the turn is held")
        await daemon.call("POST", "/aginfer/abort_held")
        await client.done
        assert client.reply.status_code == 503


async def stage_the_sdks_get_the_real_engines_reply_or_error_after_keep_alives():
    async def outcome(turn):
        try:
            return await turn
        except (openai.APIError, anthropic.APIError, RuntimeError) as error:
            return "raised", "tokens" in str(error)

    async with stack(shared_engine(), "--keepalive-after-s", 0.001) as (daemon, engine):
        fits, overflows = words(300), words(3 * HBM_TOKENS)
        # An engine that was given by its URL is not ours to stop.
        send_engine = process.signal_all if (process := shared_engine().process) else lambda _: None
        for route in ROUTES:
            # A running engine can send its first event before the first keep-alive is due.
            send_engine(signal.SIGSTOP)
            try:
                async with daemon.stream("POST", route, json=request_body(route, words(300), stream=True)) as reply:
                    send_engine(signal.SIGCONT)
                    await reply.aread()
            finally:
                send_engine(signal.SIGCONT)
            assert reply.content.startswith(KEEP_ALIVES[route]), route
        async with sdk_streams(engine) as direct, sdk_streams(daemon, originator="codex_exec") as relayed:
            for theirs, ours in zip(direct, relayed, strict=True):
                assert await ours(fits) == await theirs(fits) != ""
                assert await outcome(ours(overflows)) == await outcome(theirs(overflows)) == ("raised", True), ours


if __name__ == "__main__":
    main(globals())
