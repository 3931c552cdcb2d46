"""The files in deploy/, each under as much of its supervisor as runs without a container engine or a booted systemd."""

import asyncio
import configparser
import contextlib
import getpass
import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import unittest
import zipfile
from pathlib import Path

import httpx
import psutil
import yaml
from aiohttp import web

from aginfer.cli.launch.host import search_path
from harness.clients import Client, tokens
from harness.cluster import containers
from harness.commands import parse
from harness.daemons import run_daemon, serving
from harness.engines import shared_engine
from harness.fake_engine import CHAT, fake_engine
from harness.gpus import BROKEN_DRIVER, nvidia_smi
from harness.processes import NO_TOKEN, TOKEN, Process, free_port, scratch
from harness.stages import main, until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SECRET_PROMPT, SECRET_KEY = "the launch codes", "sk-very-secret"


def tool(name):
    if not (path := shutil.which(name)):
        raise unittest.SkipTest(f"{name} is not installed")
    return path


def installed_here(path):
    return path.read_text().replace("/opt/aginfer/bin", sysconfig.get_path("scripts"))


async def stage_systemd_units_are_valid():
    folder = scratch()
    for unit in (DEPLOY / "systemd").glob("*.service"):
        (folder / unit.name).write_text(installed_here(unit))
        settings = configparser.ConfigParser(interpolation=None, strict=False)
        settings.read(unit)
        assert settings["Service"]["RestartPreventExitStatus"] == "78"
        parse(shlex.split(settings["Service"]["ExecStart"])[1:])
    done = subprocess.run([tool("systemd-analyze"), "verify", *folder.iterdir()], capture_output=True, text=True)
    # It exits with 0 after most mistakes, such as a key in the wrong section.
    assert done.returncode == 0 and "aginfer" not in done.stdout + done.stderr, done.stderr


async def stage_systemd_engine_fails_with_the_words_of_nvidia_smi():
    unit = installed_here(DEPLOY / "systemd/aginfer-engine.service")
    lines = re.findall("^Environment=(.*)", unit, re.MULTILINE) + (DEPLOY / "systemd/env").read_text().splitlines()
    env = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    command = shlex.split(re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1].replace("$SGLANG_FLAGS", ""))
    with Process(command, env | nvidia_smi(BROKEN_DRIVER, status=18) | {"HOME": str(scratch())}) as process:
        await until(lambda: not process.alive, "the unit's command ends", 60)
    assert process.popen.returncode == 78 and BROKEN_DRIVER in process.log, process.log


async def stage_each_pair_shares_the_place_of_its_token():
    units = [unit.read_text() for unit in (DEPLOY / "systemd").glob("*.service")]
    for text in (*units, (DEPLOY / "supervisor/aginfer.conf").read_text().replace('"', "")):
        assert {"user=aginfer", "environment=home=/var/cache/aginfer"} <= set(text.lower().splitlines())
    assert len(units) == 2 and all("\nCacheDirectory=aginfer\n" in unit for unit in units)
    for container in pod_containers():
        (folder,) = (variable["value"] for variable in container["env"] if variable["name"] == "XDG_STATE_HOME")
        assert {"name": "state", "mountPath": folder} in container["volumeMounts"]
    assert re.findall("^USER .*", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE) == ["USER 10001"] * 3


@contextlib.contextmanager
def notify_socket():
    """Yields the variables that systemd would set, and a function that returns all messages so far."""
    path, messages = str(scratch() / "notify"), []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
        channel.bind(path)

        def received():
            with contextlib.suppress(BlockingIOError):
                while True:
                    messages.append(channel.recv(4096).decode().strip())
            return messages

        yield {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "900000"}, received


async def stage_systemd_hears_ready_and_watchdog_with_no_engine():
    with notify_socket() as (env, received):
        async with run_daemon(f"http://127.0.0.1:{free_port()}", env=env, healthy=False) as daemon:
            await until(lambda: received().count("WATCHDOG=1") >= 3, "the watchdog is fed")
            assert received()[0] == "READY=1" and "STOPPING=1" not in received()
            assert (await daemon.get("/ready")).status_code == 503


async def stage_systemd_hears_stopping_and_watchdog_during_the_drain():
    with notify_socket() as (env, received):
        async with fake_engine() as engine, run_daemon(engine.url, env=env, healthy=False) as daemon:
            engine.awake.clear()
            reply = asyncio.create_task(daemon.post("/v1/chat/completions", json=CHAT))
            await until(lambda: received() and engine.requests, "a request is in the engine")
            daemon.process.popen.terminate()
            await until(lambda: "STOPPING=1" in received()[:-2], "the watchdog is fed after STOPPING")
            engine.awake.set()
            assert (await reply).status_code == 200
            await until(lambda: not daemon.process.alive, "the daemon exits")
            assert daemon.process.popen.returncode == 0


async def stage_lost_notify_socket_is_survived():
    env = {"NOTIFY_SOCKET": str(scratch() / "missing")}
    async with fake_engine() as engine, run_daemon(engine.url, env=env) as daemon:
        await until(lambda: "systemd_not_notified" in daemon.process.log, "the loss is logged")
        assert (await daemon.post("/v1/chat/completions", json=CHAT)).status_code == 200


def pod_containers():
    *_, deployment = yaml.safe_load_all((DEPLOY / "kubernetes/deployment.yaml").read_text())
    return containers(deployment).values()


async def stage_liveness_fails_while_the_detokenizer_hangs():
    shared = shared_engine()
    if shared.process is None:
        raise unittest.SkipTest("an engine given by VERIFY_ENGINE_URL cannot be frozen")
    children = psutil.Process(shared.process.popen.pid).children(recursive=True)
    (detokenizer,) = (child for child in children if "detokenizer" in " ".join(child.cmdline()))
    async with shared.client() as engine:

        async def is_running():
            return (await engine.state())["ranks"][0]["running"]

        async def is_healthy():
            return (await engine.get("/health")).is_success

        detokenizer.suspend()
        try:
            # An idle scheduler runs a probe, and a busy one only acknowledges it.
            while_idle = asyncio.create_task(is_healthy())
            await engine.settled()
            turn = asyncio.create_task(engine.turn(None, tokens(10), 2000))
            await until(is_running, "the scheduler is busy")
            assert not await is_healthy() and not await while_idle
            assert not (await engine.state())["ready"]
        finally:
            detokenizer.resume()
            await until(is_healthy, "the engine is healthy again", 60)
        await turn

        turn = asyncio.create_task(engine.turn(None, tokens(10), 2000))
        await until(is_running, "the scheduler is busy")
        assert await is_healthy()
        await turn


async def stage_pod_probes_pass_in_the_order_that_a_sidecar_needs():
    sidecar, _ = pod_containers()
    async with run_daemon(f"http://127.0.0.1:{free_port()}", healthy=False) as daemon:
        del daemon.headers["x-aginfer-token"]
        for probe, status in (("startupProbe", 200), ("livenessProbe", 200), ("readinessProbe", 503)):
            assert (await daemon.get(sidecar[probe]["httpGet"]["path"])).status_code == status, probe


async def stage_pod_engine_probes_and_hook_run():
    tool("curl")
    _, container = pod_containers()
    shared, env = shared_engine(), NO_TOKEN | {"XDG_STATE_HOME": str(scratch()), "PATH": search_path()}
    async with fake_engine() as engine, run_daemon(engine.url, env=env, healthy=False) as daemon:
        for action in (container["startupProbe"], container["livenessProbe"], container["lifecycle"]["preStop"]):
            command = json.dumps(action["exec"]["command"]).replace("sleep 5; ", "")
            command = command.replace("http://127.0.0.1:30000", shared.url)
            command = command.replace("http://127.0.0.1:8300", str(daemon.base_url))
            with Process(json.loads(command), env | {"no_proxy": "*"}) as process:
                await until(lambda: not process.alive, "the command ends")
                assert process.popen.returncode == 0
        assert not await daemon.answers("/ready")
        daemon.process.popen.terminate()
        await until(lambda: not daemon.process.alive, "the drained daemon has exited")
        assert daemon.process.popen.returncode == 0


async def stage_dockerfile_copies_enough_for_a_whole_wheel():
    source, wheels = scratch(), scratch()
    (stage,) = (text for text in (DEPLOY / "Dockerfile").read_text().split("\nFROM ") if "pip wheel" in text)
    for line in stage.splitlines():
        for name in line.split()[1:-1] if line.startswith("COPY ") else ():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    with Process([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, source]) as pip:
        assert pip.popen.wait(300) == 0
    (wheel,) = wheels.iterdir()
    page = {
        f"aginfer/status/page/static/{file.name}" for file in (ROOT / "daemon/aginfer/status/page/static").iterdir()
    }
    assert page | {"aginfer_sglang/__init__.py"} <= set(zipfile.ZipFile(wheel).namelist())


@contextlib.contextmanager
def supervised(engine_url, folder, **variables):
    """Debian's supervisord with the shipped program section. The daemon's log is `folder / "log"`."""
    config = configparser.ConfigParser(interpolation=None)
    config.read_string(installed_here(DEPLOY / "supervisor/aginfer.conf").replace("http://127.0.0.1:30000", engine_url))
    config["program:aginfer-daemon"].update(user=getpass.getuser(), stdout_logfile=str(folder / "log"))
    config["supervisord"] = {"nodaemon": "true", "logfile": str(folder / "own"), "pidfile": str(folder / "pid")}
    with (folder / "conf").open("w") as file:
        config.write(file)
    env = {f"AGINFER_{name.upper()}": str(value) for name, value in variables.items()}
    with Process([tool("supervisord"), "--configuration", folder / "conf"], env) as supervisor:
        try:
            yield supervisor
        finally:
            # It gives each child a process group of its own, which would outlive it.
            supervisor.signal_all(signal.SIGSTOP)
            for child in psutil.Process(supervisor.popen.pid).children():
                child.kill()


async def stage_supervisor_does_not_restart_after_a_deployment_fault():
    async def no_plugin(_):
        return web.Response(status=404)

    folder = scratch()
    async with serving(no_plugin, free_port()) as url:
        with supervised(url, folder, port=free_port()) as supervisor:
            await until(lambda: "exit status 78; expected" in supervisor.log, "supervisor takes the exit as final")
            assert supervisor.log.count("spawned") == 1 and "has no aginfer plugin" in (folder / "log").read_text()


async def stage_supervisor_restarts_the_daemon_of_a_frozen_engine():
    shared, folder, dumps = shared_engine(), scratch(), scratch()
    if shared.process is None:
        raise unittest.SkipTest("an engine given by VERIFY_ENGINE_URL cannot be frozen")
    served, errors, stopping = [0] * 4, [], asyncio.Event()

    async def agent(client, number):
        """A closed loop: it has one request open at a time, and tries again after an error."""
        prompt = tokens(200)
        first = await client.turn(f"agent-{number}", prompt, 2)
        while not stopping.is_set():
            body = CHAT | {"messages": [{"role": "user", "content": SECRET_PROMPT}], "program_id": f"chat-{number}"}
            try:
                reply = await client.post("/v1/chat/completions", json=body)
            except httpx.TransportError as error:
                errors.append(type(error).__name__)
            else:
                served[number] += reply.is_success
                assert reply.is_success or reply.status_code >= 500, reply.text
            await asyncio.sleep(0.1)
        again = await client.turn(f"agent-{number}", prompt, 2)
        assert again.same_as(first) and again.cached

    settings = {"port": shared.daemon_port, "dump_dir": dumps, "engine_api_key": SECRET_KEY}
    url, headers = f"http://127.0.0.1:{shared.daemon_port}", {"authorization": f"Bearer {SECRET_KEY}"}
    async with shared.client(), Client(url, headers=headers) as client:
        with supervised(shared.url, folder, sustained_escalate_fails=2, sustained_escalate_age_s=4, **settings) as boss:
            boss.wait_for_url(f"{url}/ready", 60)
            agents = asyncio.gather(*(agent(client, number) for number in range(len(served))))
            await until(lambda: min(served), "every client is served", 60)
            shared.process.signal_all(signal.SIGSTOP)
            try:
                await until(lambda: "exit status 1; not expected" in boss.log, "the daemon kills itself", 90)
                await until(lambda: (folder / "log").read_text().count("daemon_started") > 1, "it is restarted")
                assert (await client.get("/ready")).status_code == 503
            finally:
                shared.process.signal_all(signal.SIGCONT)
            served[:] = [0] * len(served)
            await until(lambda: min(served), "every client is served again", 60)
            stopping.set()
            await agents
            assert (await client.call("GET", "/health"))["status"] == "ok"

    text, log = min(dumps.iterdir()).read_text(), (folder / "log").read_text()
    dump = json.loads(text)
    assert dump["counters"]["outbound_consecutive_failures"] >= 2 and dump["counters"]["outbound_oldest_age_ms"] >= 4000
    assert dump["queue"]["in_flight"] and dump["settings"]["engine_url"] == shared.url
    assert dump["recent_errors"][-1]["error"] == "no answer"
    assert not any(secret in text + log for secret in (SECRET_PROMPT, SECRET_KEY, TOKEN))
    summary = next(json.loads(line) for line in log.splitlines() if "daemon_obs_summary" in line)
    assert summary["outbound_depth_max"] >= 1
    return f"clients saw {', '.join(sorted(set(errors))) or 'only 5xx replies'}, and kept their KV"


if __name__ == "__main__":
    main(globals())
