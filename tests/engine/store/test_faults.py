"""The page store on a disk that fails, fills, stalls or goes."""

import contextlib
import errno
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from store_world import (
    BLANK,
    FILE_BYTES,
    KIND,
    OTHER_MODEL,
    eventually,
    failing,
    files,
    stored_pages,
)

DAMAGE = {
    "flipped": lambda own, _: bytes([own[0] ^ 1]) + own[1:],
    "cut short": lambda own, _: own[:4096],
    "empty": lambda *_: b"",
    "zeroed": lambda own, _: bytes(len(own)),
    "another page": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_replaced(start, folder, damage):
    (rank := start()).fill("a")
    [other] = files(folder)
    rank.fill("b")
    [file] = files(folder) - {other}
    file.write_bytes(DAMAGE[damage](file.read_bytes(), other.read_bytes()))
    assert rank.read("ab") == [True, False] and rank.kept("ab") == ["a"]
    assert rank.write("b") == rank.read("b") == [True] and rank.store.used_bytes == 2 * FILE_BYTES


@pytest.mark.parametrize(("code", "kept"), [(errno.EIO, []), (errno.ENOMEM, ["a"])])
def test_a_page_that_cannot_be_read_is_replaced_if_the_fault_is_its_own(start, monkeypatch, code, kept):
    (rank := start()).fill("a")
    with monkeypatch.context() as patch:
        patch.setattr(os, "readv", failing(code))
        assert rank.read("a") == [False] and rank.kept("a") == kept
    assert rank.write("a") == rank.read("a") == [True]
    rank.await_health()


def test_a_read_only_disk_serves_says_why_it_takes_nothing_and_recovers_unasked(start, folder, monkeypatch):
    (rank := start()).fill("a")
    with monkeypatch.context() as patch:
        for name in ("writev", "utime"):
            patch.setattr(os, name, failing(errno.EROFS))
        assert rank.write("b") == [False] and rank.store.fault == os.strerror(errno.EROFS)
        assert rank.read("a") == [True]
    rank.await_health()
    assert stored_pages(folder) == 1 and rank.store.used_bytes == FILE_BYTES


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, None], ids=["ENOSPC", "EDQUOT", "short write"])
def test_old_pages_make_room_when_the_file_system_fills_before_the_cap(start, folder, monkeypatch, code):
    def writev(file, buffers, stock=os.writev):
        if stored_pages(folder) < 4:
            return stock(file, buffers)
        return failing(code)() if code else 0

    monkeypatch.setattr(os, "writev", writev)
    for kind in (KIND, KIND, OTHER_MODEL):
        (rank := start(100, kind)).fill(range(8))
        assert rank.kept(range(8)) == [4, 5, 6, 7] and rank.store.fault is None
        rank.store.close()


def test_a_full_file_system_on_which_deleting_frees_nothing_keeps_most_pages(start, monkeypatch):
    (rank := start(100)).fill(range(20))
    # Each probe would delete one more.
    monkeypatch.setattr(rank.store, "_probe", lambda: None)
    monkeypatch.setattr(os, "writev", failing(errno.ENOSPC))
    assert not any(rank.write([key]) == [True] for key in "abcdef")
    assert rank.kept(range(20)) == [*range(4, 20)] and "full" in rank.store.fault


def test_the_tier_is_degraded_until_a_whole_page_fits(start, monkeypatch):
    sizes = []

    def writev(file, buffers, stock=os.writev):
        sizes.append(len(buffers[0]))
        return stock(file, buffers) if sizes[-1] < FILE_BYTES else 0

    rank = start()
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", writev)
        assert rank.write("a") == [False]
        eventually(lambda: len(sizes) > 3)
        assert set(sizes) == {FILE_BYTES} and rank.store.fault
    rank.await_health()


@pytest.mark.parametrize("kind", [KIND, OTHER_MODEL])
def test_the_cap_holds_again_once_the_old_engine_of_a_rolling_restart_has_gone(start, folder, kind):
    (old := start(kind=kind)).fill(range(10))
    (new := start()).fill("abcdefghij")
    old.store.close()
    eventually(lambda: len(files(folder)) == 10)
    assert all(new.read("abcdefghij"))


@pytest.mark.parametrize("kind", [KIND, OTHER_MODEL])
@pytest.mark.parametrize("order", ["abc", "bac", "bca"])
def test_the_cap_holds_again_whichever_engine_outlives_the_others(start, folder, kind, order):
    """As after a rollback. Each starts before any has a page, so no count shows them to one another."""
    engines = {name: start(kind=KIND if name == "a" else kind) for name in order}
    engines["a"].fill(range(10))
    for name in "bc":
        # It counts the folder again once another has gone, and takes no write meanwhile.
        eventually(lambda: not engines[name].store._lru.has_orphans)  # noqa: B023
        engines[name].await_count()
        engines[name].fill([f"{name}{number}" for number in range(10)])
        engines[name].store.close()
        eventually(lambda: len(files(folder)) == 10)
    assert all(engines["a"].read(range(10)))


def test_the_store_stops_growing_where_it_would_take_the_space_to_be_left_free(start, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=(10 - stored_pages(folder)) * FILE_BYTES))
    (rank := start(100, min_free_bytes=7 * FILE_BYTES)).fill(range(8))
    assert rank.kept(range(8)) == [5, 6, 7]


@pytest.mark.parametrize(("kind", "code"), [(KIND, errno.EIO), (OTHER_MODEL, errno.EPERM)])
def test_a_file_that_cannot_be_removed_does_not_stop_all_writes(start, folder, monkeypatch, kind, code):
    (old := start(kind=kind)).fill("a")
    old.store.close()
    [stuck] = files(folder)
    for name in ("replace", "unlink"):

        def remove(path, *args, stock=getattr(os, name), **options):  # noqa: B008
            return failing(code)() if Path(path) == stuck else stock(path, *args, **options)

        monkeypatch.setattr(os, name, remove)
    rank = start(4)
    assert sum(rank.write([key]) == [True] for key in range(20)) >= 10


def test_a_folder_that_is_deleted_is_made_again(start, folder):
    (rank := start(4)).fill("abcd")
    shutil.rmtree(folder.rename(folder.with_name("deleted")))
    assert rank.read("a") == [False]
    eventually(lambda: all(rank.write("e")))
    rank.await_health()
    assert rank.read("e") == [True] and rank.store.used_bytes == FILE_BYTES


def test_a_full_store_whose_files_were_deleted_fills_again(start, folder):
    (rank := start(4)).fill("abcd")
    for path in files(folder):
        path.unlink()
    rank.fill("efgh")
    assert all(rank.read("efgh"))


def test_a_full_store_forgets_no_file_while_its_folder_is_out_of_reach(start, folder, monkeypatch):
    (rank := start(4)).fill("abcd")
    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", failing(errno.EACCES))
        aside = folder.rename(folder.with_name("aside"))
        assert not any(rank.write("efg"))
        eventually(lambda: rank.store.fault)
        aside.rename(folder)
    rank.await_health()
    rank.fill(range(8))
    assert stored_pages(folder) == 4 == rank.store.used_bytes / FILE_BYTES


@pytest.mark.parametrize(("call", "action"), [("readv", "read"), ("writev", "write")])
def test_callers_do_not_wait_out_a_stall_and_the_store_rejoins_by_itself(start, hold, call, action):
    (rank := start()).fill("a")
    gate = hold(call)
    with gate.outlasting(rank.store._readers if action == "read" else rank.store._writers):
        assert getattr(rank, action)("a" if action == "read" else "b") == [False]
    assert rank.store.fault == "the disk does not answer"
    assert rank.read("a") == rank.write("c") == [False] and rank.kept("a") == []
    rank.store.erase(rank.pages("x"))
    gate.opened.set()
    rank.await_health()
    assert rank.write("bc") == [True] * 2 and all(rank.read("abc"))


def test_a_read_that_lands_after_it_was_given_up_leaves_the_callers_memory_alone(start, hold):
    (rank := start()).fill("a")
    gate = hold("readv")
    with gate.outlasting(rank.store._readers):
        assert rank.read("a") == [False] and gate.reached.is_set()
    gate.opened.set()
    rank.await_health()
    assert rank.buffers[0].raw == BLANK


def test_a_write_that_starts_after_it_was_given_up_takes_nothing_from_the_callers_memory(start, hold):
    rank, gate = start(), hold("utime")
    with gate.outlasting(rank.store._writers):
        assert rank.write("a") == [False]
    gate.opened.set()
    rank.await_health()
    assert rank.kept("a") == []


def test_reads_are_served_while_the_folder_is_counted_and_a_clear_is_not_lost(start, folder, hold):
    (old := start()).fill("a")
    old.store.close()
    gate = hold("scandir")
    rank = start(is_awaited=False)
    assert rank.read("a") == [True] and rank.write("b") == [False] and rank.store.fault is None
    rank.store.clear()
    assert rank.kept("a") == []
    gate.opened.set()
    eventually(lambda: not files(folder))


@pytest.mark.parametrize("seed", range(3))
def test_no_history_gives_wrong_bytes_or_ends_over_the_cap(start, folder, monkeypatch, seed):
    script, faults, rate = random.Random(seed), random.Random(seed), [0.0]
    for name in ("readv", "writev", "replace", "utime", "unlink"):

        def flaky(*args, name=name, stock=getattr(os, name), **options):  # noqa: B008
            if faults.random() < rate[0]:
                failing(faults.choice([errno.EIO, errno.ENOSPC, errno.ENOMEM]))()
            return stock(*args, **options)

        monkeypatch.setattr(os, name, flaky)

    def restart():
        kind = script.choice([KIND, KIND, OTHER_MODEL])
        return [start(12, kind, 2, index, replicas=2) for index in range(2)]

    def quieten():
        rate[0] = 0.0
        for rank in ranks:
            rank.await_health()
            rank.fill([f"last {script.random()}"])
        assert stored_pages(folder) <= 12

    ranks, hits = restart(), 0
    for _ in range(6):
        rate[0] = script.choice([0.0, 0.05, 0.2])
        for _ in range(50):
            rank, keys, dice = script.choice(ranks), script.choices(range(20), k=3), script.random()
            if dice < 0.45:
                rank.write(keys)
            elif dice < 0.85:
                hits += sum(rank.read(keys))
            elif dice < 0.95:
                rank.store.erase(rank.pages(keys))
            else:
                with (
                    contextlib.suppress(FileNotFoundError),
                    min(files(folder), default=folder / "x").open("r+b") as file,
                ):
                    file.write(b"damage")
        quieten()
        if script.random() < 0.5:
            for rank in ranks:
                rank.store.close()
            ranks = restart()
    assert hits
