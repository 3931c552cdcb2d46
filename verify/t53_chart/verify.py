"""What the Helm chart renders, and which values it refuses."""

import subprocess
import tomllib

import kubernetes_validate
import yaml

from aginfer.cli.doctor.memory import check_memory
from aginfer.cli.doctor.system import check_shared_memory
from aginfer.protocol import SGLANG_VERSION
from harness.cluster import (
    CHART,
    EVERYTHING,
    NAMESPACE,
    ON,
    ROOT,
    classes_for,
    containers,
    helm,
    kubeconfig,
    program,
    render,
)
from harness.commands import parse
from harness.stages import main

H200_POOL_GB, PROCESSES_BYTES = 120, 16 << 30
"""For each card."""
ENGINES, GATEWAY = ("Deployment", "aginfer"), ("Deployment", "aginfer-gateway")


def labels_of(deployment):
    return deployment["spec"]["template"]["metadata"]["labels"]


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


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


if __name__ == "__main__":
    main(globals())
