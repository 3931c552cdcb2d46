"""Every name of SGLang's that the plugin imports, reads, sets, wraps or overrides, in a list for each set of seams.

They are checked at start-up. One that has gone would otherwise fail at the first eviction, or, if it is overridden or
set, never take effect. A key is a module under `sglang`, and after a colon a class in it, or a function, whose names
are its parameters. `tests/engine/test_names.py` keeps the lists complete.
"""

import dis
import importlib
import inspect
from collections.abc import Iterator
from operator import attrgetter


def check(*lists: dict[str, str]) -> None:
    if lost := [name for names in lists for name in missing(names)]:
        raise AttributeError(f"it lacks {', '.join(lost)}")


def missing(names: dict[str, str]) -> Iterator[str]:
    for place, members in names.items():
        module_name, _, inner_name = place.partition(":")
        try:
            module = importlib.import_module(f"sglang.{module_name}")
            owner = attrgetter(inner_name)(module) if inner_name else module
        except (ImportError, AttributeError):
            yield place
            continue
        absent = {name for name in members.split() if not hasattr(owner, name)}
        if inspect.isfunction(owner):
            absent -= inspect.signature(owner).parameters.keys()
        for base in getattr(owner, "__mro__", ()):
            absent -= _of_instances(base, absent)
        yield from (f"{inner_name or module_name}.{name}" for name in sorted(absent))


def _of_instances(owner: type, wanted: set[str]) -> set[str]:
    """Those that the class declares as fields, or that one of its methods sets."""
    found = set(inspect.get_annotations(owner))
    for method in map(inspect.unwrap, filter(inspect.isfunction, vars(owner).values())):
        if inspect.isfunction(method) and (wanted - found).intersection(method.__code__.co_names):
            found.update(step.argval for step in dis.get_instructions(method) if step.opname == "STORE_ATTR")
    return found
