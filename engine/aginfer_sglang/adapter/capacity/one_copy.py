"""One copy a host."""

from typing import Any


def sharers(host_pool: Any) -> range | None:
    """The attention's tensor-parallel ranks that map this pool's memory, or None if it is this rank's own."""
    return getattr(host_pool, "aginfer_sharers", None)
