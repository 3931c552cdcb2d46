"""What a kubelet would do with the chart's pods, done with processes on loopback.

The daemon and the gateway are real, and run with their containers' arguments, variables, probes and hooks. The engine
is the stand-in, unless its arguments ask for the CPU. Each pod has an address of its own in 127.0.0.0/8.
"""

import asyncio
import base64
import contextlib
import functools
import itertools
import os
import re
from datetime import UTC, datetime

import httpx

from aginfer.cli.launch.host import search_path
from harness.cluster import CHART, NAMESPACE, containers
from harness.config_maps import project
from harness.engines import SITE
from harness.fake_engine import fake_engine
from harness.gateway import SMG
from harness.processes import AGINFER, NO_TOKEN, Process, free_port, scratch
from harness.stages import until

GATEWAY_ADDRESS = "127.0.0.1"
_SERVICE = re.compile(rf"http://[\w-]+\.{NAMESPACE}\.svc:\d+")


def variables(container, secret):
    """`secret` is the data of the chart's Secret."""
    found = dict(NO_TOKEN)
    for variable in container["env"]:
        if "value" in variable:
            found[variable["name"]] = variable["value"]
        elif (source := variable["valueFrom"]["secretKeyRef"])["key"] in secret or not source.get("optional"):
            found[variable["name"]] = secret[source["key"]]
    return found


async def _slowly(generate, request):
    """So that a pod has replies in flight when it stops."""
    await asyncio.sleep(0.2)
    return await generate(request)


class Pod:
    """Maps a pod's addresses, ports and folders to this host's."""

    def __init__(self, manifest, address, ports, secret):
        self.name, self.containers = manifest["metadata"]["name"], containers(manifest)
        self.spec, self.address, self._ports, self._secret = manifest["spec"], address, ports, secret
        self.folder, self.engine_url = scratch(), None
        self.url = f"http://{address}:{ports[8200 if 'gateway' in self.containers else 8300]}"
        self.is_deleted = False

    def local(self, text):
        text = text.replace("http://127.0.0.1:30000", self.engine_url or "").replace("http://127.0.0.1:8300", self.url)
        text = _SERVICE.sub(f"http://{GATEWAY_ADDRESS}:{self._ports[8200]}", text).replace("0.0.0.0", self.address)
        text = re.sub(r"(?<=port=)\d+$", lambda port: str(self._ports[int(port[0])]), text)
        return re.sub(r"(?:^|(?<==))(?=/(?:classes|dumps|state)\b)", str(self.folder), text)

    def run(self, name, command, env=None):
        own = {key: self.local(value) for key, value in variables(self.containers[name], self._secret).items()}
        path = os.pathsep.join([str(CHART / "gateway"), search_path()])
        words = (re.sub(r"\$\((\w+)\)", lambda name: own.get(name[1], name[0]), word) for word in command)
        return Process([*map(self.local, words)], own | {"PATH": path, "no_proxy": "*"} | (env or {}))

    @contextlib.asynccontextmanager
    async def run_engine(self):
        arguments = self.containers["engine"]["args"]
        if "--device=cpu" in arguments:
            self.engine_url = f"http://{self.address}:{self._ports[30000]}"
            with self.run("engine", [*AGINFER, *arguments], SITE) as process:
                yield process
        else:
            async with fake_engine() as engine:
                self.engine_url, engine.generate = engine.url, functools.partial(_slowly, engine.generate)
                yield engine


class Kubelet:
    def __init__(self, cluster, client, tasks):
        self._cluster, self._client, self._tasks = cluster, client, tasks
        self._ports = {port: free_port() for port in (8200, 8300, 29000, 30000)}
        self._addresses = (f"127.0.0.{number}" for number in itertools.count(2))
        self.pods = {}
        self.is_on = True
        self.most_engines = float("inf")
        """The room for engines. Further pods stay pending."""
        self.gateway_url = f"http://{GATEWAY_ADDRESS}:{self._ports[8200]}"

    @property
    def engines(self):
        return [pod for pod in self.pods.values() if "engine" in pod.containers]

    async def watch(self):
        while self.is_on:
            for manifest in (await self._cluster.call("GET", "pods"))["items"]:
                if "deletionTimestamp" in manifest["metadata"]:
                    if pod := self.pods.get(manifest["metadata"]["name"]):
                        pod.is_deleted = True
                elif "nodeName" not in manifest["spec"]:
                    await self._admit(manifest)
            await asyncio.sleep(0.3)

    async def _admit(self, manifest):
        is_gateway = "gateway" in containers(manifest)
        if not is_gateway and len(self.engines) >= self.most_engines:
            return
        name = manifest["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        if not (await self._cluster.ask("POST", f"pods/{name}/binding", binding)).is_success:
            return
        data = (await self._cluster.ask("GET", "secrets/aginfer")).json().get("data", {})
        secret = {key: base64.b64decode(value).decode() for key, value in data.items()}
        address = GATEWAY_ADDRESS if is_gateway else next(self._addresses)
        self.pods[name] = pod = Pod(manifest, address, self._ports, secret)
        self._tasks.create_task(self._run_gateway(pod) if is_gateway else self._run_replica(pod))

    async def _run_gateway(self, pod):
        request = {"spec": {"expirationSeconds": 3600}}
        issued = await self._cluster.call("POST", f"serviceaccounts/{pod.spec['serviceAccountName']}/token", request)
        env = {"KUBECONFIG": str(self._cluster.kubeconfig_for(issued["status"]["token"])), "SMG": str(SMG)}
        env |= dict.fromkeys(("HTTPS_PROXY", "https_proxy"), "")
        container = pod.containers["gateway"]
        with pod.run("gateway", container["command"] + container["args"], env) as pod.process:
            await self._probe(pod, container)

    async def _run_replica(self, pod):
        daemon, hook = pod.containers["daemon"], pod.containers["engine"]["lifecycle"]["preStop"]["exec"]["command"]
        for name in ("classes", "dumps", "state"):
            (pod.folder / name).mkdir()
        await self.update_classes(pod)
        async with pod.run_engine() as pod.engine:
            with pod.run("daemon", [*AGINFER, *daemon["args"]]) as pod.process:
                await self._probe(pod, daemon)
                if not pod.is_deleted:
                    return
                with pod.run("engine", hook) as stopping:
                    await until(lambda: not stopping.alive, "the engine's hook ends", 120)
                    assert stopping.popen.returncode == 0
        await self._cluster.call("DELETE", f"pods/{pod.name}", {"gracePeriodSeconds": 0})
        del self.pods[pod.name]

    async def update_classes(self, pod):
        (name,) = (volume["configMap"]["name"] for volume in pod.spec["volumes"] if volume["name"] == "classes")
        project(pod.folder / "classes", (await self._cluster.call("GET", f"configmaps/{name}"))["data"])

    async def passes(self, pod, probe):
        url = pod.url + probe["httpGet"]["path"] if "httpGet" in probe else pod.local(probe["exec"]["command"][-1])
        with contextlib.suppress(httpx.TransportError):
            return (await self._client.get(url)).is_success
        return False

    async def _probe(self, pod, container):
        """Keeps the pod's status true until it is deleted."""
        reported, has_started = None, "engine" not in pod.containers
        while self.is_on and not pod.is_deleted:
            assert pod.process.alive, f"{pod.name} has exited"
            has_started = has_started or await self.passes(pod, pod.containers["engine"]["startupProbe"])
            if reported != (is_ready := has_started and await self.passes(pod, container["readinessProbe"])):
                now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
                ready = {"type": "Ready", "status": str(reported := is_ready), "lastTransitionTime": now}
                status = {"phase": "Running", "podIP": pod.address, "conditions": [ready]}
                await self._cluster.call("PATCH", f"pods/{pod.name}/status", {"status": status})
            await asyncio.sleep(0.3)


@contextlib.asynccontextmanager
async def run_kubelet(cluster):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client, asyncio.TaskGroup() as tasks:
        kubelet = Kubelet(cluster, client, tasks)
        tasks.create_task(kubelet.watch())
        yield kubelet
        kubelet.is_on = False
