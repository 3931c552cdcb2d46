"""What a real control plane and the real gateway make of the Helm chart."""

import asyncio
import contextlib
import json

import httpx
import yaml
from aiohttp import web

from harness.clients import Client
from harness.cluster import (
    CHART,
    EVERYTHING,
    NAMESPACE,
    ON,
    classes_for,
    run_cluster,
)
from harness.config_maps import project
from harness.daemons import DaemonClient
from harness.fake_engine import CHAT
from harness.kubelet import run_kubelet
from harness.models import random_model
from harness.processes import free_port
from harness.stages import main, only_when_slow, until
from harness.tls import self_signed

SECRET = {"token": "the:token", "engine-api-key": "sk-engine", "admin-api-key": "sk-admin"}


class Release:
    """The chart on a cluster, with keys, and with its pods running."""

    def __init__(self, cluster, kubelet, gateway):
        self.cluster, self.kubelet, self.gateway = cluster, kubelet, gateway
        self.values = {"secret": {"hasEngineApiKey": True}, "classes": classes_for("sk-alice", "before")}

    async def helm(self, *arguments, **options):
        done = await asyncio.to_thread(self.cluster.helm, *arguments, **options)
        assert done.returncode == 0, done.stderr

    async def upgrade(self, **values):
        self.values |= values
        preset = f"--values={CHART}/values/one-gpu.yaml"
        await self.helm("upgrade", "--install", "aginfer", CHART, preset, values=self.values)

    async def routes_to(self, count):
        """Waits until that many replicas are ready, and are the ones that the gateway knows."""

        async def agrees():
            live = {pod.url for pod in self.kubelet.engines if not pod.is_deleted}
            with contextlib.suppress(httpx.TransportError):
                reply = await self.gateway.get("/workers", headers={"authorization": f"Bearer {SECRET['token']}"})
                known = {each["url"] for each in reply.json()["workers"] if each["is_healthy"]}
                return known == live and len(live) == count
            return False

        await until(agrees, f"the gateway has {count} replicas", 120)

    async def turn(self, program):
        return await self.gateway.post("/v1/chat/completions", json=CHAT, headers={"x-smg-routing-key": program})

    @contextlib.asynccontextmanager
    async def under_load(self):
        statuses, is_over = [], asyncio.Event()

        async def agent(number):
            while not is_over.is_set():
                statuses.append((await self.turn(f"agent-{number}")).status_code)

        agents = asyncio.gather(*map(agent, range(8)))
        try:
            yield statuses
        finally:
            is_over.set()
            await agents
        assert set(statuses) == {200}

    async def replicas(self):
        return (await self.cluster.call("GET", "deployments/aginfer"))["spec"]["replicas"]


@contextlib.asynccontextmanager
async def installed(**values):
    async with run_cluster() as cluster:
        # The Prometheus Operator's kinds, without their schemas.
        for kind in ("PodMonitor", "PrometheusRule"):
            plural, anything = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": anything}}
            spec = {"group": "monitoring.coreos.com", "names": {"kind": kind, "plural": plural}}
            spec |= {"scope": "Namespaced", "versions": [version]}
            definition = {"metadata": {"name": f"{plural}.monitoring.coreos.com"}, "spec": spec}
            await cluster.call("POST", "customresourcedefinitions", definition)
            await until(lambda plural=plural: cluster.lists(plural), f"Helm can find {plural}")
        await cluster.call("POST", "secrets", {"metadata": {"name": "aginfer"}, "stringData": SECRET})
        bearer = {"authorization": "Bearer sk-alice"}
        async with run_kubelet(cluster) as kubelet, Client(kubelet.gateway_url, None, headers=bearer) as gateway:
            release = Release(cluster, kubelet, gateway)
            await release.upgrade(**values)
            await release.routes_to(await release.replicas())
            yield release


async def check_monitoring_has_the_repositorys_files(release):
    rules = await release.cluster.call("GET", "prometheusrules/aginfer")
    assert rules["spec"] == yaml.safe_load((CHART / "prometheus/alerts.yml").read_text())
    dashboard = (await release.cluster.call("GET", "configmaps/aginfer-dashboard"))["data"]["aginfer.json"]
    assert json.loads(dashboard) == json.loads((CHART / "grafana/dashboard.json").read_text())


async def check_keys_guard_the_gateway(release):
    assert (await release.turn("p")).is_success
    stranger = {"authorization": "Bearer sk-mallory"}
    assert (await release.gateway.post("/v1/chat/completions", json=CHAT, headers=stranger)).status_code == 401
    assert (await release.gateway.get("/workers")).status_code == 401

    async def gives_loads():
        """The daemons read these with no key."""
        request = release.gateway.build_request("GET", "/loads")
        request.headers.pop("authorization", None)
        return (await release.gateway.send(request)).json()["loads"]

    await until(gives_loads, "the gateway has asked a replica for its load")
    (pod,) = (pod for pod in release.kubelet.pods.values() if "gateway" in pod.containers)
    assert await release.kubelet.passes(pod, pod.containers["gateway"]["livenessProbe"])


async def check_new_classes_reach_running_pods(release):
    pod = release.kubelet.engines[0]
    async with DaemonClient(pod.url, headers=release.gateway.headers) as daemon:

        async def has_class(name):
            return (await daemon.post("/v1/chat/completions", json=CHAT)).headers["x-aginfer-class"] == name

        project(pod.folder / "classes", {"classes.toml": classes_for("sk-alice", "not a name")})
        await until(lambda: daemon.metric("classes_reload_failed"), "the bad file is reported")
        health = await daemon.call("GET", "/health")
        assert health["status"] == "degraded" and "line 2" in health["classes_fault"] and await has_class("before")

        await release.upgrade(classes=classes_for("sk-alice", "after"))
        await release.kubelet.update_classes(pod)
        await until(lambda: has_class("after"), "the new class is in force")
        assert (await daemon.call("GET", "/health"))["status"] == "ok"
        assert not await daemon.metric("classes_reload_failed")
    assert not pod.is_deleted and len((await release.cluster.call("GET", "replicasets"))["items"]) == 2


async def check_a_drained_node_fails_no_request(release):
    async def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        return await release.cluster.ask("POST", f"pods/{pod.name}/eviction", eviction)

    async def allows_one():
        return (await release.cluster.call("GET", "poddisruptionbudgets/aginfer"))["status"]["disruptionsAllowed"]

    await until(allows_one, "the budget has seen both replicas")
    # The replacement starts once the evicted pod has given up its GPU.
    release.kubelet.most_engines = 2
    async with release.under_load() as statuses:
        await until(lambda: len(statuses) > 24, "the agents are at work")
        second, first = sorted(release.kubelet.engines, key=lambda pod: len(pod.engine.requests))
        assert (await evict(first)).is_success
        refusal = await evict(second)
        assert refusal.status_code == 429 and "disruption budget" in refusal.text
        await until(lambda: first not in release.kubelet.engines, "the pod has stopped", 120)
        await release.routes_to(2)


@contextlib.asynccontextmanager
async def metrics_api(release, load):
    """Stands in for prometheus-adapter. `load` is what it says of each replica."""
    group, port = "custom.metrics.k8s.io", free_port()
    version = f"{group}/v1beta2"

    async def kinds(_):
        kind = {"name": "pods/aginfer_load", "namespaced": True, "kind": "MetricValueList", "verbs": ["get"]}
        return web.json_response({"kind": "APIResourceList", "groupVersion": version, "resources": [kind]})

    async def values(_):
        pods = ({"kind": "Pod", "namespace": NAMESPACE, "name": pod.name} for pod in release.kubelet.engines)
        items = [{"describedObject": pod, "metric": {"name": "aginfer_load"}, "value": str(load)} for pod in pods]
        return web.json_response({"kind": "MetricValueList", "apiVersion": version, "items": items})

    app = web.Application()
    app.router.add_get(f"/apis/{version}", kinds)
    app.router.add_get(f"/apis/{version}/namespaces/{NAMESPACE}/pods/*/aginfer_load", values)
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=self_signed()[0]).start()
        alias = {"type": "ExternalName", "externalName": "localhost"}
        await release.cluster.call("POST", "services", {"metadata": {"name": "metrics"}, "spec": alias})
        spec = {"group": group, "version": "v1beta2", "groupPriorityMinimum": 1, "versionPriority": 1}
        spec |= {"service": {"namespace": NAMESPACE, "name": "metrics", "port": port}, "insecureSkipTLSVerify": True}
        await release.cluster.call("POST", "apiservices", {"metadata": {"name": f"v1beta2.{group}"}, "spec": spec})
        yield
    finally:
        await runner.cleanup()


async def check_load_adds_replicas_that_an_upgrade_keeps(release):
    async with DaemonClient(release.kubelet.engines[0].url) as daemon:
        assert "\naginfer_load " in (await daemon.get("/metrics")).text
    async with metrics_api(release, load=1.4):
        await release.upgrade(autoscaling=ON | {"minReplicas": 1})
        assert await release.replicas() >= 2

        async def has_four():
            return await release.replicas() == 4

        # Twice the target, on two replicas. The new ones stay pending, and ask for no more.
        await until(has_four, "the autoscaler has acted", 120)
        await release.upgrade(service={"annotations": {"changed": "yes"}})
        assert await has_four()


async def stage_a_real_control_plane_runs_it():
    async with installed(monitoring=ON) as release:
        await check_monitoring_has_the_repositorys_files(release)
        await check_keys_guard_the_gateway(release)
        await check_new_classes_reach_running_pods(release)
        await check_a_drained_node_fails_no_request(release)
        await check_load_adds_replicas_that_an_upgrade_keeps(release)
        for presets, values in ((["eight-gpus"], EVERYTHING), (["one-gpu", "lone"], None)):
            flags = [f"--values={CHART}/values/{name}.yaml" for name in presets]
            await release.helm("install", presets[-1], CHART, "--create-namespace", "-n=other", *flags, values=values)


async def stage_a_trainer_changes_the_weights_while_requests_wait():
    only_when_slow()
    flags = ["--max-total-tokens=4096", "--served-model-name=default"]
    engine = {"replicas": 1, "model": str(random_model()), "flags": ["--device=cpu"], "sglangFlags": flags}
    async with installed(engine=engine, trainer=ON) as release:
        (pod,) = release.kubelet.engines
        admin, client = ({"authorization": f"Bearer {SECRET[key]}"} for key in ("admin-api-key", "engine-api-key"))
        async with Client(pod.engine_url, headers=admin) as trainer, DaemonClient(pod.url, SECRET["token"]) as daemon:
            assert (await release.turn("rollout")).is_success
            assert (await trainer.post("/pause_generation", json={}, headers=client)).status_code == 401
            assert (await trainer.post("/v1/chat/completions", json=CHAT)).status_code == 401

            await daemon.call("POST", "/aginfer/abort_held")
            await trainer.call("POST", "/pause_generation", {"mode": "retract"})
            await until(daemon.is_unready, "the daemon has seen the pause")
            waiting = asyncio.create_task(release.turn("rollout"))
            # Longer than the probes, the gateway's checks and its retries take to give a replica up.
            await asyncio.wait([waiting], timeout=12)
            assert not waiting.done(), waiting.result().text
            assert await release.kubelet.passes(pod, pod.containers["engine"]["livenessProbe"])
            await trainer.call("POST", "/update_weights_from_disk", {"model_path": str(random_model(seed=1))})
            await trainer.call("POST", "/continue_generation", {})
            assert (await waiting).is_success and (await release.turn("rollout")).is_success


async def stage_a_rolling_update_fails_no_request():
    only_when_slow()
    async with installed() as release, release.under_load() as statuses:
        release.kubelet.most_engines, old = 2, set(release.kubelet.engines)
        await release.upgrade(daemon={"flags": ["--target-wait-s=30"]})
        await until(lambda: not old & set(release.kubelet.engines), "both pods are replaced", 180)
        await release.routes_to(2)
    return f"{len(statuses)} requests"


if __name__ == "__main__":
    main(globals())
