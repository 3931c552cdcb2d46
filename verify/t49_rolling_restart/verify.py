"""Two real engines behind the gateway, under load: a replica joins, both restart and one leaves, and no turn fails."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter, defaultdict

from harness.apis import ROUTES, request_body, words
from harness.daemons import run_daemon
from harness.engines import AUDITS, NO_DISK, SITE, own_engine
from harness.gateway import pinning_headers, run_gateway
from harness.processes import Process
from harness.replicas import (
    CARRIED_CLASS,
    CHAT,
    CLASS,
    CLASSES,
    KEY,
    PROGRAM,
    REPLICA,
    classes_flags,
    gateway_address,
    has_loads,
    has_stopped,
    moved,
    send,
    turn,
)
from harness.stages import main, only_when_slow, only_with_all_engines, until
from harness.tenants import ALICE, BOB, bearer, digest

ENGINE_KEY = "the-engines-key"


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
    for header in pinning_headers():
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
        # With tenants, only this policy keeps agents with no id on one replica.
        async with run_gateway([one.url, other.url], "--policy=cache_aware", port=port) as gateway:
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
