import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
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
