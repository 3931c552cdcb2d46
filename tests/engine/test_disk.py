"""The disk beside host pools that have no counterpart on a CPU, by SGLang's own methods for locating their pages."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sglang")

from sglang.srt.mem_cache.pool_host import common, dsa, mha_mxfp8  # noqa: E402

from aginfer_sglang.adapter import coded_pool, disk  # noqa: E402
from aginfer_sglang.codec.layout import Layout, Plane  # noqa: E402
from aginfer_sglang.store.identity import EngineName  # noqa: E402

PAGE = 16


@pytest.fixture
def tier(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "ranks_per_host", lambda: 1)
    monkeypatch.setattr(disk, "get_parallel", lambda: SimpleNamespace(dp_size=1, dp_rank=0))
    options = {"file_storage_path": str(tmp_path), "max_size": "10M"}
    tier = disk.Disk(
        SimpleNamespace(is_rank_replicated=False, tp_rank=0, tp_size=1, extra_config=options), EngineName()
    )
    yield tier
    tier.close()


def unbuilt(kind, **fields):
    """Its constructor needs a GPU's pool."""
    return object.__new__(type(kind.__name__, (kind,), fields))


def test_a_page_with_scales_comes_back_whole(tier):
    def noise(*shape):
        return torch.randint(1, 256, shape, dtype=torch.uint8)

    buffers = {
        "kv_buffer": noise(2, 4 * PAGE, 2, 1, 32),
        "k_scale_host": noise(4, 2, 16),
        "v_scale_host": noise(4, 2, 16),
    }
    shape = {"page_size": PAGE, "size": 4 * PAGE, "layer_num": 2, "head_num": 1, "head_dim": 32, "dtype": torch.uint8}
    scales = {"k_sf_page_bytes": 16, "v_sf_page_bytes": 16}
    tier.register_mem_pool_host(
        unbuilt(mha_mxfp8.MHATokenToKVPoolMXFP8Host, layout="page_first", **buffers | shape | scales)
    )
    written = {name: buffer.clone() for name, buffer in buffers.items()}
    keys, slots = list("abcd"), torch.arange(4 * PAGE)
    assert all(tier.batch_set_v1(keys, slots))
    for buffer in buffers.values():
        buffer.zero_()
    assert all(tier.batch_get_v1(keys, slots)) and all(buffers[name].equal(written[name]) for name in buffers)


def test_a_pool_whose_pages_cannot_be_located_is_refused_with_the_cause(tier):
    indexer = unbuilt(dsa.DSAIndexerPoolHost, layout="layer_first", page_size=64, storage_page_span=64)
    with pytest.raises(ValueError, match=r"no disk tier.*indexer pool.*layer_first"):
        tier.register_mem_host_pool_v2(indexer, "indexer")


@pytest.mark.parametrize("huge_page_bytes", [0, 2 << 20, 1 << 30])
def test_a_coded_pool_can_be_registered_on_any_size_of_page(monkeypatch, huge_page_bytes):
    registered = []
    runtime = SimpleNamespace(cudaHostRegister=lambda _start, size, _flags: registered.append(size) or 0)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(common, "tensor_uses_hugepage", lambda _: bool(huge_page_bytes))
    for module in (common, coded_pool):
        monkeypatch.setattr(module, "hugepage_size_requested", lambda: huge_page_bytes)
    allocator = SimpleNamespace(allocate=lambda dims, dtype, device: torch.empty(dims, dtype=dtype))
    layout = Layout(6, 64, 28, (Plane(4, 128, True), Plane(4, 128, False)), 2)
    place = {"device": "cpu", "_transfer_device": torch.device("cuda"), "pin_memory": True, "allocator": allocator}
    unbuilt(coded_pool.CodedHostPool, coding=layout, page_num=2, **place).init_kv_buffer()
    assert sum(registered) >= 2 * layout.page_bytes
