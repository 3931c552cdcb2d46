"""The page store's cap, and who owns what."""

import contextlib
import fcntl
import os

import pytest

from aginfer_sglang.store import lru as lru_module
from aginfer_sglang.store import store as store_module
from aginfer_sglang.store.folder import Folder, owner_id
from aginfer_sglang.store.store import Page
from store_world import (
    FILE_BYTES,
    KIND,
    KINDS,
    OTHER_MODEL,
    eventually,
    files,
    stored_pages,
)


@pytest.mark.parametrize(("kinds", "replicas"), [(KINDS, 1), ([KIND] * 4, 4)], ids=["8 ranks", "4 replicas"])
def test_the_cap_is_the_hosts_and_a_restart_keeps_every_page(start, folder, kinds, replicas):
    """Each rank has counted the folder before the next one starts."""
    for run in range(2):
        before = files(folder) if run else set()
        ranks = [start(32, kind, len(kinds), index, replicas=replicas) for index, kind in enumerate(kinds)]
        assert files(folder) == before
        eventually(lambda: sum(rank.store.used_bytes for rank in ranks) == len(before) * FILE_BYTES)  # noqa: B023
        for index, rank in enumerate(ranks):
            rank.fill(f"{run} {index} {number}" for number in range(10))
        assert stored_pages(folder) == 32
        for rank in ranks:
            rank.store.close()


def test_a_lowered_cap_holds_from_the_start_and_the_oldest_go(start, folder):
    rank = start()
    for key in range(10):
        before = files(folder)
        rank.fill([key])
        os.utime(*files(folder) - before, (key, key))
    rank.read([0])
    rank.store.close()
    assert start(3).kept(range(10)) == [0, 8, 9] and stored_pages(folder) == 3


def test_a_rank_that_never_writes_keeps_to_its_share_once_the_others_have_had_time_to_start(start, monkeypatch):
    monkeypatch.setattr(lru_module, "_LATE_START_S", 0.05)
    for kind in (KIND, OTHER_MODEL):
        (rank := start(40, kind)).fill(range(10))
        rank.store.close()
    rank = start(20, ranks=2)
    eventually(lambda: rank.store.used_bytes == 10 * FILE_BYTES)
    assert all(rank.read(range(10)))


def test_another_models_pages_and_a_former_releases_are_counted_and_go_first(start, folder):
    for kind in (KIND, OTHER_MODEL):
        (rank := start(10, kind)).fill("ab")
        rank.store.close()
    for name in (
        f"{'a' * 16}-{'b' * 64}_org-model_0_1.bin",
        f".{'c' * 32}.tmp",
        f".{owner_id(KIND, 0)}-{'d' * 32}.tmp",
    ):
        (folder / name).write_bytes(bytes(FILE_BYTES))
    rank = start(7)
    assert rank.store.used_bytes == 7 * FILE_BYTES
    rank.fill("cdefg")
    assert all(rank.read("abcdefg")) and stored_pages(folder) == 7


def test_ranks_divide_another_models_pages_among_them(start, folder):
    (old := start(32, OTHER_MODEL)).fill(range(32))
    old.store.close()
    stale = files(folder)
    for rank in [start(32, kind, 4, index) for index, kind in enumerate(KINDS[:4])]:
        rank.fill(range(8))
        assert stored_pages(folder) <= 32
    assert not stale & files(folder)


def test_files_that_no_store_wrote_are_neither_counted_nor_deleted(start, folder):
    folder.mkdir()
    for name in ("pytorch_model.bin", f"{'b' * 64}_model_0_1.bin", ".notes.tmp", f".{'c' * 48}.tmp"):
        (folder / name).write_bytes(bytes(FILE_BYTES))
    (folder / f"{'a' * 16}-{'1' * 32}.bin").mkdir()
    (folder / f"{'a' * 16}-{'2' * 32}.bin").symlink_to(folder / "pytorch_model.bin")
    theirs, rank = files(folder), start(2)
    rank.fill("abcd")
    assert rank.kept("abcd") == list("cd")
    rank.store.clear()
    rank.await_count()
    assert files(folder) == theirs


@pytest.mark.parametrize("kind", [KIND, OTHER_MODEL], ids=["replica", "another model"])
@pytest.mark.parametrize("comes_back", [False, True], ids=["running", "restarted"])
@pytest.mark.parametrize("action", ["evict", "clear"])
def test_a_live_owners_pages_are_never_deleted(start, monkeypatch, kind, comes_back, action):
    monkeypatch.setattr(store_module, "_UPKEEP_S", 60)
    first, other = start(), start(kind=kind)
    other.fill("ab")
    first.store.close()
    if comes_back:
        other.store.close()
    rank = start(4)
    other = start(kind=kind) if comes_back else other
    rank.store.erase(rank.pages("ab"))
    if action == "clear":
        rank.store.clear()
    rank.fill(range(8))
    assert all(other.read("ab"))


def test_a_rank_that_has_no_id_yet_erases_nothing(start, hold):
    start().fill("a")
    gate = hold("mkdir")
    second = start(is_awaited=False)
    second.store.erase(second.pages("a"))
    assert second.kept("a") == ["a"]
    gate.opened.set()


def test_an_id_is_not_lost_to_a_rank_that_only_asks_whether_it_is_taken(tmp_path, monkeypatch):
    folder = Folder(tmp_path, KIND)
    with (tmp_path / f".{owner_id(KIND, 0)}.lock").open("w") as asking:
        fcntl.flock(asking, fcntl.LOCK_SH)

        def flock(*args, stock=fcntl.flock):
            with contextlib.closing(asking):
                stock(*args)

        monkeypatch.setattr(fcntl, "flock", flock)
        folder.claim()
    folder.release()
    assert folder.owner == owner_id(KIND, 0)


def test_replicas_read_each_others_pages_even_after_a_restart_with_fewer(start):
    first, second = (start(ranks=2, index=index, replicas=2) for index in range(2))
    first.fill("a")
    second.fill("b")
    assert all(first.read("ab") + second.read("ab")) and first.kept("ab") == second.kept("ab") == ["a", "b"]
    first.store.close()
    second.store.close()
    assert all(start().read("ab"))


def test_striped_pages_are_written_once_and_read_by_all(start, folder):
    ranks = [start(40, kind, 4, index) for index, kind in enumerate(KINDS[:4])]
    pages = [Page(str(number), KINDS[number % 4]) for number in range(12)]
    assert all(ranks[0].write(pages)) and ranks[1].kept(pages) == pages[::4]
    assert all(all(rank.write(pages)) for rank in ranks) and all(all(rank.read(pages)) for rank in ranks)
    assert stored_pages(folder) == 12 and {rank.store.written_bytes for rank in ranks} == {3 * FILE_BYTES}
    ranks[0].store.erase(pages)
    assert ranks[0].kept(pages) == [page for page in pages if page.kind != KINDS[0]]
