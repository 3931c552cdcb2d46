"""The metrics, alerts and dashboard, under a real Prometheus that scrapes a daemon and engine at work."""

import asyncio
import json
import math
import re
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import yaml

from harness.clients import Client, tokens
from harness.daemons import stack
from harness.engines import HBM_TOKENS, shared_engine
from harness.processes import Process, free_port, scratch
from harness.stages import main, until

DEPLOY = Path(__file__).parents[2] / "deploy"
SIZE = HBM_TOKENS // 4


def tool(name):
    if not (path := shutil.which(name)):
        raise unittest.SkipTest(f"{name} is not installed")
    return path


def promtool(*arguments, stdin=None):
    done = subprocess.run([tool("promtool"), *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def start_prometheus(daemon_port, port):
    config, folder = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text()), scratch()
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{daemon_port}"]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    return Process([tool("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"])


async def stage_alerts_fire_when_they_should():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", DEPLOY / "prometheus/alerts_test.yml")
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', (DEPLOY / "prometheus/alerts_test.yml").read_text()))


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


async def stage_every_query_returns_data():
    shared, port = shared_engine(), free_port()
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = {query.replace("$instance", ".*").replace("$__rate_interval", "1m") for query in queries}
    rules = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    # An alert's own query is empty while all is well, so its selectors are asked for instead.
    for rule in rules:
        queries.update(re.findall(r"\b(?:up|aginfer_\w+|process_\w+)(?:\{.*?\})?", rule["expr"]))

    async with stack(shared) as (daemon, _), Client(f"http://127.0.0.1:{port}") as prometheus:

        async def has_data(query):
            reply = await prometheus.get("/api/v1/query", params={"query": query})
            assert reply.is_success, f"{query}: {reply.text}"
            return any(math.isfinite(float(series["value"][1])) for series in reply.json()["data"]["result"])

        with start_prometheus(shared.daemon_port, port) as process:
            process.wait_for_url(f"http://127.0.0.1:{port}/-/ready", 60)
            await until(lambda: has_data("aginfer_engine_up == 1"), "the daemon is scraped")
            # More than HBM holds, so that there are migrations.
            prompts = {f"private-{number}": tokens(SIZE - 29) for number in range(6)}
            empty = queries
            for _ in range(20):
                for name, prompt in prompts.items():
                    await daemon.turn(name, prompt)
                    await asyncio.sleep(0.2)
                await daemon.post(
                    "/generate", json={"text": "Hello", "sampling_params": {"max_new_tokens": 1}, "stream": True}
                )
                if not (empty := [query for query in empty if not await has_data(query)]):
                    break
            assert not empty, empty
            (group,) = (await prometheus.call("GET", "/api/v1/rules"))["data"]["groups"]
            assert [(rule["health"], rule["state"]) for rule in group["rules"]] == [("ok", "inactive")] * len(rules)

        page = (await daemon.get("/metrics")).text
        promtool("check", "metrics", stdin=page)
        assert "private" not in page
        manual = (DEPLOY.parent / "docs/monitoring.md").read_text()
        assert not [name for name in re.findall(r"# TYPE aginfer_(\w+)", page) if f"`{name}`" not in manual]
    return f"{len(queries)} queries"


if __name__ == "__main__":
    main(globals())
