"""Shared memory and the order of copies, between real processes and with no engine."""

import multiprocessing
import os
import time
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from aginfer_sglang.host import memory, order  # noqa: E402
from aginfer_sglang.host.memory import Sharers, Unshareable, largest_block  # noqa: E402
from aginfer_sglang.host.order import Access, CopyOrder  # noqa: E402

PAGE = 4
CPU = torch.device("cpu")


def _as_rank(scene, rank, count, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=count)
    scene(rank)


@pytest.fixture
def on_ranks(tmp_path):
    context, ranks = multiprocessing.get_context("fork"), []

    def run(scene, count=2):
        ranks.extend(context.Process(target=_as_rank, args=(scene, rank, count, tmp_path)) for rank in range(count))
        for step in ("start", "join"):
            for rank in ranks:
                getattr(rank, step)()
        assert [rank.exitcode for rank in ranks] == [0] * count

    yield run
    for rank in ranks:
        rank.kill()


def all_of(alike=2):
    return Sharers(torch.distributed.group.WORLD, alike)


def pages(*numbers, pool="kv"):
    return [Access(pool, torch.cat([torch.arange(PAGE) + number * PAGE for number in numbers]), PAGE)]


def a_copy_order():
    return CopyOrder(all_of(), CPU, pin=lambda _: None)


@pytest.mark.parametrize(
    ("hosts", "alike", "block"),
    [("aaaaaaaa", 8, 8), ("aaaabbbb", 8, 4), ("aaaabbbb", 2, 2), ("aaaaaabb", 8, 2), ("abab", 4, 1), ("aaab", 2, 1)],
)
def test_a_block_ends_at_a_hosts_edge(hosts, alike, block):
    assert largest_block(hosts, alike) == block


def two_hosts(rank):
    with mock.patch.object(memory, "host_id", lambda: "aabb"[rank]):
        ranks = all_of(4)
    assert ranks.ranks == (range(2) if rank < 2 else range(2, 4))
    shared = ranks.map(10_000)
    assert not shared.any()
    torch.distributed.barrier()
    shared[rank] = 1
    torch.distributed.barrier()
    assert shared.nonzero().flatten().tolist() == list(ranks.ranks)


def test_each_host_has_its_own_copy(on_ranks):
    on_ranks(two_hosts, 4)


def one_rank_fails(rank):
    ranks, map_file = all_of(), memory.mmap.mmap

    def of_its_own(_descriptor, size_bytes):
        return map_file(-1, size_bytes)

    def pin(_memory):
        if rank:
            raise RuntimeError("cudaHostRegister failed")

    faults = {
        "rank 0 could not create": mock.patch.object(os, "memfd_create", side_effect=PermissionError),
        "rank 1 could not map": mock.patch.object(
            memory.mmap, "mmap", mock.Mock(side_effect=OSError) if rank else map_file
        ),
        "could not see the others' writes": mock.patch.object(memory.mmap, "mmap", of_its_own),
    }
    for cause, fault in faults.items():
        with fault, pytest.raises(Unshareable, match=cause):
            ranks.map(100)
    with pytest.raises(Unshareable, match="rank 1 could not map shared memory: it wants"):
        ranks.map(100 + rank * 100_000)
    with pytest.raises(Unshareable, match=r"rank 1 could not register .* cudaHostRegister failed"):
        CopyOrder(ranks, CPU, pin)
    with mock.patch.object(CopyOrder, "_post"), pytest.raises(Unshareable, match="could not see the others' writes"):
        CopyOrder(ranks, CPU, lambda _: None)
    kept = ranks.map(100).fill_(7)
    torch.distributed.barrier()
    ranks.release()
    assert not kept.any(), "the memory is given back, though a tensor still refers to it"


def test_all_ranks_hear_of_one_ranks_failure(on_ranks):
    on_ranks(one_rank_fails)


def waits_of(rank):
    """Rank 0 never ends its copies, and all that would wait are noted."""
    copies, awaited = a_copy_order(), []
    copies._await = lambda copy: awaited.append(copy.number)
    steps = [
        (pages(1, 2), True, []),
        (pages(3), False, []),
        (pages(2, pool="indexer"), False, []),
        (pages(9, 2), False, [1]),
        (pages(3), False, []),
        (pages(3), True, [2, 5]),
        (pages(1), True, [1]),
    ]
    for accesses, is_write, expected in steps:
        copies.begin(accesses, is_write=is_write)
        if rank:
            copies.end()
        assert awaited == expected
        awaited.clear()
    copies.await_writes_to(*pages(3))
    assert awaited == [6]


def test_a_copy_waits_only_for_those_that_it_conflicts_with(on_ranks):
    on_ranks(waits_of)


def many_copies(rank):
    ranks = all_of()
    copies, shared = CopyOrder(ranks, CPU, lambda _: None), ranks.map(8).view(torch.int64)
    for number in range(order._RING + 50):
        copies.begin(pages(0), is_write=True)
        if copies.is_writer:
            time.sleep(0.001 * (number % 7 == 0))
            shared[0] = number
        copies.end()
        copies.begin(pages(0), is_write=False)
        time.sleep(0.001 * (number % 5 == 0) * rank)
        assert shared[0] == number
        copies.end()


def test_every_read_finds_the_latest_write_however_many_there_were(on_ranks):
    on_ranks(many_copies)


def other_slots(rank):
    with pytest.raises(RuntimeError, match="disagree on its slots"):
        a_copy_order().begin(pages(1, 2) if rank else pages(2, 1), is_write=True)


def test_ranks_whose_slots_differ_copy_nothing(on_ranks):
    on_ranks(other_slots)


def the_writer_dies(rank):
    copies = a_copy_order()
    copies.begin(pages(1), is_write=True)
    if copies.is_writer:
        os._exit(0)
    copies.end()
    for wait in (copies.await_all, lambda: copies.begin(pages(1), is_write=False)):
        with pytest.raises(RuntimeError, match="rank 0, which shares this host tier, has died"):
            wait()


def test_a_reader_does_not_wait_for_a_dead_writer(on_ranks):
    on_ranks(the_writer_dies)
