import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.gpus import nvidia_smi

ROOT = Path(__file__).parents[1]
HOST = "daemon/aginfer/cli/launch/host.py"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [need for extra in PROJECT["optional-dependencies"].values() for need in extra]


def locked(name):
    text = (ROOT / name).read_text()
    assert "://" not in text, "a lock names no registry"
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in pins if not pin.marker or pin.marker.evaluate()}


@pytest.mark.parametrize(("name", "extras"), [("requirements.lock", []), ("requirements-cpu.lock", EXTRAS)])
def test_a_lock_is_up_to_date(name, extras):
    versions = locked(name)
    for need in map(Requirement, PROJECT["dependencies"] + extras):
        assert versions[canonicalize_name(need.name)] in need.specifier, "run scripts/lock"
    assert locked("requirements.lock").items() <= versions.items()


@pytest.mark.parametrize("name", ["aiohttp", "httptools", "uvicorn", "uvloop"])
def test_a_library_whose_private_parts_are_used_is_held_to_the_tested_series(name):
    (allowed,) = (need.specifier for need in map(Requirement, PROJECT["dependencies"]) if need.name == name)
    tested = Version(metadata.version(name))
    assert str(tested) == locked("requirements.lock")[name]
    assert not list(allowed.filter([f"{tested.major}.{tested.minor + 1}", f"{tested.major}.{tested.minor - 1}.99"]))


def test_the_images_install_nothing_without_the_lock():
    installs = re.findall("pip install.*", (ROOT / "deploy/Dockerfile").read_text())
    assert installs and all("--constraint /requirements.lock" in line for line in installs)


@pytest.mark.parametrize(("gpus", "lock"), [("", "requirements-cpu.lock"), ("GPU 0: NVIDIA H200", "requirements.lock")])
def test_setup_installs_nothing_without_a_lock(tmp_path, gpus, lock):
    for name in ("scripts/setup", "pyproject.toml", "requirements.lock", "requirements-cpu.lock", HOST):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    # A Python that notes what pip is asked, and that `sys.executable` names.
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f"""#!/bin/sh
        [ "$2" != pip ] || exec echo "$@" >> asked
        {{ echo 'import sys; sys.executable = "{python}"'; cat; }} | {sys.executable} -
    """)
    python.chmod(0o755)
    env = os.environ | nvidia_smi(gpus) | {"PYTHON": sys.executable}
    subprocess.run([tmp_path / "scripts/setup"], env=env, check=True)
    first, *rest = re.findall(r"^-m pip install (?:--constraint (\S+))?", (tmp_path / "asked").read_text(), re.M)
    assert first == "requirements-cpu.lock" and set(rest) == {lock}
