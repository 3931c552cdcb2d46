"""A classes file gives clients their own keys and classes, and is read again on SIGHUP."""

import asyncio
import signal
from pathlib import Path

from harness.apis import ROUTES, request_body
from harness.clients import Client
from harness.daemons import DaemonClient, run_daemon
from harness.fake_engine import CHAT, fake_engine
from harness.guarded import guarded_stack
from harness.holding import busy_stack, cold, hold
from harness.processes import AGINFER, Process, free_port, scratch
from harness.stages import main, until
from harness.stand_in import folder_with_stand_in
from harness.tenants import bearer, digest
from harness.wire import check_refusal

SAMPLE = Path(__file__).parents[2] / "tests/samples/classes-v1.toml"
ENGINE_KEY = "--engine-api-key", "sk-engine"


def classes_file(text=None):
    (path := scratch() / "classes.toml").write_text(text or SAMPLE.read_text())
    return path


async def class_given(daemon, key, headers=None, **body):
    reply = await daemon.post(ROUTES[0], json=CHAT | body, headers=bearer(key) | (headers or {}))
    return reply.headers["x-aginfer-class"] if reply.is_success else reply.status_code


async def reload(process, path, text, outcome):
    seen = process.log.count(outcome)
    path.write_text(text)
    process.popen.send_signal(signal.SIGHUP)
    await until(lambda: process.log.count(outcome) > seen, outcome)


async def stage_a_request_gets_its_keys_class_or_a_worse_one():
    async with fake_engine() as engine, run_daemon(engine.url, "--classes", SAMPLE, *ENGINE_KEY) as daemon:
        assert await class_given(daemon, "sk-alice") == "interactive"
        assert await class_given(daemon, "sk-alice", service_tier="flex") == "batch"
        assert await class_given(daemon, "sk-alice", {"x-aginfer-class": "default"}) == "default"
        assert await class_given(daemon, "sk-nightly", {"x-aginfer-class": "interactive"}) == "batch"
        assert await class_given(daemon, "sk-nightly", {"x-tenant": "sk-alice"}, service_tier="priority") == "batch"
        assert await class_given(daemon, "sk-engine", {"x-tenant": "sk-alice"}) == "interactive"
        for stranger in ("sk-mallory", digest("sk-alice")):
            assert await class_given(daemon, stranger, {"x-tenant": "sk-alice"}) == 401
        assert {request.headers["authorization"] for request in engine.requests} == {"Bearer sk-engine"}
        assert [request.headers.getall("x-aginfer-class") for request in engine.requests[3:5]] == [["batch"]] * 2
        assert "sk-" not in daemon.process.log


async def stage_a_listed_key_opens_the_real_engine():
    async with guarded_stack("--classes", SAMPLE) as (daemon, _), Client(daemon.base_url) as agent:
        for headers in (bearer("sk-bob"), {"x-api-key": "sk-bob"}):
            assert (await agent.get("/v1/models", headers=headers)).is_success
            for route in ROUTES:
                reply = await agent.post(route, json=request_body(route, "Hello"), headers=headers)
                assert (reply.status_code, reply.headers["x-aginfer-class"]) == (200, "interactive"), reply.text


async def stage_a_tenants_programs_are_its_own_over_a_restart():
    named, own = CHAT | {"program_id": "p"}, f"p~{digest('sk-alice')[:12]}"
    async with fake_engine() as engine:
        unit = {"hash": "h", "parent": None, "tokens": 64, "tiers": ["hbm"], "programs": [own], "locked": False}
        engine.state["ranks"][0]["units"] = [unit]
        async with run_daemon(engine.url, "--classes", SAMPLE, *ENGINE_KEY) as daemon:
            for name in ("p", own):
                last_turn = bearer("sk-bob") | {"x-aginfer-program": name, "x-dynamo-session-final": "true"}
                assert not (await daemon.post("/programs/release", headers=last_turn)).json()["released"]
                reply = await daemon.post(ROUTES[0], json=CHAT, headers=last_turn)
                assert reply.headers["x-aginfer-program"] == f"{name}~{digest('sk-bob')[:12]}"
            assert list(await daemon.programs()) == [own]
            assert (await daemon.post("/programs/release", json=named, headers=bearer("sk-alice"))).json()["released"]


async def stage_max_held_refuses_only_its_own_class():
    path = classes_file()
    async with busy_stack("--classes", path) as (daemon, _):
        # The second round fits only if the first gave back its places.
        for _ in range(2):
            daemon.headers["x-aginfer-class"] = "batch"
            held = [await hold(daemon, ROUTES[0], name) for name in ("first", "second")]
            await reload(daemon.process, path, SAMPLE.read_text(), "classes_reloaded")
            for route in ROUTES:
                check_refusal(await cold(daemon, route, "over"), route, 429)
            del daemon.headers["x-aginfer-class"]
            held.append(await hold(daemon, ROUTES[0], "other"))
            assert await daemon.call("POST", "/aginfer/abort_held") == {"aborted": 3}
            await asyncio.gather(*held)


async def stage_a_bad_file_stops_either_command_with_its_line():
    path = classes_file('[[class]]\nname = "a"\nweight = nan\n')
    for command in (("daemon", "--engine-url", f"http://127.0.0.1:{free_port()}"), ("serve", "--model", "any")):
        with Process([*AGINFER, *command, "--port", free_port(), "--classes", path]) as process:
            await until(lambda process=process: not process.alive, "it exits")
            assert process.popen.returncode == 78 and process.log.startswith(f"Error: {path}, line 3: `weight`")


async def stage_sighup_reloads_through_serve_and_a_bad_file_keeps_the_old_classes():
    path, port = classes_file(), free_port()
    flags = "--device", "cpu", "--model", "any", "--port", port, "--engine-port", free_port(), "--disk-gb", 0
    with Process([*AGINFER, "serve", *flags, "--classes", path, *ENGINE_KEY], cwd=folder_with_stand_in()) as serve:
        async with DaemonClient(f"http://127.0.0.1:{port}") as daemon:
            daemon.process = serve
            await until(lambda: "daemon_launched" in serve.log, "the daemon is starting", 120)
            await reload(serve, path, SAMPLE.read_text(), "classes_reloaded")
            await until(lambda: daemon.answers("/ready"), "the pair is ready", 120)

            await reload(serve, path, '[[class]]\nname = "a"\nkeys = ["sk-carol"]\n', "classes_not_reloaded")
            assert "line 3: `keys`" in serve.log and "sk-carol" not in serve.log
            assert [await class_given(daemon, key) for key in ("sk-alice", "sk-carol")] == ["interactive", 401]

            await reload(serve, path, f'[[class]]\nname = "a"\nkeys = ["{digest("sk-carol")}"]\n', "classes_reloaded")
            assert [await class_given(daemon, key) for key in ("sk-alice", "sk-carol")] == [401, "a"]
            assert serve.log.count("daemon_launched") == 1


if __name__ == "__main__":
    main(globals())
