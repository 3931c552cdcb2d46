"""Replicas behind the gateway, as deploy/gateway configures it: placement, keys, and restarts that fail nothing."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter, defaultdict

from harness.apis import ROUTES, request_body, words
from harness.daemons import run_daemon
from harness.engines import AUDITS, NO_DISK, SITE, own_engine
from harness.fake_engine import fake_engine
from harness.gateway import run_gateway
from harness.holding import busy_stack
from harness.processes import Process, free_port, scratch
from harness.stages import main, only_when_slow, only_with_all_engines, until
from harness.tenants import ALICE, BOB, bearer, digest
from harness.wire import check_refusal

CHAT = ROUTES[0]
KEY, REPLICA, PROGRAM = "x-smg-routing-key", "x-smg-routed-worker-id", "x-aginfer-program"
CLASS, CARRIED_CLASS = "x-aginfer-class", "x-request-id-aginfer-class"
DROPPED_IDS = (
    *(PROGRAM, "x-claude-code-agent-id", "x-claude-code-session-id", "x-dynamo-session-id", "thread-id"),
    *("x-opencode-session-id", "x-session-affinity", "x-session-id", "x-litellm-session-id"),
)
ENGINE_KEY = "the-engines-key"
CLASSES = f"""
    [[class]]
    name = "people"
    keys = ["{digest("sk-alice")}", "{digest("sk-bob")}"]

    [[class]]
    name = "batch"
    service_tiers = ["flex"]
    weight = 0.5
"""


def gateway_address():
    """Its port, and the flags that tell a daemon of it."""
    port = free_port()
    return port, ("--gateway-url", f"http://127.0.0.1:{port}")


def classes_flags(text):
    (path := scratch() / "classes.toml").write_text(text)
    return "--classes", path


def url_of(daemon):
    return str(daemon.base_url)


async def send(gateway, name, text="Hello", route=CHAT, headers=None, **fields):
    headers = ({KEY: name} if name else {}) | (headers or {})
    return await gateway.post(route, json=request_body(route, text) | fields, headers=headers)


async def turn(*args, **options):
    reply = await send(*args, **options)
    assert reply.status_code == 200, reply.text
    return reply


async def homes(gateway, names):
    return {name: (await turn(gateway, name, words(4))).headers[REPLICA] for name in names}


async def warm_program(gateway, engine):
    """Its home. The fake engine says that it has the program's KV, so that its turns are not held."""
    unit = {"hash": "warm", "parent": None, "tokens": 64, "tiers": ["hbm"], "programs": ["warm"], "locked": False}
    engine.state["ranks"][0]["units"] = [unit]
    return await homes(gateway, ["warm"])


async def hold(gateway, daemon, names, start="", **fields):
    """Cold turns of new programs, once the daemon holds them all."""
    before = await daemon.metric("held_requests")
    requests = {name: asyncio.create_task(send(gateway, name, start + words(3000), **fields)) for name in names}

    async def are_held():
        return await daemon.metric("held_requests") == before + len(names)

    await until(are_held, "the turns are held")
    return requests


async def has_loads(gateway, count, least=0.0):
    async def holds():
        loads = await gateway.loads()
        return len(loads) == count and min(loads.values()) >= least

    await until(holds, f"the gateway has {count} loads of at least {least}")


async def has_reviewed(gateway, times):
    """The daemons have read the gateway's loads that often from now."""
    before = gateway.process.log.count("/loads")
    await until(lambda: gateway.process.log.count("/loads") >= before + 2 * times, "the daemons have read the loads")


async def moved(*daemons):
    return sum([await daemon.metric("turns_total", outcome="moved") for daemon in daemons])


async def has_stopped(process):
    await until(lambda: not process.alive, "it has exited", 120)
    assert process.popen.returncode == 0 and "Traceback" not in process.log


# With engines that have no KV


async def stage_an_overloaded_replica_sheds_what_it_must_and_takes_no_new_program():
    port, flags = gateway_address()
    async with (
        busy_stack(*flags) as (full, engine),
        fake_engine() as other,
        run_daemon(other.url, *flags) as empty,
        run_gateway([url_of(full)], port=port) as gateway,
    ):
        system = words(500)
        warm = await warm_program(gateway, engine)
        requests = await hold(gateway, full, [f"cold{number}" for number in range(6)], system)
        await has_loads(gateway, 1, least=1)
        await gateway.add(url_of(empty))
        await until(lambda: moved(full), "a turn has moved")

        # The gateway sends these after their system prompt, to the replica that has no room.
        for route in ROUTES:
            assert (await turn(gateway, f"new{route}", system + words(9), route)).headers[REPLICA] == url_of(empty)
        assert await homes(gateway, warm) == warm

        async def has_room():
            return await full.metric("held_requests") <= 2

        await until(has_room, "what is left fits")
        await has_reviewed(gateway, 4)
        shed = {name for name, request in requests.items() if request.done()}
        assert len(shed) == 4 and not shed & (await full.programs()).keys()
        engine.finish.set()
        first = {name: (await request).raise_for_status().headers[REPLICA] for name, request in requests.items()}
        assert {name for name, home in first.items() if home == url_of(empty)} == shed
        assert await homes(gateway, first) == first, "a program swung back"
        assert not await full.metric("turns_total", outcome="unserved")
        return f"{len(shed)} of {len(requests)} held turns moved"


async def stage_when_all_are_overloaded_nobody_moves_and_a_stopping_replica_fails_nobody():
    port, flags = gateway_address()
    async with (
        busy_stack(*flags, healthy=False) as (one, engine),
        busy_stack(*flags) as (other, other_engine),
        run_gateway([url_of(one)], port=port) as gateway,
    ):
        warm = await warm_program(gateway, engine)
        requests = await hold(gateway, one, [f"cold{number}" for number in range(6)])
        direct = await hold(other, other, [f"direct{number}" for number in range(6)])
        stateful = await hold(gateway, one, ["stateful"], route="/v1/responses", previous_response_id="resp_1")

        async def is_overloaded():
            return await other.metric("load") > 1

        await until(is_overloaded, "the other is overloaded too")
        await gateway.add(url_of(other))
        await has_loads(gateway, 2, least=1)
        await has_reviewed(gateway, 4)
        assert await homes(gateway, warm) == warm and not await moved(one, other)

        assert (await other.call("POST", "/aginfer/abort_held"))["aborted"] == len(direct)
        for request in direct.values():
            check_refusal(await request, CHAT, 503)
        other_engine.finish.set()

        assert (await one.post("/aginfer/drain", headers={"x-aginfer-token": "wrong"})).status_code == 401
        assert (await one.post("/aginfer/drain", json={"class": "batch"})).status_code == 400
        assert await one.answers("/ready")
        draining = asyncio.create_task(one.call("POST", "/aginfer/drain"))
        for request in requests.values():
            assert (await request).raise_for_status().headers[REPLICA] == url_of(other)
        assert (await stateful["stateful"]).raise_for_status().headers[REPLICA] == url_of(one)
        await until(lambda: gateway.has_replicas(1), "the gateway has noticed")
        assert await homes(gateway, warm) == {"warm": url_of(other)} and not draining.done()
        engine.finish.set()
        await draining
        await asyncio.sleep(1.5)
        assert one.process.alive, "its supervisor would start another before the engine had been stopped"
        one.process.popen.terminate()
        await has_stopped(one.process)


async def stage_large_and_chunked_requests_and_a_batchs_streams_are_handed_back_too():
    port, flags = gateway_address()
    flags += "--keepalive-after-s", 0.05, *classes_flags(f"{CLASSES}target_wait_s = 3600")
    async with (
        busy_stack(*flags, healthy=False) as (one, engine),
        busy_stack(*flags) as (other, other_engine),
        run_gateway([url_of(one)], port=port) as gateway,
    ):
        gateway.headers.update(bearer("anyone"))

        async def in_chunks():
            yield json.dumps(request_body(CHAT, words(3000))).encode()

        headers = {KEY: "chunked", "content-type": "application/json"}
        requests = [asyncio.create_task(gateway.post(CHAT, content=in_chunks(), headers=headers))]
        await until(lambda: one.is_in_state("chunked", "paused"), "the chunked turn is held")
        requests += (await hold(gateway, one, ["large"], user="x" * (2 << 20))).values()
        requests += (await hold(gateway, one, ["batch"], stream=True, service_tier="flex")).values()
        other_engine.finish.set()
        await other_engine.occupant
        await asyncio.sleep(0.15)
        await gateway.add(url_of(other))
        await until(lambda: gateway.has_replicas(2), "the gateway has met the other replica")
        one.process.popen.terminate()
        for request in requests:
            assert (await request).raise_for_status().headers[REPLICA] == url_of(other)
        engine.finish.set()


async def stage_the_gateway_hides_no_refusal_and_loses_no_key_silently():
    flags = "--max-held", 1, *classes_flags(CLASSES)
    async with busy_stack(*flags) as (daemon, _), run_gateway([url_of(daemon)]) as gateway:
        await until(lambda: "gateway_unknown" in daemon.process.log, "the daemon asks for --gateway-url")
        lost = await send(gateway, "a", headers={"x-api-key": "sk-alice"})
        assert lost.status_code == 401 and "drops `x-api-key`" in lost.text

        gateway.headers.update(bearer("anyone"))
        (leaver,) = (await hold(gateway, daemon, ["leaver"])).values()
        leaver.cancel()
        await until(lambda: daemon.is_in_state("leaver", "acting"), "the daemon hears that the client has left")
        (patient,) = (await hold(gateway, daemon, ["patient"])).values()
        check_refusal(await send(gateway, "too many", words(3000)), CHAT, 429)
        await daemon.call("POST", "/aginfer/abort_held")
        aborted = await patient
        assert aborted.status_code == 409 and "aborted" in aborted.text

        async def names_tenants_by(header):
            reloads = daemon.process.log.count("classes_reloaded")
            flags[-1].write_text(f'key_header = "{header}"\n{CLASSES}')
            await until(lambda: daemon.process.log.count("classes_reloaded") > reloads, "the file is read again")
            return await send(gateway, header, headers={header: "sk-bob"})

        lost = await names_tenants_by("x-tenant")
        assert lost.status_code == 403 and "x-request-id-" in lost.text
        assert (await names_tenants_by("x-request-id-tenant")).headers[CLASS] == "people"


async def stage_a_look_at_the_load_does_not_pass_for_a_gateway():
    async with fake_engine() as engine, run_daemon(engine.url, *classes_flags(CLASSES)) as daemon:
        assert (await daemon.get("/v1/loads")).is_success
        del daemon.headers["user-agent"]
        assert "x-aginfer-notice" not in (await turn(daemon, "a")).headers


async def stage_a_replica_that_dies_fails_no_new_request_and_only_its_programs_move():
    async with (
        fake_engine() as one,
        fake_engine() as other,
        run_daemon(one.url, healthy=False) as doomed,
        run_daemon(other.url) as survivor,
        run_gateway([url_of(doomed), url_of(survivor)]) as gateway,
    ):
        names = [f"p{number}" for number in range(24)]
        await has_loads(gateway, 2)
        await asyncio.gather(*(turn(gateway, name, words(20)) for name in names))
        before = await homes(gateway, names)
        assert len(set(before.values())) == 2
        for route, name in itertools.product(ROUTES, names[:4]):
            assert (await turn(gateway, name, words(4), route, model="default")).headers[REPLICA] == before[name]
        assert (await gateway.post("/programs/release", json={"program_id": names[0]})).status_code == 404
        doomed.process.kill()
        assert await homes(gateway, names) == dict.fromkeys(names, url_of(survivor))
        async with run_daemon(one.url, port=doomed.base_url.port):
            await until(lambda: gateway.has_replicas(2), "it is back")
            assert await homes(gateway, names) == dict.fromkeys(names, url_of(survivor)), "a program swung back"


# With real engines


class Replica:
    """An engine and its daemon, either of which can be started again on its port."""

    def __init__(self, stack, engine, flags):
        self._stack, self._flags = stack, flags
        self.engine, self.url = engine, f"http://127.0.0.1:{engine.daemon_port}"

    async def start_daemon(self):
        running = run_daemon(self.engine.url, *self._flags, port=self.engine.daemon_port, healthy=False)
        self.daemon = await self._stack.enter_async_context(running)

    def start_engine(self):
        self.engine.process = self._stack.enter_context(
            Process(self.engine.process.popen.args, AUDITS | SITE | NO_DISK)
        )

    async def is_ready(self):
        await until(lambda: self.daemon.answers("/ready"), "the replica is ready", 300)


class Agents:
    """Their prompts are twice what a replica holds. They never retry, and accept only whole replies."""

    COUNT, NEW_TOKENS = 24, 2

    def __init__(self, gateway, count=COUNT):
        self._gateway, self._is_stopping = gateway, False
        self.system = words(400)
        self.visits = defaultdict(list)
        """The replica of each turn, by program."""
        self.begun = Counter()
        """Streams that have had a keep-alive and no token, by replica."""
        self.tasks = [asyncio.create_task(self._run(number)) for number in range(count)]

    async def _run(self, number):
        name, text = f"agent{number}", self.system + words(1100)
        while not self._is_stopping:
            body = request_body(CHAT, text := text + words(1), self.NEW_TOKENS, stream=bool(number % 2))
            async with self._gateway.stream("POST", CHAT, json=body, headers={KEY: name}) as reply:
                assert reply.status_code == 200, await reply.aread()
                last = await self._read_stream(reply) if body["stream"] else json.loads(await reply.aread())
            assert last["choices"][0]["finish_reason"] == "length", last
            self.visits[name].append(reply.headers[REPLICA])
            await asyncio.sleep(0.3)

    async def _read_stream(self, reply):
        events = []
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                events.append(json.loads(line.removeprefix("data: ")))
                assert "error" not in events[-1], line
                waits = [event["created"] == 0 for event in events[-2:]]
                self.begun[reply.headers[REPLICA]] += waits[-1] - (len(waits) > 1 and waits[0])
        return next(event for event in reversed(events) if event["choices"])

    async def until(self, condition, what):
        def checked():
            for task in self.tasks:
                assert not task.done() or task.result()
            return condition()

        await until(checked, what, 90)

    def programs_on(self, replica):
        return sum(visits[-1] == replica.url for visits in self.visits.values())

    async def wait_on(self, replica):
        """Until it holds turns, among them a stream that has begun."""

        async def holds():
            return await replica.daemon.metric("held_requests") >= 2 and self.begun[replica.url]

        await self.until(holds, "the replica holds begun streams")

    async def stop(self):
        self._is_stopping = True
        await asyncio.gather(*self.tasks)


async def check_keys_classes_and_ids(gateway):
    assert (await send(gateway, "a", headers={"authorization": "Bearer wrong"})).status_code == 401
    for route in ROUTES:
        reply = await turn(gateway, "mine", words(9), route, ALICE)
        assert (reply.headers[CLASS], reply.headers[PROGRAM]) == ("people", f"mine~{digest('sk-alice')[:12]}")
        reply = await turn(gateway, "mine", words(9), route, ALICE | {CARRIED_CLASS: "batch"})
        assert reply.headers[CLASS] == "batch" and "x-aginfer-notice" not in reply.headers
    assert (await turn(gateway, "mine", headers=BOB, service_tier="flex")).headers[CLASS] == "batch"
    assert CARRIED_CLASS in (await turn(gateway, "mine", headers=BOB | {CLASS: "batch"})).headers["x-aginfer-notice"]
    for header in DROPPED_IDS:
        replies = [await turn(gateway, None, words(9), headers={header: header}) for _ in range(4)]
        assert len({reply.headers[REPLICA] for reply in replies}) == 1, header


async def check_agents_with_no_id_stay(gateway):
    async def agent(number):
        text, replies = f"{number} {words(100)}", []
        for _ in range(5):
            replies.append(await turn(gateway, None, text := text + words(60), ROUTES[1]))
        assert all(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies[1:])
        ((home, _),) = {(reply.headers[REPLICA], reply.headers[PROGRAM]) for reply in replies}
        return home

    assert len(set(await asyncio.gather(*map(agent, range(6))))) == 2


async def check_a_new_replica_takes_its_share(gateway, agents, full, empty):
    async def is_overloaded():
        return len(agents.visits) == agents.COUNT and (await gateway.loads())[full.url] > 1.2

    await agents.until(is_overloaded, "the first replica is overloaded")
    load = (await gateway.loads())[full.url]
    await gateway.add(empty.url)
    await agents.until(lambda: moved(full.daemon), "a turn has moved")
    assert (await turn(gateway, "newcomer", agents.system + words(9))).headers[REPLICA] == empty.url

    async def is_settled():
        loads = await gateway.loads()
        return agents.programs_on(empty) >= agents.COUNT // 4 and (loads[full.url] <= 1 or loads[empty.url] >= 0.8)

    await agents.until(is_settled, "the new replica has its share")
    assert all(len(list(itertools.groupby(visits))) <= 2 for visits in agents.visits.values()), "one moved twice"
    return f"a replica at a load of {load:.1f} gave up {agents.programs_on(empty)} of {agents.COUNT} programs"


async def restart_daemon(replica):
    replica.daemon.process.popen.terminate()
    await has_stopped(replica.daemon.process)
    await replica.start_daemon()


async def restart_engine(replica):
    replica.engine.process.popen.terminate()
    await until(lambda: not replica.engine.process.alive, "the engine has exited", 60)
    replica.start_engine()


async def restart_both(replica):
    """As a pod's hook does it."""
    await replica.daemon.call("POST", "/aginfer/drain")
    replica.engine.process.kill()
    await has_stopped(replica.daemon.process)
    replica.start_engine()
    await replica.start_daemon()


async def two_replicas(stack, flags):
    flags += "--engine-api-key", ENGINE_KEY, "--target-wait-s", 1, "--keepalive-after-s", 0.5, *classes_flags(CLASSES)
    replicas = [
        Replica(stack, stack.enter_context(own_engine("--api-key", ENGINE_KEY, env=NO_DISK)), flags) for _ in "12"
    ]
    for replica in replicas:
        await replica.start_daemon()
        await replica.is_ready()
    return replicas


async def stage_real_engines_that_are_both_overloaded_serve_on_and_move_nobody():
    only_when_slow()
    port, flags = gateway_address()
    async with contextlib.AsyncExitStack() as stack:
        replicas = await two_replicas(stack, flags)
        gateway = await stack.enter_async_context(run_gateway([each.url for each in replicas], port=port))
        gateway.headers.update(bearer(ENGINE_KEY))
        agents = Agents(gateway, count := 3 * Agents.COUNT)
        stack.callback(lambda: [task.cancel() for task in agents.tasks])
        await agents.until(lambda: len(agents.visits) == count, "every agent has been served")
        await has_loads(gateway, 2, least=1)
        seen = {name: len(visits) for name, visits in agents.visits.items()}
        for more in (1, 2, 3):
            await agents.until(
                lambda more=more: all(len(agents.visits[name]) >= turns + more for name, turns in seen.items()),
                "every agent has been served again",
            )
        loads = await gateway.loads()
        await agents.stop()
        assert all(len(set(agents.visits[name][turns - 1 : turns + 3])) == 1 for name, turns in seen.items())
        return f"at loads of {sorted(loads.values())}, each of {count} agents had three more turns where it was"


async def stage_real_engines():
    only_with_all_engines()
    port, flags = gateway_address()
    async with contextlib.AsyncExitStack() as stack:
        one, other = replicas = await two_replicas(stack, flags)
        async with run_gateway([one.url, other.url], port=port) as gateway:
            gateway.headers.update(bearer(ENGINE_KEY))
            await has_loads(gateway, 2)
            await check_keys_classes_and_ids(gateway)
            await check_agents_with_no_id_stay(gateway)

        gateway = await stack.enter_async_context(run_gateway([one.url], port=port))
        gateway.headers.update(bearer(ENGINE_KEY))
        agents = Agents(gateway)
        stack.callback(lambda: [task.cancel() for task in agents.tasks])
        shed = await check_a_new_replica_takes_its_share(gateway, agents, one, other)

        # Each restart leaves every program on the replica that is restarted next.
        for restart, replica in zip(
            (restart_daemon, restart_daemon, restart_engine, restart_both), replicas * 2, strict=True
        ):
            await agents.wait_on(replica)
            await restart(replica)
            await replica.is_ready()
            await has_loads(gateway, 2)
        await agents.wait_on(one)
        await gateway.remove(one.url)
        await agents.until(lambda: not agents.programs_on(one), "the programs have left the replica that was removed")
        await agents.stop()
        return (
            f"{shed}; {sum(map(len, agents.visits.values()))} turns through 4 restarts and a removal, and none failed"
        )


if __name__ == "__main__":
    main(globals())
