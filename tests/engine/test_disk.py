"""The disk tier over ranks and drives, and beside host pools that have no counterpart on a CPU."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sglang")

from sglang.srt.mem_cache.pool_host import common, dsa, mha_mxfp8  # noqa: E402

from aginfer.protocol import FURTHER_DISKS_VARIABLE, WEAR_VARIABLE  # noqa: E402
from aginfer_sglang.adapter import disk  # noqa: E402
from aginfer_sglang.adapter.capacity import coded_pool  # noqa: E402
from aginfer_sglang.codec.layout import Layout, Plane  # noqa: E402
from aginfer_sglang.store import store  # noqa: E402
from aginfer_sglang.store.identity import EngineName  # noqa: E402

PAGE = 16
KEYS, SLOTS = [f"page {number}" for number in range(60)], torch.arange(60 * PAGE)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "get_parallel", lambda: SimpleNamespace(dp_size=1, dp_rank=0))
    for variable in (WEAR_VARIABLE, FURTHER_DISKS_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    # A first write waits for as long as this for the folder to be counted.
    monkeypatch.setattr(store, "_UPKEEP_S", 60)
    name, tiers = EngineName(), []

    def start(rank=0, ranks=1, folder=tmp_path):
        monkeypatch.setattr(disk, "ranks_per_host", lambda: ranks)
        options = {"file_storage_path": str(folder), "max_size": "10M"}
        config = SimpleNamespace(is_rank_replicated=False, tp_rank=rank, tp_size=ranks, extra_config=options)
        tiers.append(disk.Disk(config, name))
        return tiers[-1]

    yield start
    for tier in tiers:
        tier.close()


@pytest.fixture
def tier(start):
    return start()


class Pool:
    """A byte for each token."""

    page_size, size_per_token = PAGE, 1

    def __init__(self, sharers=None):
        self.memory, self.aginfer_sharers = torch.zeros(len(SLOTS), dtype=torch.uint8), sharers

    def get_page_buffer_meta(self, slots):
        return [self.memory.data_ptr() + int(slot) for slot in slots[::PAGE]], [PAGE] * (len(slots) // PAGE)


def with_pool(tier, content=0, sharers=None):
    tier.register_mem_pool_host(pool := Pool(sharers))
    pool.memory[:] = content
    return tier, pool.memory


def test_in_a_shared_pool_each_page_has_one_rank_that_writes_it_and_reads_it(start, tmp_path):
    """Two groups of two ranks. Each rank has memory of its own here, which shows who touched a page."""
    ranks = [with_pool(start(rank, 4), 1 + rank, range(rank - rank % 2, rank - rank % 2 + 2)) for rank in range(4)]
    assert all(all(tier.batch_set_v1(KEYS, SLOTS)) for tier, _ in ranks)
    assert len(list(tmp_path.glob("*.bin"))) == 2 * len(KEYS)
    for rank, (tier, memory) in enumerate(ranks):
        memory.zero_()
        assert tier.batch_exists(KEYS) == len(KEYS) and all(tier.batch_get_v1(KEYS, SLOTS))
        assert set(memory.tolist()) == {0, 1 + rank}
    for (_, one), (_, other) in (ranks[:2], ranks[2:]):
        assert (one.bool() ^ other.bool()).all()

    min(tmp_path.glob("*.bin")).write_bytes(b"damaged")
    assert sum(tier.batch_get_v1(KEYS, SLOTS).count(False) for tier, _ in ranks) == 1


def test_drives_share_the_pages_and_a_restart_finds_them_in_any_order(start, tmp_path, monkeypatch):
    def on(first, *further):
        monkeypatch.setenv(FURTHER_DISKS_VARIABLE, json.dumps([str(tmp_path / name) for name in further]))
        return with_pool(start(folder=tmp_path / first))

    tier, memory = on("a", "b:c", "d", "a")
    memory[:] = SLOTS // PAGE
    assert all(tier.batch_set_v1(KEYS, SLOTS))
    counts = [len(list(folder.glob("*.bin"))) for folder in tmp_path.iterdir()]
    assert len(counts) == 3 and sum(counts) == len(KEYS) and min(counts) > len(KEYS) / 6
    assert tier.store.cap_bytes == pytest.approx(10e6, rel=0.05) and tier.used_tokens == len(SLOTS)
    tier.close()

    tier, memory = on("d", "a", "b:c")
    assert all(tier.batch_get_v1(KEYS, SLOTS)) and memory.equal((SLOTS // PAGE).byte())
    shutil.rmtree((tmp_path / "d").rename(tmp_path / "lost"))
    assert 0 < sum(tier.batch_get_v1(KEYS, SLOTS)) < len(KEYS)


@pytest.mark.parametrize("further", [[], ["another"]])
@pytest.mark.parametrize("given", [None, "unlimited", "0", "2.5"])
def test_wear_is_limited_to_the_file_systems_size_a_day_unless_told(
    start, tmp_path, monkeypatch, caplog, given, further
):
    monkeypatch.setenv(FURTHER_DISKS_VARIABLE, json.dumps([str(tmp_path / name) for name in further]))
    monkeypatch.setenv(WEAR_VARIABLE, given or "")
    with caplog.at_level(logging.INFO):
        tier, _ = with_pool(start(ranks=2))
    host_bytes = {None: shutil.disk_usage(tmp_path).total, "0": 0, "2.5": 2.5e9}.get(given)
    assert tier.store.limit_bytes_per_day == (host_bytes and pytest.approx(host_bytes / 2))
    assert (tier.allowance_tokens is None) == (given == "unlimited")
    assert ("--disk-write-gb-per-day unlimited" in caplog.text) == (given is None)
    assert all(tier.batch_set_v1(KEYS[:2], SLOTS[: 2 * PAGE])) == (given != "0")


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
    monkeypatch.setenv("SGLANG_HUGEPAGE_SIZE", {0: "", 2 << 20: "2MB", 1 << 30: "1GB"}[huge_page_bytes])
    allocator = SimpleNamespace(allocate=lambda dims, dtype, device: torch.empty(dims, dtype=dtype))
    layout = Layout(6, 64, 28, (Plane(4, 128, True), Plane(4, 128, False)), 2)
    place = {"device": "cpu", "_transfer_device": torch.device("cuda"), "pin_memory": True, "allocator": allocator}
    unbuilt(coded_pool.CodedHostPool, coding=layout, page_num=2, **place).init_kv_buffer()
    assert sum(registered) >= 2 * layout.page_bytes
