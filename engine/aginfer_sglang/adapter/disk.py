"""The page store, in the place of SGLang's `file` storage backend."""

import os
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from sglang.srt.mem_cache.pool_host.base import ranks_per_host
from sglang.srt.mem_cache.storage.file.lru_file_evictor import _parse_size_to_bytes
from sglang.srt.runtime_context import get_parallel
from typing_extensions import override

from aginfer.protocol import WEAR_VARIABLE
from aginfer.rules import DiskPace
from aginfer_sglang.adapter.pool_kinds import of_host_pool
from aginfer_sglang.store.identity import EngineName, digest
from aginfer_sglang.store.lru import Share
from aginfer_sglang.store.page_file import Pieces, file_bytes
from aginfer_sglang.store.store import Page, PageStore

_DEFAULT_CAP = "16G"


def folder_of(config: Any) -> Path:
    given = envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.get() or (config.extra_config or {}).get("file_storage_path")
    return Path(given or "/tmp/hicache")


class Disk(HiCacheStorage):
    requires_rank_local_backup = True
    """Every rank is asked to write. Those of a host divide the pages that they all hold alike, as under MLA."""

    def __init__(self, config: Any, name: EngineName) -> None:
        self._name = name
        self._is_replicated: bool = config.is_rank_replicated
        self._tp_rank: int = config.tp_rank
        self._stripes: int = min(ranks_per_host(), config.tp_size)
        first = self._tp_rank - self._tp_rank % self._stripes
        self._kinds = [digest([name.text, rank]) for rank in range(first, first + self._stripes)]
        self._own_kind = self._kinds[self._tp_rank - first]
        self._share, replicas = _share(config, self._stripes), get_parallel().dp_size
        self._read_pace, self._write_pace = DiskPace(), DiskPace()
        self.store = PageStore(folder_of(config), self._own_kind, self._share, replicas=replicas)
        self.registered_pools: dict[Any, Any] = {}
        self.token_pools: list[Any] = [PoolName.KV]

    @property
    def capacity_tokens(self) -> int:
        return int(self._share.cap_bytes / self._token_bytes)

    @property
    def used_tokens(self) -> int:
        return int(self.store.used_bytes / self._token_bytes)

    @property
    def allowance_tokens(self) -> int | None:
        left_bytes = self.store.allowance_bytes
        return None if left_bytes is None else int(left_bytes / self._token_bytes)

    @property
    def paces_s(self) -> tuple[float, float]:
        """To read a token, and to write one."""
        now = time.monotonic()
        return self._read_pace.token_s(now), self._write_pace.token_s(now)

    def erase(self, keys: list[str]) -> None:
        self.store.erase([page for pool in self.registered_pools for page in self._pages(pool, keys)])

    def offer_up(self, keys: list[str]) -> None:
        self.store.offer_up([page for pool in self.registered_pools for page in self._pages(pool, keys)])

    @override
    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    @override
    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        """A pool that cannot say where a page lies would fail every write, so it is asked once now."""
        try:
            _pieces(host_pool, torch.arange(getattr(host_pool, "storage_page_span", host_pool.page_size)))
        except Exception as error:
            raise ValueError(
                f"aginfer: there can be no disk tier, since SGLang cannot locate a page of its {host_pool_name} pool: "
                f"{error}. Try --hicache-mem-layout page_first."
            ) from None
        self.registered_pools[host_pool_name] = host_pool

    @override
    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    @override
    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return _leading(self.store.has(self._pages(PoolName.KV, keys)))

    @override
    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """The lengths, in pages, at which every pool has what a request needs to resume."""
        keys = keys[: self.batch_exists(keys)]
        lengths, longest = {*range(1, len(keys) + 1)}, {PoolName.KV: len(keys)}
        for transfer in pool_transfers or ():
            found = self.store.has(self._pages(transfer.name, keys))
            tail = max(1, len(transfer.keys or ())) if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES else 0
            fit = (
                {end for end in lengths if all(found[max(0, end - tail) : end])} if tail else range(_leading(found) + 1)
            )
            longest[transfer.name] = max(fit, default=0)
            lengths.intersection_update(fit)
        return PoolTransferResult(max(lengths, default=0), longest, sorted(lengths))

    @override
    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._timed(self._read_pace, self.store.read, keys, host_indices)

    @override
    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._timed(self._write_pace, self.store.write, keys, host_indices)

    @override
    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[Any, list[bool]]:
        return {
            each.name: self.store.read(*self._locate(each.name, each.keys, each.host_indices)) for each in transfers
        }

    @override
    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[Any, list[bool]]:
        return {
            each.name: self.store.write(*self._locate(each.name, each.keys, each.host_indices)) for each in transfers
        }

    @override
    def clear(self) -> bool:
        self.store.clear()
        return True

    @override
    def close(self) -> None:
        self.store.close()

    def _by_tensor(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("pages go straight between the pools and their files")

    get = set = batch_get = batch_set = _by_tensor

    def _timed(self, pace: DiskPace, transfer: Callable[..., list[bool]], keys: list[str], slots: Any) -> list[bool]:
        started_at = time.monotonic()
        results = transfer(*self._locate(PoolName.KV, keys, slots))
        pace.observe(len(slots), sum(results), started_at, time.monotonic())
        return results

    def _locate(self, pool: Any, keys: list[str], slots: Any) -> tuple[list[Page], list[Pieces]]:
        pieces = _pieces(self.registered_pools[pool], slots)
        count = len(pieces) // max(1, len(keys))
        return self._pages(pool, keys), [pieces[index * count : (index + 1) * count] for index in range(len(keys))]

    def _pages(self, pool: Any, keys: list[str]) -> list[Page]:
        prefix, kinds = f"{self._name.text} {pool} ", self._kinds
        if self._is_shared(pool):
            return [Page(prefix + key, kinds[zlib.crc32(key.encode()) % len(kinds)]) for key in keys]
        return [Page(f"{prefix}{self._tp_rank} {key}", self._own_kind) for key in keys]

    def _is_shared(self, pool: Any) -> bool:
        return self._is_replicated and of_host_pool(self.registered_pools[pool]) == "latent"

    @property
    def _token_bytes(self) -> float:
        total = 0.0
        for name in self.token_pools:
            pool = self.registered_pools[name]
            stripes = self._stripes if self._is_shared(name) else 1
            total += file_bytes(pool.size_per_token * pool.page_size) / pool.page_size / stripes
        return total


def _pieces(pool: Any, slots: Any) -> list[tuple[int, int]]:
    """The address and size of each stretch of these pages, in order. Numbers that have scales come as lists of both."""
    pieces: list[tuple[int, int]] = []
    for starts, sizes in zip(*pool.get_page_buffer_meta(slots), strict=True):
        pieces += zip(starts, sizes, strict=True) if isinstance(starts, list) else [(starts, sizes)]
    return pieces


def _share(config: Any, stripes: int) -> Share:
    def size_bytes(name: str, default: object = None) -> int:
        variable = os.environ.get(f"SGLANG_HICACHE_FILE_BACKEND_{name.upper()}")
        return int(_parse_size_to_bytes((config.extra_config or {}).get(name) or variable or default))

    parallel, folder = get_parallel(), folder_of(config).absolute()
    whole_bytes = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).total
    cap_bytes = size_bytes("max_size", _DEFAULT_CAP) or whole_bytes
    index = (parallel.dp_rank or 0) * stripes + config.tp_rank % stripes
    wear_bytes = float(os.environ[WEAR_VARIABLE]) * 1e9 if os.environ.get(WEAR_VARIABLE) else None
    return Share(cap_bytes, parallel.dp_size * stripes, index, size_bytes("min_free_space"), wear_bytes)


def _leading(results: list[bool]) -> int:
    return [*results, False].index(False)
