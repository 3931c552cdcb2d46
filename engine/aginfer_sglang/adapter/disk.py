"""The page store, in the place of SGLang's `file` storage backend."""

import logging
import math
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from sglang.srt.mem_cache.pool_host.base import ranks_per_host
from sglang.srt.mem_cache.storage.file.lru_file_evictor import _parse_size_to_bytes
from sglang.srt.runtime_context import get_parallel
from typing_extensions import override

from aginfer.protocol import FURTHER_DISKS_VARIABLE, WEAR_VARIABLE
from aginfer.rules import UNLIMITED, DiskPace
from aginfer_sglang.adapter.capacity.one_copy import sharers
from aginfer_sglang.adapter.pool_kinds import of_host_pool
from aginfer_sglang.store.drives import Drives, file_system_bytes
from aginfer_sglang.store.identity import EngineName, digest
from aginfer_sglang.store.lru import Share
from aginfer_sglang.store.page_file import Pieces, file_bytes
from aginfer_sglang.store.store import Page

_DEFAULT_CAP = "16G"

_log = logging.getLogger(__name__)


def folders_of(config: Any) -> list[Path]:
    given = envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.get() or (config.extra_config or {}).get("file_storage_path")
    further = msgspec.json.decode(os.environ.get(FURTHER_DISKS_VARIABLE) or "[]", type=list[str])
    return list(dict.fromkeys(Path(folder).resolve() for folder in (given or "/tmp/hicache", *further)))


class Disk(HiCacheStorage):
    requires_rank_local_backup = True
    """Every rank is asked to write. Those of a host divide the pages that they all hold alike, as under MLA."""

    def __init__(self, config: Any, name: EngineName) -> None:
        self._name = name
        self._is_replicated: bool = config.is_rank_replicated
        self._tp_rank: int = config.tp_rank
        self._stripes: int = min(ranks_per_host(), config.tp_size)
        first = self._tp_rank - self._tp_rank % self._stripes
        self._host_ranks = range(first, first + self._stripes)
        self._kinds = {rank: digest([name.text, rank]) for rank in self._host_ranks}
        self._own_kind = self._kinds[self._tp_rank]
        self._read_pace, self._write_pace = DiskPace(), DiskPace()
        self.store = Drives(_shares(config, self._stripes), self._own_kind, replicas=get_parallel().dp_size)
        if not os.environ.get(WEAR_VARIABLE):
            _log.info(
                "aginfer: the disk is written at most %.0f GB a day, the size of its file system. "
                "`--disk-write-gb-per-day unlimited` lifts that limit.",
                self.store.host_bytes_per_day / 1e9,
            )
        self.registered_pools: dict[Any, Any] = {}
        self.token_pools: list[Any] = [PoolName.KV]

    @property
    def capacity_tokens(self) -> int:
        return int(self.store.cap_bytes / self.token_bytes)

    @property
    def used_tokens(self) -> int:
        return int(self.store.used_bytes / self.token_bytes)

    @property
    def allowance_tokens(self) -> int | None:
        left_bytes = self.store.allowance_bytes
        return None if left_bytes is None else int(left_bytes / self.token_bytes)

    @property
    def paces_s(self) -> tuple[float, float]:
        """To read a token, and to write one."""
        now = time.monotonic()
        return self._read_pace.token_s(now), self._write_pace.token_s(now)

    def erase(self, keys: list[str]) -> None:
        self.store.erase([page for pool in self.registered_pools for page in self._pages(pool, keys)])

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
        return self._timed(self._read_pace, self._read, keys, host_indices)

    @override
    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._timed(self._write_pace, self._write, keys, host_indices)

    @override
    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[Any, list[bool]]:
        return {each.name: self._read(each.name, each.keys, each.host_indices) for each in transfers}

    @override
    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[Any, list[bool]]:
        return {each.name: self._write(each.name, each.keys, each.host_indices) for each in transfers}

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
        results = transfer(PoolName.KV, keys, slots)
        pace.observe(len(slots), sum(results), started_at, time.monotonic())
        return results

    def _write(self, pool: Any, keys: list[str], slots: Any) -> list[bool]:
        return self.store.write(*self._locate(pool, keys, slots))

    def _read(self, pool: Any, keys: list[str], slots: Any) -> list[bool]:
        """Into memory that ranks share, a page is read by the rank that wrote it, and the others count it as read.

        SGLang waits for every rank's answer and goes by the worst.
        """
        pages, memory = self._locate(pool, keys, slots)
        is_private = sharers(self.registered_pools[pool]) is None
        own = [at for at, page in enumerate(pages) if is_private or page.kind == self._own_kind]
        results = dict(zip(own, self.store.read([pages[at] for at in own], [memory[at] for at in own]), strict=True))
        return [results.get(at, True) for at in range(len(pages))]

    def _locate(self, pool: Any, keys: list[str], slots: Any) -> tuple[list[Page], list[Pieces]]:
        pieces = _pieces(self.registered_pools[pool], slots)
        count = len(pieces) // max(1, len(keys))
        return self._pages(pool, keys), [pieces[index * count : (index + 1) * count] for index in range(len(keys))]

    def _pages(self, pool: Any, keys: list[str]) -> list[Page]:
        """Ranks that hold a page alike give it one name, and one of them keeps its file."""
        ranks, page_format = self._ranks_alike(pool), getattr(self.registered_pools[pool], "storage_format_tag", None)
        prefix = f"{self._name.text} {pool} {page_format} {ranks.start} of {len(ranks)} "
        return [Page(prefix + key, self._kinds[ranks[zlib.crc32(key.encode()) % len(ranks)]]) for key in keys]

    def _ranks_alike(self, pool: Any) -> range:
        """Those of this host whose KV in the pool is the same as this rank's."""
        host_pool = self.registered_pools[pool]
        is_latent = self._is_replicated and of_host_pool(host_pool) == "latent"
        return sharers(host_pool) or (self._host_ranks if is_latent else range(self._tp_rank, self._tp_rank + 1))

    @property
    def token_bytes(self) -> float:
        """What a token takes of this rank's store."""
        total = 0.0
        for name in self.token_pools:
            pool = self.registered_pools[name]
            stripes = len(self._ranks_alike(name))
            total += file_bytes(pool.size_per_token * pool.page_size) / pool.page_size / stripes
        return total


def _pieces(pool: Any, slots: Any) -> list[tuple[int, int]]:
    """The address and size of each stretch of these pages, in order. Numbers that have scales come as lists of both."""
    pieces: list[tuple[int, int]] = []
    for starts, sizes in zip(*pool.get_page_buffer_meta(slots), strict=True):
        pieces += zip(starts, sizes, strict=True) if isinstance(starts, list) else [(starts, sizes)]
    return pieces


def _shares(config: Any, stripes: int) -> dict[Path, Share]:
    """The drives divide the cap and a limit on wear evenly. With no limit given, each has its own size a day."""

    def size_bytes(name: str, default: object = None) -> int:
        variable = os.environ.get(f"SGLANG_HICACHE_FILE_BACKEND_{name.upper()}")
        return int(_parse_size_to_bytes((config.extra_config or {}).get(name) or variable or default))

    parallel, folders = get_parallel(), folders_of(config)
    ranks, index = parallel.dp_size * stripes, (parallel.dp_rank or 0) * stripes + config.tp_rank % stripes
    wholes_bytes, gb_per_day = file_system_bytes(folders), os.environ.get(WEAR_VARIABLE)
    cap_bytes = size_bytes("max_size", _DEFAULT_CAP) // len(folders) or min(wholes_bytes)
    given_bytes = (math.inf if gb_per_day == UNLIMITED else float(gb_per_day) * 1e9) if gb_per_day else None
    return {
        folder: Share(
            cap_bytes,
            ranks,
            index,
            size_bytes("min_free_space"),
            whole_bytes if given_bytes is None else given_bytes / len(folders),
        )
        for folder, whole_bytes in zip(folders, wholes_bytes, strict=True)
    }


def _leading(results: list[bool]) -> int:
    return [*results, False].index(False)
