"""The plugin's page I/O, on SGLang's own file store."""

import ctypes
import mmap
import random
from types import SimpleNamespace

import pytest

storage = pytest.importorskip("sglang.srt.mem_cache.hicache_storage")

from aginfer_sglang.rank.pages import Pages  # noqa: E402

PIECE, SLOTS, CAP_PAGES = 8192, 64, 20
FILE_BYTES = 2 * PIECE + 4096


class Disk:
    """A pool of one-token pages, whose keys and values lie apart."""

    def __init__(self, folder, offset=0):
        self.memory, self.folder, self.pages = mmap.mmap(-1, 2 * SLOTS * PIECE + offset), folder, Pages()
        self.memory[:] = random.Random(0).randbytes(len(self.memory))
        self.offset, self.base = offset, ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) + offset
        ranks = dict.fromkeys(("tp_rank", "pp_rank", "attn_cp_rank"), 0)
        ranks |= dict.fromkeys(("tp_size", "pp_size", "attn_cp_size"), 1)
        flags = dict.fromkeys(("is_mla_model", "enable_storage_metrics", "is_page_first_layout"), False)
        extra = {"file_storage_path": str(folder), "max_size": CAP_PAGES * FILE_BYTES}
        self.store = storage.HiCacheFile(
            storage.HiCacheStorageConfig(**ranks, **flags, model_name="m", extra_config=extra)
        )
        self.controller = SimpleNamespace(storage_backend=self.store, storage_host_pool=self)

    def get_page_buffer_meta(self, slots):
        return [self.base + (half + slot) * PIECE for slot in slots for half in (0, SLOTS)], [PIECE] * 2 * len(slots)

    def content(self, slot):
        starts = (self.offset + (half + slot) * PIECE for half in (0, SLOTS))
        return [self.memory[start : start + PIECE] for start in starts]

    def write(self, slots):
        for slot in slots:
            assert self.pages.write(self.controller, [f"page{slot}"], [slot])

    def has(self, slot):
        return self.pages.read(self.controller, [f"page{slot}"], [SLOTS - 1]) == 1

    def file(self, slot):
        [path] = self.folder.glob(f"*page{slot}_*")
        return path


@pytest.mark.parametrize("offset", [0, 64], ids=["aligned", "unaligned"])
def test_a_read_gives_what_was_written_up_to_the_first_missing_page(tmp_path, offset):
    disk = Disk(tmp_path, offset)
    assert disk.pages.write(disk.controller, ["a", "b", "c"], [0, 1, 2])
    assert disk.pages.read(disk.controller, ["c", "a", "missing", "b"], [10, 11, 12, 13]) == 2
    assert (disk.content(10), disk.content(11)) == (disk.content(2), disk.content(0))


def test_reads_and_writes_are_timed_apart(tmp_path):
    disk = Disk(tmp_path)
    for transfer, known in ((disk.pages.write, [False, True]), (disk.pages.read, [True, True])):
        assert transfer(disk.controller, ["a"] * 16, [0] * 16)
        assert [pace_s > 0 for pace_s in disk.pages.paces_s] == known


def test_a_full_store_writes_over_its_oldest_file(tmp_path):
    disk = Disk(tmp_path)
    disk.write(range(CAP_PAGES))
    inodes = {path.stat().st_ino for path in tmp_path.iterdir()}
    with min(tmp_path.iterdir()).open() as _keeps_its_inode_from_being_given_out_again:
        disk.write(range(CAP_PAGES, 3 * CAP_PAGES))
    assert {path.stat().st_ino for path in tmp_path.iterdir()} == inodes
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= CAP_PAGES * FILE_BYTES
    assert not disk.has(0) and disk.has(50) and disk.content(SLOTS - 1) == disk.content(50)


def test_a_full_store_forgets_no_file_while_its_folder_is_out_of_reach(tmp_path):
    (folder := tmp_path / "store").mkdir()
    disk = Disk(folder)
    disk.write(range(CAP_PAGES))
    aside = folder.rename(tmp_path / "aside")
    assert not disk.pages.write(disk.controller, [f"lost{slot}" for slot in range(10)], list(range(10)))
    aside.rename(folder)
    disk.write(range(CAP_PAGES, 3 * CAP_PAGES))
    assert sum(path.stat().st_size for path in folder.iterdir()) == disk.store._evictor._total_bytes


def test_a_full_store_whose_files_were_deleted_fills_again(tmp_path):
    disk = Disk(tmp_path)
    disk.write(range(CAP_PAGES))
    for path in tmp_path.iterdir():
        path.unlink()
    disk.write(range(CAP_PAGES, 2 * CAP_PAGES))
    assert all(map(disk.has, range(CAP_PAGES + 5, 2 * CAP_PAGES)))


def test_pages_that_are_offered_up_go_before_older_ones(tmp_path):
    disk = Disk(tmp_path)
    disk.write(range(15))
    disk.pages.offer_up(disk.store, [f"page{slot}" for slot in range(5, 15)]).result()
    disk.write(range(15, 25))
    assert all(map(disk.has, range(5))) and not disk.has(14)


def test_another_page_under_the_name_is_a_miss_and_is_erased(tmp_path):
    disk = Disk(tmp_path)
    disk.write(range(2))
    disk.file(1).write_bytes(disk.file(0).read_bytes())
    assert not disk.has(1)
    disk.write([1])
    assert disk.has(1) and disk.content(SLOTS - 1) == disk.content(1)


def test_a_batch_does_not_lose_one_of_its_pages_to_make_room_for_another(tmp_path):
    disk = Disk(tmp_path)
    disk.write(range(CAP_PAGES))
    for number in range(200):
        oldest = next(iter(disk.store._evictor._lru)).removesuffix(disk.store.config_suffix)
        assert disk.pages.write(disk.controller, [f"new{number}", oldest], [0, 1])
        assert disk.store.exists(oldest)
