"""The metrics, alerts and dashboard, under a real Prometheus that scrapes a daemon and engine at work."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import unittest
from pathlib import Path

import yaml

from harness.apis import ROUTES
from harness.clients import Client, tokens
from harness.daemons import run_daemon, stack
from harness.engines import HBM_TOKENS, shared_engine
from harness.fake_engine import fake_engine
from harness.holding import busy_stack, cold, hold
from harness.processes import Process, free_port, scratch
from harness.stages import main, until

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
AILMENTS = "AginferDiskDegraded", "AginferRebuildsUnknown"
SIZE = HBM_TOKENS // 4
STREAM = {"text": "Hello", "sampling_params": {"max_new_tokens": 1}, "stream": True}


def tool(name):
    if not (path := shutil.which(name)):
        raise unittest.SkipTest(f"{name} is not installed")
    return path


def promtool(*arguments, stdin=None):
    done = subprocess.run([tool("promtool"), *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus(Client):
    async def has_data(self, query):
        reply = await self.get("/api/v1/query", params={"query": query})
        assert reply.is_success, f"{query}: {reply.text}"
        return any(math.isfinite(float(series["value"][1])) for series in reply.json()["data"]["result"])

    async def alerts_only(self, *names):
        """Whether those are pending or firing, and every other rule has run and is quiet."""
        (group,) = (await self.call("GET", "/api/v1/rules"))["data"]["groups"]
        states = {rule["name"]: rule["state"] for rule in group["rules"] if rule["health"] == "ok"}
        return len(states) == len(RULES) and {each for each in states if states[each] != "inactive"} == {*names}


@contextlib.asynccontextmanager
async def run_prometheus(*daemon_ports):
    config, folder = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text()), scratch()
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{port}" for port in daemon_ports]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
    with Process([tool("prometheus"), *flags, f"--web.listen-address={address}"]) as process:
        process.wait_for_url(f"http://{address}/-/ready", 60)
        async with Prometheus(f"http://{address}") as prometheus:
            yield prometheus


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = (target["expr"] for panel in panels for target in panel["targets"])
    return {query.replace("$instance", ".*").replace("$__rate_interval", "1m") for query in queries}


def alert_queries():
    """An alert's own query is empty while all is well. So these are its selectors, and itself with no threshold."""
    queries = {re.sub(r"(?:[>=]=|>) [\d.e]+", "", rule["expr"]) for rule in RULES}
    return queries | set(re.findall(r"\b(?:up|aginfer_\w+|process_\w+)(?:\{.*?\})?", " ".join(queries)))


def break_disk(engine):
    engine.state["ranks"][0].update(disk_fault="it is full", disk_written_bytes=7, disk_allowance_tokens=9)


async def stage_alerts_fire_when_they_should():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", DEPLOY / "prometheus/alerts_test.yml")
    tested = re.findall(r'alertname="(\w+)"', (DEPLOY / "prometheus/alerts_test.yml").read_text())
    assert {rule["alert"] for rule in RULES} == set(tested)


async def stage_hits_are_counted_in_the_tier_that_gave_them():
    async with stack(shared_engine()) as (daemon, engine):

        async def counts():
            hits = {tier: await daemon.metric("tier_hit_tokens_total", tier=tier) for tier in ("hbm", "dram", "disk")}
            return hits | {"all": await daemon.metric("engine_prompt_tokens_total")}

        before, prompt = await counts(), tokens(SIZE + 3)
        await daemon.turn("p", prompt)
        assert (await daemon.turn("p", prompt)).hits == {"hbm": SIZE}
        await engine.move("p", ["dram"], ["hbm"])
        assert (await daemon.turn("p", prompt)).hits == {"dram": SIZE}

        async def counted():
            gains = {name: count - before[name] for name, count in (await counts()).items()}
            return gains == {"hbm": SIZE, "dram": SIZE, "disk": 0, "all": 3 * len(prompt)}

        await until(counted, "the counters agree with the replies")
        assert await daemon.metric("recomputed_tokens_total") == 2 * 3
        await engine.flush()
        await daemon.turn("p", tokens(16) + prompt)
        assert await daemon.metric("prompt_rewrites_total") == 1


async def stage_waits_rebuilds_and_the_disk_are_measured():
    async with busy_stack("--classes", DEPLOY.parent / "examples/classes.toml") as (daemon, engine):
        default = {"class": "default"}
        engine.state["ranks"][0]["prefill"] = {"steps": 10, "tokens": 10_000, "attended": 0, "seconds": 1.0}
        break_disk(engine)
        await until(lambda: daemon.metric("disk_degraded"), "the fault is reported")
        assert [await daemon.metric(name) for name in ("disk_written_bytes_total", "disk_allowance_tokens")] == [7, 9]

        request = await hold(daemon, ROUTES[0], "cold")
        assert await daemon.metric("class_held_oldest_age_seconds", **default) > 0
        assert await daemon.metric("class_held_oldest_age_seconds", **{"class": "interactive"}) == 0
        assert await daemon.metric("class_target_wait_seconds", **{"class": "interactive"}) == 2
        engine.finish.set()
        await request
        assert await daemon.metric("class_admissions_total", wait="on_time", **default) == 2

        async def is_evicted():
            return (await daemon.programs())["cold"]["cached_tokens"] == 0

        await until(is_evicted, "the engine has kept none of the first turn")
        # So 5,000 tokens are computed again, at 10,000 a second.
        await cold(daemon, ROUTES[0], "cold", 21_000)
        assert round(await daemon.metric("rebuild_seconds_total"), 1) == 0.5

        async def is_up_and_not_ready():
            return [await daemon.metric(name) for name in ("engine_up", "engine_ready")] == [1, 0]

        assert await daemon.metric("level", level="managed") == await daemon.metric("engine_ready") == 1
        engine.state["ready"] = False
        await until(is_up_and_not_ready, "the engine answers, and cannot serve")


async def stage_every_query_returns_data():
    """Two daemons are scraped, since a join that works for one may fail for several. One's engine has a bad disk."""
    shared, other_port, queries = shared_engine(), free_port(), dashboard_queries() | alert_queries()
    (classes := scratch() / "classes.toml").write_text('[[class]]\nname = "batch"\ntarget_wait_s = 600\n')
    # More than HBM holds, so that there are migrations.
    prompts = {f"private-{number}": tokens(SIZE - 29) for number in range(6)}
    async with (
        run_prometheus(shared.daemon_port, other_port) as prometheus,
        stack(shared) as (daemon, _),
        fake_engine() as ailing,
        run_daemon(ailing.url, "--classes", classes, port=other_port) as other,
    ):
        break_disk(ailing)
        # Its engine says nothing of what was cached, so while it only observes, that is unknown.
        await other.call("PUT", "/aginfer/mode", {"mode": "observe"})
        for size in (4000, 5000):
            await cold(other, ROUTES[0], "untold", size)
        await until(lambda: prometheus.has_data("sum(aginfer_engine_up) == 2"), "both daemons are scraped")
        for name, prompt in 2 * [*prompts.items()]:
            await daemon.turn(name, prompt, new_tokens=2)
        await until(lambda: daemon.metric("migrations_total"), "KV has moved")
        await daemon.post("/generate", json=STREAM)
        await until(lambda: prometheus.has_data("sum(aginfer_turns_total) == 15"), "the last turn is scraped")
        # A rate takes two samples, and a scrape that times out hides every series until the next.
        for query in queries:
            await until(lambda query=query: prometheus.has_data(query), f"there is data for {query}")
        await until(lambda: prometheus.alerts_only(*AILMENTS), "the other daemon has the only alerts")
        pages = [(await each.get("/metrics")).text for each in (daemon, other)]

    manual = (DEPLOY.parent / "docs/monitoring.md").read_text()
    for page in pages:
        promtool("check", "metrics", stdin=page)
        assert "private" not in page
        assert [name for name in re.findall(r"# TYPE aginfer_(\w+)", page) if f"`{name}`" not in manual] == []
    assert [rule["alert"] for rule in RULES if f"`{rule['alert'].removeprefix('Aginfer')}`" not in manual] == []
    return f"{len(queries)} queries"


if __name__ == "__main__":
    main(globals())
