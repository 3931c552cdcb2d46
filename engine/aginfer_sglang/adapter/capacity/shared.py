"""What other code needs to know of a host pool that ranks share. It imports nothing of SGLang's."""

from typing import Any, NamedTuple

from aginfer_sglang.adapter.capacity.slots import on_cpu
from aginfer_sglang.host.order import Access, CopyOrder


class Shared(NamedTuple):
    """What a shared pool carries, as `aginfer_shared`."""

    name: str
    order: CopyOrder

    def access(self, host_pool: Any, slots: Any) -> Access:
        return Access(self.name, on_cpu(slots), host_pool.page_size)


def shared(host_pool: Any) -> Shared | None:
    return getattr(host_pool, "aginfer_shared", None)


def await_written(host_pool: Any, slots: Any) -> None:
    """For code that reads a pool by itself. SGLang's loads and the disk wait already."""
    if pool := shared(host_pool):
        pool.order.await_writes_to(pool.access(host_pool, slots))
