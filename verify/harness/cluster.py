"""Helm, and a real Kubernetes control plane on loopback. It has no nodes, so no container runs."""

import contextlib
import functools
import hashlib
import json
import os
import secrets
import shutil
import ssl
import subprocess
import unittest
from pathlib import Path

import httpx
import yaml

from harness.processes import Process, free_port, scratch
from harness.stages import until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy"
NAMESPACE = "serving"
ON = {"enabled": True}
EVERYTHING = {"monitoring": ON, "autoscaling": ON, "trainer": ON, "secret": {"hasEngineApiKey": True}}
_CONTROLLERS = "deployment,replicaset,disruption,serviceaccount,horizontalpodautoscaling"
_GROUPS = {
    "apiservices": "apiregistration.k8s.io/v1",
    "customresourcedefinitions": "apiextensions.k8s.io/v1",
    "deployments": "apps/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "poddisruptionbudgets": "policy/v1",
    "prometheusrules": "monitoring.coreos.com/v1",
    "replicasets": "apps/v1",
}
_NOT_IN_A_NAMESPACE = "apiservices", "customresourcedefinitions", "namespaces"


def classes_for(key, name):
    return f'[[class]]\nname = "{name}"\nkeys = ["{hashlib.sha256(key.encode()).hexdigest()}"]\n'


def program(name):
    path = os.pathsep.join([str(ROOT / "build/kubernetes/bin"), os.environ["PATH"]])
    if not (found := shutil.which(name, path=path)):
        raise unittest.SkipTest(f"{name} is not installed: run scripts/setup-kubernetes")
    return found


def kubeconfig(url="https://127.0.0.1:1", authority=None, token=""):
    """Every program is given one of these, so that none can come upon a real cluster."""
    cluster = {"server": url} | ({"certificate-authority": str(authority)} if authority else {})
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    (path := scratch() / "kubeconfig").touch(0o600)
    path.write_text(json.dumps(config))
    return path


def helm(*arguments, values=None, config=None):
    command = [program("helm"), "--kubeconfig", config or kubeconfig(), "--namespace", NAMESPACE, *arguments]
    command += ["--values", "-"] if values else []
    # Nothing is inherited, since Helm's own variables can name another server.
    env = {"HOME": str(scratch())}
    return subprocess.run(command, input=json.dumps(values), env=env, capture_output=True, text=True, check=False)


def render(*presets, release="aginfer", **values):
    """The chart's objects, by (kind, name). `presets` name files in deploy/values."""
    done = helm(
        "template", release, CHART, *(f"--values={CHART}/values/{name}.yaml" for name in presets), values=values
    )
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout)}


def containers(workload):
    """Those of a pod or a Deployment, by name."""
    spec = workload["spec"].get("template", workload)["spec"]
    return {each["name"]: each for each in spec.get("initContainers", []) + spec["containers"]}


class Cluster(httpx.AsyncClient):
    """A path is given from its resource on, as in `pods/NAME/status`."""

    def __init__(self, url, authority, token):
        trusted, headers = ssl.create_default_context(cafile=authority), {"authorization": f"Bearer {token}"}
        super().__init__(base_url=url, verify=trusted, headers=headers, timeout=60, trust_env=False)
        self.kubeconfig_for = functools.partial(kubeconfig, url, authority)
        self.helm = functools.partial(helm, config=self.kubeconfig_for(token))

    async def ask(self, method, path, body=None, **options):
        resource = path.partition("/")[0]
        group = f"/apis/{_GROUPS[resource]}" if resource in _GROUPS else "/api/v1"
        scope = "" if resource in _NOT_IN_A_NAMESPACE else f"/namespaces/{NAMESPACE}"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return await self.request(
            method, f"{group}{scope}/{path}", json=body, headers={"content-type": kind}, **options
        )

    async def call(self, method, path, body=None, **options):
        reply = await self.ask(method, path, body, **options)
        assert reply.is_success, f"{method} {path}: {reply.text}"
        return reply.json()

    async def lists(self, resource):
        """In the document from which Helm learns the kinds. A new kind gets there a moment after it is accepted."""
        accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
        return f'"{resource}"' in (await self.get("/apis", headers={"accept": accept})).text

    async def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return (await self.get("/readyz")).is_success
        return False


@contextlib.asynccontextmanager
async def run_cluster():
    etcd, server, manager = map(program, ("etcd", "kube-apiserver", "kube-controller-manager"))
    folder, token, port = scratch(), secrets.token_hex(16), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "users").write_text(f"{token},admin,admin,system:masters\n")
    key = folder / "accounts.key"
    subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)

    etcd_flags = f"""--data-dir={folder}/etcd --unsafe-no-fsync --listen-client-urls={store}
        --advertise-client-urls={store} --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
        --initial-cluster=default={peers}"""
    server_flags = f"""--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --endpoint-reconciler-type=none --service-cluster-ip-range=192.0.2.0/24 --cert-dir={folder}
        --authorization-mode=RBAC --token-auth-file={folder}/users --service-account-issuer=own
        --service-account-key-file={key} --service-account-signing-key-file={key}"""
    manager_flags = f"""--controllers={_CONTROLLERS} --leader-elect=false --secure-port=0
        --horizontal-pod-autoscaler-sync-period=1s --flex-volume-plugin-dir={folder}"""
    with Process([etcd, *etcd_flags.split()]), Process([server, *server_flags.split()]):
        # It writes its certificate first, and the key next.
        await until((folder / "apiserver.key").exists, "the API server has made its certificate", 120)
        async with Cluster(f"https://127.0.0.1:{port}", folder / "apiserver.crt", token) as cluster:
            await until(cluster.is_ready, "the API server is ready", 120)
            with Process([manager, f"--kubeconfig={cluster.kubeconfig_for(token)}", *manager_flags.split()]):
                await cluster.call("POST", "namespaces", {"metadata": {"name": NAMESPACE}})
                yield cluster
