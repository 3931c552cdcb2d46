"""Claude Code, Codex and OpenCode work through the daemon, and it makes the right programs of them."""

import asyncio
import contextlib
import itertools
import json
import os
import time
import types
import unittest

from aiohttp import web

from harness.daemons import run_daemon
from harness.fake_engine import fake_engine
from harness.holding import busy_stack
from harness.isolation import isolated
from harness.nginx import NGINX, nginx_before
from harness.processes import scratch
from harness.real_clients import CLIENTS, WINDOW_TOKENS
from harness.rig import Cable
from harness.scripted import overflow
from harness.session import COMMAND, PRINTED, SUBTASK, TASK, Session
from harness.stages import main, until

CLAUDE_CODE, CODEX, OPENCODE_1, OPENCODE_2 = CLIENTS
KEEP_ALIVE_SIGNS = b"event: ping", b"event: keepalive", b'{"id":"","object":"chat.completion.chunk"'
HOLD_S = int(os.environ.get("VERIFY_HOLD_S", 0))


def clients():
    if not all(client.program() for client in CLIENTS):
        raise unittest.SkipTest("the real clients are not installed: scripts/setup-clients installs them")


def clients_nginx_and_time():
    if not HOLD_S:
        raise unittest.SkipTest("it runs only with VERIFY_HOLD_S, such as 400")
    if not NGINX:
        raise unittest.SkipTest("nginx is not installed")
    clients()


def extends(earlier, later):
    return earlier["blocks"] and later["blocks"][: len(earlier["blocks"])] == earlier["blocks"]


async def work(client):
    """A tool call, a subagent that calls one too, a reply that fills the window, and one more call."""
    call, filling = client.run_command(COMMAND), client.run_command(COMMAND, prompt_tokens=WINDOW_TOKENS - 1000)
    session, path = Session(client, call, *client.delegate(SUBTASK), filling, call), scratch() / "traffic.jsonl"
    async with fake_engine() as engine, run_daemon(engine.url, "--record", path) as daemon:
        engine.generate = session.answer
        async with session.running(daemon.base_url):
            pass
        await until(lambda: path.read_text().count("\n") == len(session.seen), "every turn is served and recorded")
        programs = await daemon.programs()

    turns, subagent, (summary,) = map(session.of_kind, ("main", "subagent", "summary"))
    assert PRINTED not in turns[0].text and PRINTED in turns[1].text and "Some were counted" in turns[-1].text
    name, child = turns[0].program, subagent[0].program
    assert {program["id"]: program["parent"] for program in programs.values()} == {name: None, child: name}
    assert all(seen.program == (child if seen.kind == "subagent" else name) for seen in session.seen)
    assert not name.startswith("auto-") and programs[child]["turns"] == len(subagent) == 2

    lines = {line["prompt_tokens"]: line for line in map(json.loads, path.read_text().splitlines())}
    *history, compacted, last = (lines[seen.prompt_tokens] for seen in turns)
    assert all(itertools.starmap(extends, itertools.pairwise(history))), "a turn did not repeat the one before"
    assert extends(compacted, last) and extends(*(lines[seen.prompt_tokens] for seen in subagent))
    assert history[0]["tool"] == client.shell[0] and not any(line.get("estimated") for line in lines.values())
    # Compaction keeps the tools and the system prompt, so it is no rewrite.
    kept = len({*history[-1]["blocks"]} & {*compacted["blocks"]})
    assert kept > len(compacted["blocks"]) / 2 and not any(program["note"] for program in programs.values())
    is_warm = bool(extends(history[0], lines[summary.prompt_tokens]))
    assert is_warm == (client in (CLAUDE_CODE, OPENCODE_2))
    return f"{len(session.seen)} requests, {len(session.of_kind('title'))} for a title"


@isolated(clients)
async def stage_claude_code():
    return await work(CLAUDE_CODE)


@isolated(clients)
async def stage_codex():
    return await work(CODEX)


@isolated(clients)
async def stage_opencode_1():
    return await work(OPENCODE_1)


@isolated(clients)
async def stage_opencode_2():
    return await work(OPENCODE_2)


@contextlib.asynccontextmanager
async def tapped(port, is_watching):
    """Carries connections to a port, and notes a keep-alive that comes back while `is_watching()`."""
    tap = types.SimpleNamespace(kept_alive=False)

    def watch(chunk):
        tap.kept_alive |= bool(is_watching()) and any(sign in chunk for sign in KEEP_ALIVE_SIGNS)

    async with await asyncio.start_server(Cable(port, watch).carry, "127.0.0.1", 0) as server:
        tap.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield tap


@contextlib.asynccontextmanager
async def kept_alive(answer, is_watching):
    """Yields a tap before a daemon that sends keep-alives soon, and whose engine gives this answer."""
    async with (
        fake_engine() as engine,
        run_daemon(engine.url, "--keepalive-after-s", 0.2) as daemon,
        tapped(daemon.base_url.port, is_watching) as tap,
    ):
        engine.generate = answer
        yield tap


async def fail_late(client, failure):
    """The fourth turn fails once the client has had a keep-alive, and so does an unstreamed retry of it.

    Returns how each failed request was sent, and the kinds of those that followed.
    """
    session, failed = Session(client, *[client.run_command(COMMAND)] * 3), []

    async def answer(request):
        is_streamed = (await request.json()).get("stream")
        is_title = not (await request.json()).get("tools")
        if is_streamed and (failed or is_title or len(session.of_kind("main")) < 3):
            return await session.answer(request)
        failed.append("streamed" if is_streamed else "unstreamed")
        session.seen.clear()
        await until(lambda: tap.kept_alive, "the client has had a keep-alive")
        return failure(request.path, is_streamed)

    async with kept_alive(answer, lambda: failed) as tap, session.running(tap.url):
        pass
    return failed + [seen.kind for seen in session.seen if seen.kind != "title"]


@isolated(clients)
async def stage_an_overflow_after_a_keep_alive_is_compacted():
    def by_status(route, _):
        return overflow(route, WINDOW_TOKENS, in_stream=False)

    def in_the_stream(route, is_streamed):
        return overflow(route, WINDOW_TOKENS, in_stream=is_streamed)

    # Claude Code takes no error in a stream for an overflow. It asks again unstreamed, and goes by that status.
    for failure in (by_status, in_the_stream):
        assert await fail_late(CLAUDE_CODE, failure) == ["streamed", "unstreamed", "summary", "main"]
    for client in (OPENCODE_1, OPENCODE_2):
        assert await fail_late(client, by_status) == ["streamed", "summary", "main"], client


@isolated(clients)
async def stage_a_fault_after_a_keep_alive_is_retried():
    for client in (CODEX, OPENCODE_1):
        assert await fail_late(client, lambda *_: web.Response(status=503)) == ["streamed", "main"], client


@isolated(clients)
async def stage_a_tool_call_after_keep_alives_is_run():
    async def answer_late(request):
        await asyncio.sleep(0.5)
        await until(lambda: tap.kept_alive, "the client has had a keep-alive")
        return await session.answer(request)

    for client in CLIENTS:
        session = Session(client, client.run_command(COMMAND))
        async with kept_alive(answer_late, lambda: True) as tap, session.running(tap.url):
            pass
        _, after_the_call = session.of_kind("main")
        assert tap.kept_alive and PRINTED in after_the_call.text, client


def answering(engine, sessions):
    """Each of the clients gets its session's replies, and the turn that fills the engine is left to wait."""
    others = engine.generate

    async def answer(request):
        session = next((each for client, each in sessions.items() if client.sent(request)), None)
        return await (session.answer if session else others)(request)

    engine.generate = answer


@isolated(clients_nginx_and_time, 2 * HOLD_S + 300)
async def stage_a_long_hold_behind_nginx():
    """Beside it, each client waits on a server that stays silent, which shows what the keep-alives prevent."""
    sessions, gave_up_s = {client: Session(client) for client in CLIENTS}, {}

    async def stay_silent(request):
        started, body = time.monotonic(), await request.json()
        try:
            await asyncio.Event().wait()
        finally:
            if body.get("tools") or body.get("nginx"):
                name = next((str(client) for client in CLIENTS if client.sent(request)), "nginx")
                gave_up_s.setdefault(name, round(time.monotonic() - started))

    async with (
        fake_engine() as silent,
        nginx_before(silent.url) as (to_silent, _),
        busy_stack("--target-wait-s", HOLD_S) as (daemon, engine),
        nginx_before(daemon.base_url) as (url, statuses),
        contextlib.AsyncExitStack() as unserved,
    ):
        silent.generate = stay_silent
        answering(engine, sessions)
        async with contextlib.AsyncExitStack() as running:
            for client, session in sessions.items():
                unserved.enter_context(client.start(silent.url, TASK))
                await running.enter_async_context(session.running(url, 2 * HOLD_S + 120))
            assert (await daemon.post(f"{to_silent}/generate", json={"nginx": True})).status_code == 504
        silence = ", ".join(f"{name} at {seconds} s" for name, seconds in gave_up_s.items())
        assert set(statuses()) == {200} and await daemon.metric("turns_total", outcome="unserved") == 0

    waits_s = {str(client): [seen.waited_s for seen in session.of_kind("main")] for client, session in sessions.items()}
    assert all(len(each) == 1 and each[0] >= HOLD_S - 1 for each in waits_s.values()), waits_s
    return f"served after {waits_s}; on a silent server these gave up: {silence}"


if __name__ == "__main__":
    main(globals())
