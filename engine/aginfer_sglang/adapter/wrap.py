"""Changes to SGLang's functions and classes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def around_while(owner: Any, name: str, hook: Hook) -> Iterator[None]:
    original = getattr(owner, name)
    around(owner, name)(hook)
    try:
        yield
    finally:
        setattr(owner, name, original)


def replace(owner: Any, name: str, value: object) -> None:
    getattr(owner, name)
    setattr(owner, name, value)


class Seams:
    """Wrappers that only some levels get."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], None]] = []

    def around(self, owner: Any, name: str) -> Callable[[Hook], Hook]:
        def declare(hook: Hook) -> Hook:
            self._pending.append(lambda: around(owner, name)(hook))
            return hook

        return declare

    def attach(self) -> None:
        while self._pending:
            self._pending.pop(0)()
