"""The Helm chart: what it renders, and what a real control plane and the real gateway make of that."""

import asyncio
import contextlib
import hashlib
import json
import subprocess
import tomllib

import httpx
import kubernetes_validate
import yaml
from aiohttp import web

from aginfer.cli.doctor.memory import check_memory
from aginfer.cli.doctor.system import check_shared_memory
from aginfer.protocol import SGLANG_VERSION
from harness.clients import Client
from harness.cluster import CHART, NAMESPACE, ROOT, containers, helm, kubeconfig, program, render, run_cluster
from harness.commands import parse
from harness.config_maps import project
from harness.daemons import DaemonClient
from harness.fake_engine import CHAT
from harness.kubelet import run_kubelet
from harness.models import random_model
from harness.processes import free_port
from harness.stages import main, only_when_slow, until
from harness.tls import self_signed

H200_POOL_GB, PROCESSES_BYTES = 120, 16 << 30
"""For each card."""
ON = {"enabled": True}
EVERYTHING = {"monitoring": ON, "autoscaling": ON, "trainer": ON, "secret": {"hasEngineApiKey": True}}
SECRET = {"token": "the:token", "engine-api-key": "sk-engine", "admin-api-key": "sk-admin"}
ENGINES, GATEWAY = ("Deployment", "aginfer"), ("Deployment", "aginfer-gateway")


def labels_of(deployment):
    return deployment["spec"]["template"]["metadata"]["labels"]


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


def classes_for(key, name):
    return f'[[class]]\nname = "{name}"\nkeys = ["{hashlib.sha256(key.encode()).hexdigest()}"]\n'


async def stage_the_lone_manifest_is_what_the_chart_renders():
    program("helm")
    command = ROOT / "scripts/render-manifest", "--kubeconfig", kubeconfig()
    rendered = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (CHART / "kubernetes/deployment.yaml").read_text() == rendered, "run scripts/render-manifest"
    # A selector cannot change, and the manifest is applied over that of earlier releases.
    *_, service, deployment = yaml.safe_load_all(rendered)
    assert deployment["spec"]["selector"] == {"matchLabels": {"app.kubernetes.io/name": "aginfer"}}
    assert service["spec"]["selector"].items() <= labels_of(deployment).items()


async def stage_the_chart_and_the_images_are_of_this_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert f"SGLANG_IMAGE=lmsysorg/sglang:v{SGLANG_VERSION}\n" in (CHART / "Dockerfile").read_text()


async def stage_it_fits_the_oldest_kubernetes_and_the_commands():
    assert helm("lint", "--strict", CHART).returncode == 0
    for objects in (render("one-gpu", "lone"), render("eight-gpus", **EVERYTHING)):
        for document in objects.values():
            if "coreos" not in document["apiVersion"]:
                kubernetes_validate.validate(document, "1.29", strict=True)
        daemon, engine = containers(objects[ENGINES]).values()
        assert daemon["restartPolicy"] == "Always"
        settings, (disk_dir,) = parse(daemon["args"]), parse(engine["args"])["disk_dir"]
        for container, path in ((daemon, settings["dump_dir"]), (daemon, settings["classes"]), (engine, disk_dir)):
            assert any(path.is_relative_to(mount["mountPath"]) for mount in container["volumeMounts"])
        assert objects[ENGINES]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > settings["drain_s"] + 30


async def stage_each_set_of_values_fits_its_cards():
    def size_bytes(quantity):
        return int(quantity[:-2]) << {"Mi": 20, "Gi": 30}[quantity[-2:]]

    for preset, cards in (("one-gpu", 1), ("eight-gpus", 8)):
        deployment = render(preset)[ENGINES]
        pod, (daemon, engine) = deployment["spec"]["template"]["spec"], containers(deployment).values()
        assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H200"}
        options, limits = parse(engine["args"]), engine["resources"]["limits"]
        flags = dict(flag.split("=") for flag in options["sglang_flags"])
        assert limits["nvidia.com/gpu"] == int(flags.get("--tp-size", 1)) == cards

        volumes = {each["name"]: size_bytes(each["emptyDir"]["sizeLimit"]) for each in pod["volumes"][1:]}
        free_bytes = size_bytes(limits["memory"]) - volumes["shm"] - cards * PROCESSES_BYTES
        assert (dram_gb := float(flags["--hicache-size"])) > H200_POOL_GB
        assert check_memory(options["sglang_flags"], free_bytes).level == "ok"
        assert check_shared_memory(volumes.pop("shm")).level == "ok"
        assert 2 * cards * (H200_POOL_GB + dram_gb) <= options["disk_gb"] < volumes["kv"] / 1e9
        requested = sum(size_bytes(each["resources"]["requests"]["ephemeral-storage"]) for each in (daemon, engine))
        assert requested > sum(volumes.values())


async def stage_bad_values_are_refused_with_their_cause():
    for values, cause in (
        ({"engine": {"replica": 3}}, "replica"),
        ({"engine": {"flags": "--disk-gb=1"}}, "flags"),
        ({"engine": {"volumes": {"models": {"emptyDir": {}}}}}, "mountPath"),
        ({"autoscaling": {"targetLoad": 70}}, "targetLoad"),
        ({"networkPolicy": {"clients": [{"matchLabels": {}}]}}, "matchLabels"),
        ({"gateway": {"enabled": False}}, "Several replicas need the gateway"),
        ({"classes": "examples/classes.toml"}, "--set-file"),
        ({"classes": ""}, "at least one [[class]]"),
    ):
        done = helm("template", "aginfer", CHART, values=values)
        assert done.returncode and cause in done.stderr, values


async def stage_a_users_text_stays_text():
    text, flag = '[[class]]\r\nname = "a"  # {{ .Values }} é: ---\r\n', "--chat-template={\"a\": [1]} # 'b'"
    claim = {"emptyDir": None, "persistentVolumeClaim": {"claimName": "models"}}
    engine = {"sglangFlags": [flag, "--port", 1], "model": "a: b", "volumes": {"cache": claim}}
    objects = render(release="team", classes="\ufeff" + text, engine=engine, images={"registry": "example.com/a/"})
    assert objects["ConfigMap", "team-aginfer-classes"]["data"] == {"classes.toml": text}
    deployment = objects["Deployment", "team-aginfer"]
    container = containers(deployment)["engine"]
    options = parse(container["args"])
    assert (options["model"], options["sglang_flags"]) == ("a: b", (flag, "--port", "1"))
    assert container["image"].startswith("example.com/a/aginfer-engine:")
    volumes = deployment["spec"]["template"]["spec"]["volumes"]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}} in volumes


async def stage_the_gateway_places_by_prompts_only_while_there_are_no_tenants():
    plain = '[[class]]\nname = "a"\n'
    for text, has_tenants in (
        (plain, False),
        (plain + classes_for("k", "b"), True),
        (f'key_header = "h"\n{plain}', True),
    ):
        flags = containers(render(classes=text)["Deployment", "aginfer-gateway"])["gateway"]["args"]
        policies = [flag for flag in flags if flag.startswith("--policy")]
        assert policies == ["--policy=least_load" if has_tenants else "--policy=cache_aware"], text


async def stage_each_caller_reaches_only_its_ports():
    def open_ports(objects):
        """By caller, as a network plugin would read the policies."""
        pods = {name: labels_of(each) for (kind, name), each in objects.items() if kind == "Deployment"}
        callers = {name: (NAMESPACE, labels) for name, labels in pods.items()}
        callers |= {"client": (NAMESPACE, {}), "prometheus": ("monitoring", {}), "stranger": ("other", {})}
        callers["trainer"] = NAMESPACE, {"app.kubernetes.io/component": "trainer"}
        policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
        assert all(any(selects(each["podSelector"], labels) for each in policies) for labels in pods.values())

        def admits(peer, namespace, labels):
            spaces = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}})
            is_in_space = selects(spaces, {"kubernetes.io/metadata.name": namespace})
            return is_in_space and selects(peer.get("podSelector", {}), labels)

        found = {}
        for rule in (rule for policy in policies for rule in policy["ingress"] or ()):
            for name, caller in callers.items():
                if not rule.get("from") or any(admits(peer, *caller) for peer in rule["from"]):
                    found.setdefault(name, set()).update(each["port"] for each in rule["ports"])
        return found

    own = {"aginfer": {8200}, "aginfer-gateway": {8300}}
    usual = own | {"aginfer-gateway": {8200, 8300}, "client": {8200}, "prometheus": {8300, 29000}}
    default, training = render(), render(trainer=ON)
    assert open_ports(default) == usual | {"trainer": {8200}}
    assert open_ports(training) == usual | {"trainer": {8200, 8300, 30000}}
    assert open_ports(render(networkPolicy={"clients": [], "prometheus": []})) == own
    hosts = [parse(containers(each[ENGINES])["engine"]["args"])["host"] for each in (default, training)]
    assert hosts == ["127.0.0.1", "0.0.0.0"]

    for service, target in (("aginfer", GATEWAY), ("aginfer-engines", ENGINES)):
        selector = {"matchLabels": training["Service", service]["spec"]["selector"]}
        assert [each for each in (ENGINES, GATEWAY) if selects(selector, labels_of(training[each]))] == [target]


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

            async def is_unready():
                return (await daemon.get("/ready")).status_code == 503

            await until(is_unready, "the daemon has seen the pause")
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
