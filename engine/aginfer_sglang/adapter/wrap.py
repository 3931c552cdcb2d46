"""Changes to SGLang's functions and classes. Unlike its hook registry, each raises when its target has gone."""

import functools
from collections.abc import Callable
from typing import Any

Hook = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Hook], None]:
    """Make `owner.name(...)` call the decorated function, with the original as its first argument."""

    def attach(hook: Hook) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return attach


def replace(owner: Any, name: str, value: object) -> None:
    getattr(owner, name)
    setattr(owner, name, value)


class Seams:
    """Wrappers that only some levels get. Their targets are checked as they are declared, before any weights load."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], None]] = []

    def around(self, owner: Any, name: str) -> Callable[[Hook], Hook]:
        getattr(owner, name)

        def declare(hook: Hook) -> Hook:
            self._pending.append(lambda: around(owner, name)(hook))
            return hook

        return declare

    def attach(self) -> None:
        while self._pending:
            self._pending.pop(0)()


def check_overrides(*classes: type) -> None:
    """A method marked `@override` would silently never run if SGLang renamed its own."""
    for subclass in classes:
        ours = [each for each in subclass.__mro__ if each.__module__.startswith("aginfer_sglang.")]
        theirs = [each for each in subclass.__mro__ if each not in ours]
        for name, method in (item for each in ours for item in vars(each).items()):
            if getattr(method, "__override__", False) and not any(name in vars(each) for each in theirs):
                raise AttributeError(f"{theirs[0].__name__} has no method {name!r} to override")
