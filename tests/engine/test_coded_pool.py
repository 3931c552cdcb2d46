"""The coded host pool, beside SGLang's own device pools."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sglang")

from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool  # noqa: E402
from sglang.srt.mem_cache.pool_host import base, common  # noqa: E402

from aginfer_sglang.adapter.capacity.coded_pool import CodedHostPool, Source  # noqa: E402
from aginfer_sglang.codec.layout import Uncodable  # noqa: E402

PAGE, TOKENS = 64, 256


@pytest.fixture(autouse=True)
def unpinned_memory(monkeypatch):
    monkeypatch.setitem(common.ALLOC_MEMORY_FUNCS, "cpu", lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype))
    monkeypatch.setattr(base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 0)


def attention(layers, dtype=torch.bfloat16, heads=1):
    pool = MHATokenToKVPool(TOKENS, PAGE, dtype, heads, 128, layers, "cpu", False)
    for layer in layers_of(pool):
        layer.view(dtype).copy_(torch.randn(layer.shape))
    return pool


def layers_of(*pools):
    return [layer for pool in pools for layer in (*pool.k_buffer, *pool.v_buffer)]


def host_pool(*pools):
    options = {"host_to_device_ratio": 1, "host_size": 0, "layout": "page_first", "io_backend": "kernel"}
    return CodedHostPool(Source.of("exact", pools, PAGE), **options)


def slots(page):
    return torch.arange(page * PAGE, (page + 1) * PAGE)


@pytest.mark.parametrize(("layers_a_launch", "launches"), [(0.5, 7), (3, 3), (100, 1)])
def test_a_layer_has_landed_when_it_was_asked_for_and_short_loads_take_few_launches(layers_a_launch, launches):
    pool, draft, launched = attention(7), attention(1), []
    host = host_pool(pool, draft)
    host.launch_bytes, decode = layers_a_launch * PAGE * host.size_per_token / 8, host.codec.decode
    host.codec.decode = lambda layers, *where: (launched.append(layers), decode(layers, *where))
    host.backup_from_device_all_layer(pool, there := slots(2), slots(1), "kernel")
    here = slots(3)
    # The second load has the very same slots, and must not be taken for the first.
    for _ in range(2):
        for layer in layers_of(pool, draft):
            layer[here] = 0
        for index, planes in enumerate(zip(pool.k_buffer, pool.v_buffer, strict=True)):
            host.load_to_device_per_layer(pool, there, here, index, "kernel")
            assert all(plane[here].equal(plane[slots(1)]) for plane in planes)
            if index == 0:
                host.load_to_device_per_layer(draft, there, here, 7, "kernel", is_draft=True)
        assert all(layer[here].equal(layer[slots(1)]) for layer in layers_of(draft))
    assert len(launched) == 2 * (launches + 1)


def test_overflow_is_read_only_after_that_pages_write_has_landed(monkeypatch):
    class Event:
        """The write happens when it is waited for, as late as it could on a GPU."""

        def record(self):
            self.synchronize = queued.pop()

    pool, queued = attention(2), []
    host = host_pool(pool)
    encode, pool.k_buffer[0][PAGE] = host.codec.encode, 1e30
    host.codec.encode = lambda *where: queued.append(lambda: encode(*where))
    monkeypatch.setattr(torch.cpu, "Event", Event)
    for page in (1, 2, 3):
        host.backup_from_device_all_layer(pool, slots(page), slots(page), "kernel")
    assert host.has_overflowed(slots(1)) and not host.has_overflowed(slots(2))
    assert not host.kv_buffer[3].any(), "it waited for another page's write"

    host.backup_from_device_all_layer(pool, slots(1), slots(2), "kernel")
    assert not host.has_overflowed(slots(1))


def test_an_indexer_takes_its_part_of_the_saving():
    pool = DSATokenToKVPool(TOKENS, PAGE, 512, torch.bfloat16, 64, 4, "cpu", 128, False, 576, index_buf_size=TOKENS)
    source, latent_bytes, indexer_bytes = Source.of("exact", [pool], PAGE), 2 * 576, 132
    coded_bytes = source.gain * (latent_bytes / source.layout.gain + indexer_bytes)
    assert source.gain > 1.26 and coded_bytes == pytest.approx(latent_bytes + indexer_bytes, rel=0.005)


@pytest.mark.parametrize(
    ("pools", "cause"),
    [
        ([(2, torch.float16)], "little on float16"),
        ([(2, torch.float8_e4m3fn)], "little on float8_e4m3fn"),
        ([(2,), (1, torch.float16)], "layers differ"),
        ([(2,), (1, torch.bfloat16, 2)], "layers differ"),
    ],
)
def test_what_cannot_be_coded_says_why(pools, cause):
    with pytest.raises(Uncodable, match=cause):
        Source.of("exact", [attention(*shape) for shape in pools], PAGE)
