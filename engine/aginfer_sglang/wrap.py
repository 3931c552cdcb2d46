"""Wrapping of SGLang's functions. Unlike its hook registry, this raises when a target is missing."""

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
