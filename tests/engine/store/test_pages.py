"""The page store on a real folder: reads, writes and eviction."""

import contextlib
import ctypes
import errno
import os
import threading
from types import SimpleNamespace

import pytest

from aginfer_sglang.store import store as store_module
from aginfer_sglang.store.store import Page
from store_world import FILE_BYTES, KINDS, failing, files, stored_pages


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_read_gives_what_was_written(start, monkeypatch, is_direct):
    def buffered_only(path, flags, *args, stock=os.open):
        return failing(errno.EINVAL)() if flags & os.O_DIRECT else stock(path, flags, *args)

    if not is_direct:
        monkeypatch.setattr(os, "open", buffered_only)
    rank = start()
    assert rank.write("abc") == [True] * 3
    assert rank.read("caxb") == [True, True, False, True] and rank.kept("caxb") == list("cab")
    assert rank.read([]) == rank.write([]) == [] and rank.store.fault is None


def test_a_key_of_any_length_is_written(start):
    rank, keys = start(), ["/models/" + "模型" * 300]
    assert rank.write(keys) == rank.read(keys) == [True]


def test_written_bytes_count_only_what_reached_the_disk(start):
    rank = start(2)
    rank.fill(["a", "b", "b", Page("theirs", KINDS[1]), "c"])
    assert (rank.store.written_bytes, rank.store.used_bytes) == (3 * FILE_BYTES, 2 * FILE_BYTES)


def test_ranks_divide_the_hosts_wear_and_a_refused_write_is_no_fault(start, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(store_module, "time", clock)
    rank = start(cap_pages=100, ranks=2, wear=2 * FILE_BYTES * 86_400 / 20)
    assert sum(rank.write(range(10))) == 3, "a page each 20 s, with a minute's worth to start"
    assert rank.store.fault is None and rank.store.allowance_bytes == pytest.approx(0, abs=1)
    clock.monotonic = lambda: 45.0
    assert sum(rank.write(range(10, 20))) == 2
    clock.monotonic = lambda: 86_400.0
    assert sum(rank.write(range(20, 220))) == 180, "an idle day saves up an hour's worth"


def test_a_full_store_writes_over_its_oldest_file(start, folder):
    rank = start()
    rank.fill(range(10))
    inodes = {path.stat().st_ino for path in files(folder)}
    with min(files(folder)).open() as _keeps_its_inode_from_being_given_out_again:
        rank.fill(range(10, 30))
        for start in range(30, 100, 10):
            assert all(rank.write(range(start, start + 10))), "side by side too"
    assert {path.stat().st_ino for path in files(folder)} == inodes
    assert rank.read(range(100)) == [False] * 90 + [True] * 10


def test_a_page_that_is_read_or_written_again_goes_last(start):
    rank = start(4)
    rank.fill("abcd")
    rank.read("a")
    rank.fill("bef")
    assert rank.kept("abcdef") == list("abef")


def test_a_full_store_writes_over_the_files_of_erased_pages(start, folder):
    rank = start(4)
    rank.fill("abcd")
    inodes = {path.stat().st_ino for path in files(folder)}
    with contextlib.ExitStack() as keeps_inodes_from_being_given_out_again:
        for path in files(folder):
            keeps_inodes_from_being_given_out_again.enter_context(path.open())
        rank.store.erase(rank.pages("cd"))
        assert rank.kept("abcd") == list("ab")
        rank.fill("ef")
    assert rank.kept("abcdef") == list("abef") and {path.stat().st_ino for path in files(folder)} == inodes


def test_a_batch_does_not_lose_one_of_its_pages_to_make_room_for_another(start):
    rank, keys = start(6), list(range(6))
    rank.fill(keys)
    for new in range(6, 100):
        oldest = keys[0]
        assert all(rank.write([new, oldest])) and rank.kept([new, oldest]) == [new, oldest]
        keys = rank.kept([*keys[1:], new, oldest])


def test_a_page_that_is_on_its_way_out_is_written_anew(start, monkeypatch):
    """One thread has picked the file to write over and not yet moved it, when another is given its page to write."""
    (rank := start(2)).fill("ab")
    is_picked, is_found = threading.Event(), threading.Event()

    def remove(victims, draft, stock=rank.store._lru._remove):
        if not is_picked.is_set():
            is_picked.set()
            # Time for the other thread to go wrong.
            is_found.wait(0.2)
        stock(victims, draft)

    def write(page, *args, stock=rank.store._write):
        if page.key != "a":
            return stock(page, *args)
        is_written = is_picked.wait(30) and stock(page, *args)
        is_found.set()
        return is_written

    monkeypatch.setattr(rank.store._lru, "_remove", remove)
    monkeypatch.setattr(rank.store, "_write", write)
    assert rank.write("ca") == [True, True] and rank.read("abc") == [True, False, True]


def test_erased_pages_give_up_their_room_and_can_be_written_again(start, folder):
    rank = start()
    rank.fill("abc")
    rank.store.erase(rank.pages("abx"))
    rank.fill("a")
    assert rank.kept("abc") == list("ac") and rank.store.used_bytes == 2 * FILE_BYTES
    rank.store.clear()
    rank.fill("d")
    assert rank.kept("abcd") == ["d"] and stored_pages(folder) == 1


def test_a_page_larger_than_the_share_is_refused_and_evicts_nothing(start):
    rank, buffer = start(3), ctypes.create_string_buffer(3 * FILE_BYTES)
    rank.fill("ab")
    assert rank.store.write(rank.pages("c"), [[(ctypes.addressof(buffer), len(buffer))]]) == [False]
    assert rank.kept("abc") == list("ab")
