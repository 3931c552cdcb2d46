"""The capacity seams' paths for a GPU, with stand-ins for the little of CUDA that they call."""

from bisect import bisect
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sglang")

from sglang.srt.mem_cache import memory_pool  # noqa: E402
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler  # noqa: E402
from sglang.srt.mem_cache.pool_host import base, common  # noqa: E402
from sglang.srt.runtime_context import get_context, get_memory  # noqa: E402

from aginfer_sglang.adapter.capacity import one_copy, slots, transfers  # noqa: E402
from aginfer_sglang.adapter.capacity.pins import Pins, huge_page_bytes  # noqa: E402


def test_slots_are_not_read_back_from_a_gpu_and_sorted_ones_stay_sorted():
    given = torch.tensor([5, 4])
    moved, _ = slots.move_indices(lambda _, host, device: (host.to("meta"), device), None, given, None)
    assert slots.on_cpu(moved) is given
    moved, _ = slots.move_indices(lambda _, host, device: (host.sort()[0], device), None, given, None)
    assert slots.on_cpu(moved).tolist() == [4, 5]


def test_slots_are_reused_alike_in_whatever_order_they_were_freed():
    from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

    reused = []
    for order in ([0, 1, 2], [2, 0, 1]):
        transfers.reuse_slots_in_order(pool := LogicalHostPool(12, 4))
        pages = pool.alloc(12).split(4)
        for page in order:
            pool.free(pages[page])
        reused.append(pool.alloc(8).tolist())
    assert reused[0] == reused[1]


def test_sizes_and_both_budgets_grow_only_while_the_pools_are_built():
    with get_context().override_server_args(hicache_ratio=2.0, hicache_size=10), base.host_memory_budget_scope((5, 7)):
        with one_copy._larger_by(4):
            assert (get_memory().hicache_ratio, get_memory().hicache_size) == (8, 40)
            assert base._host_memory_budget.get() == (28, 28)
        assert (get_memory().hicache_ratio, get_memory().hicache_size) == (2, 10)


def test_registration_that_fails_or_takes_too_much_hbm_is_undone(monkeypatch):
    cuda, memory = mock.Mock(), torch.zeros(8, dtype=torch.uint8)
    cuda.free.side_effect = [(free_bytes, 0) for free_bytes in (100, 100, 80, 80, 70, 70)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", cuda.free)
    monkeypatch.setattr(torch, "ones", cuda.launch)
    monkeypatch.setattr(common, "_cuda_host_register", cuda.register)
    monkeypatch.setattr(common, "_cuda_host_unregister", cuda.unregister)
    pins = Pins(torch.device("cuda"))
    pins.add(memory)
    with pytest.raises(MemoryError, match="--mem-fraction-static"):
        pins.add(memory)
    cuda.register.side_effect, cuda.launch.side_effect = RuntimeError("refused"), RuntimeError("the stale error")
    with pytest.raises(RuntimeError, match="refused"):
        pins.add(memory)
    pins.remove_all()
    assert (cuda.launch.call_count, cuda.unregister.call_count) == (1, 2)


@pytest.mark.parametrize(("mode", "size_bytes"), [("", 1 << 21), ("prefer", 1 << 21), ("off", 0)])
def test_huge_pages_follow_sglangs_variables(monkeypatch, mode, size_bytes):
    monkeypatch.setenv("SGLANG_HUGEPAGE_SIZE", "2MB")
    monkeypatch.setenv("SGLANG_HUGEPAGE_MODE", mode)
    assert huge_page_bytes() == size_bytes


@pytest.mark.parametrize(
    "build",
    [
        lambda **place: memory_pool.MHATokenToKVPool(128, 64, torch.bfloat16, 1, 128, 30, **place),
        lambda **place: memory_pool.MLATokenToKVPool(128, 64, torch.float8_e4m3fn, 512, 64, 61, **place),
    ],
    ids=["heads", "latent"],
)
def test_no_write_spans_two_of_the_pieces_in_which_a_large_pool_is_registered(monkeypatch, build):
    """The pool's memory is never touched. SGLang's own code cuts it up, and says where each page lies."""
    piece_starts, write = [], mock.Mock()
    cuda = mock.Mock(cudaHostRegister=lambda address, *_: piece_starts.append(address) or 0)
    ranks = mock.Mock(map=lambda size_bytes, _: torch.empty(size_bytes, dtype=torch.uint8), agree=lambda _, do: do())
    monkeypatch.setenv("SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB", "1")
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 1))
    monkeypatch.setattr(common, "_mlock_host_buffer", mock.Mock())
    monkeypatch.setattr(one_copy, "Pins", lambda _: Pins(torch.device("cuda")))
    monkeypatch.setattr(one_copy, "CopyOrder", mock.Mock())
    monkeypatch.setattr(assembler, "build_pool_entry", mock.Mock())
    monkeypatch.setattr(transfers, "seams", mock.Mock())
    kv_pool = build(device="cpu", enable_memory_saver=False)
    with (
        get_context().override_server_args(hicache_size=3, hicache_mem_layout="page_first"),
        base.host_memory_budget_scope(10**10),
        one_copy.sharing(ranks, torch.device("cpu"), mock.Mock()),
    ):
        pool = assembler.build_kv_host_pool(kv_pool=kv_pool, page_size=64)
        pool.backup_from_device_all_layer = write
        assembler.build_pool_entry(host_pool=pool, name="kv")

    everything = torch.arange(pool.size)
    pool.backup_from_device_all_layer_physical(kv_pool, everything, -everything, "kernel")
    written = [call.args[1:3] for call in write.call_args_list]
    assert len(written) == len(piece_starts) == 3
    assert torch.cat([there for there, _ in written]).equal(everything)
    for there, here in written:
        first, last = (pool.get_page_buffer_meta(page)[0] for page in (there[:64], there[-64:]))
        assert [bisect(piece_starts, each) for each in first] == [bisect(piece_starts, each) for each in last]
        assert here.equal(-there)
