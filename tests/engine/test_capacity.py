"""The capacity seams' paths for a GPU, with stand-ins for the little of CUDA that they call."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sglang")

from sglang.srt.mem_cache.pool_host import base, common  # noqa: E402
from sglang.srt.runtime_context import get_context, get_memory  # noqa: E402

from aginfer_sglang.adapter.capacity import one_copy, slots, transfers  # noqa: E402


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
    pins = one_copy._Pins(torch.device("cuda"))
    pins.add(memory)
    with pytest.raises(MemoryError, match="--mem-fraction-static"):
        pins.add(memory)
    cuda.register.side_effect, cuda.launch.side_effect = RuntimeError("refused"), RuntimeError("the stale error")
    with pytest.raises(RuntimeError, match="refused"):
        pins.add(memory)
    pins.remove_all()
    assert (cuda.launch.call_count, cuda.unregister.call_count) == (1, 2)
