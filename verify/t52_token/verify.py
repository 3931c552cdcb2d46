"""With nothing set, the control routes need a token that both sides find unaided, and that reaches no log."""

import os
import re
import sys
import unittest
from pathlib import Path

import psutil
from aiohttp import web

from harness.clients import Client, EngineClient, tokens
from harness.daemons import DaemonClient, run_daemon, serving
from harness.fake_engine import CHAT, fake_engine
from harness.models import random_model
from harness.nginx import NGINX, nginx_before
from harness.processes import AGINFER, NO_TOKEN, Process, free_port, printed_token, scratch
from harness.stages import main, only_with_all_engines, until
from harness.stand_in import folder_with_stand_in

ON_A_TERMINAL = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]


def new_user():
    return NO_TOKEN | {"HOME": str(scratch()), "XDG_STATE_HOME": "", "TMPDIR": str(scratch())}


async def check_needs(url, token, path="/aginfer/state"):
    for offered, status in ((None, 401), ("wrong", 401), (token, 200)):
        async with Client(url, offered) as client:
            assert (await client.get(path)).status_code == status


async def stage_a_daemon_keeps_its_token_through_a_restart_even_with_no_home():
    for env in (new_user(), new_user() | {"HOME": os.devnull}):
        token = printed_token(env)
        for _ in range(2):
            async with fake_engine() as engine, run_daemon(engine.url, "--log-level", "debug", env=env) as daemon:
                await check_needs(daemon.base_url, token)
                assert token not in daemon.process.log


async def stage_a_local_reverse_proxy_opens_nothing():
    if not NGINX:
        raise unittest.SkipTest("nginx is not installed")
    env = new_user()
    async with fake_engine() as engine, run_daemon(engine.url, env=env) as daemon:  # noqa: SIM117
        async with nginx_before(daemon.base_url) as (url, _), Client(url, None) as agent:
            await check_needs(url, printed_token(env))
            assert (await agent.post("/v1/chat/completions", json=CHAT)).is_success


async def stage_serve_shows_the_token_on_a_terminal_and_in_no_log():
    for terminal, chosen in (([], ""), (ON_A_TERMINAL, ""), (ON_A_TERMINAL, "chosen-by-the-user")):
        port, env = free_port(), new_user() | {"AGINFER_TOKEN": chosen}
        flags = "--device", "cpu", "--model", "any", "--port", port, "--engine-port", free_port()
        with Process([*terminal, *AGINFER, "serve", *flags], env, folder_with_stand_in()) as serve:
            try:
                await until(lambda: re.search(r"Live page .*\n", serve.log), "the summary is printed", 60)
                link = re.search(r"Live page +(\S+)", serve.log)[1]
                url, token = f"http://127.0.0.1:{port}/", printed_token(env)
                await check_needs(url, token)
                is_shown = bool(terminal and not chosen)
                assert link == (f"{url}#token={token}" if is_shown else url) and serve.log.count(token) == is_shown
                assert ("`aginfer token`" in serve.log) == (not terminal)
            finally:
                # On a terminal it has a session of its own, and it outlives a hang-up.
                for child in psutil.Process(serve.popen.pid).children():
                    child.kill()


async def stage_a_password_in_the_engines_url_is_sent_and_not_logged():
    logins = []

    async def refuse(request):
        logins.append(request.headers["authorization"])
        return web.Response(status=401)

    async with serving(refuse, free_port()) as url:
        command = [*AGINFER, "daemon", "--engine-url", url.replace("//", "//me:hu%40sh@"), "--port", free_port()]
        with Process(command) as daemon:
            await until(lambda: not daemon.alive, "the daemon gives up")
    assert set(logins) == {"Basic bWU6aHVAc2g="}
    assert f"{url} refuses the token" in daemon.log and "me:" not in daemon.log


async def stage_plain_sglang_and_a_daemon_that_start_at_once_agree():
    only_with_all_engines()
    # A home of its own would have SGLang compile everything again.
    env, port, daemon_port = NO_TOKEN | {"XDG_STATE_HOME": str(scratch())}, free_port(), free_port()
    engine_url, daemon_url = f"http://127.0.0.1:{port}", f"http://localhost:{daemon_port}"
    sglang = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", random_model(), "--port", port]
    plugin = {"SGLANG_PLATFORM": "aginfer_cpu", "AGINFER_NOTIFY_URL": daemon_url}
    with (
        Process([*sglang, "--max-total-tokens", 1024], env | plugin) as engine,
        Process([*AGINFER, "daemon", "--engine-url", engine_url, "--port", daemon_port], env) as sidecar,
    ):
        engine.wait_for_url(f"{engine_url}/ready")
        sidecar.wait_for_url(f"{daemon_url}/ready", 60)
        token = printed_token(env)
        await check_needs(engine_url, token)
        await check_needs(daemon_url, token)
        async with DaemonClient(daemon_url, token) as daemon, EngineClient(engine_url, token) as client:
            await daemon.turn("p", tokens(960))
            await until(lambda: daemon.metric("webhook_events_total"), "the daemon has taken a webhook")
            await client.until_hinted()
            assert not await daemon.metric("outbound_failures_total")
        with Process([*AGINFER, "doctor", "--engine-url", engine_url], env) as doctor:
            assert doctor.popen.wait(60) == 0
        assert token not in engine.log + sidecar.log + doctor.log


if __name__ == "__main__":
    main(globals())
