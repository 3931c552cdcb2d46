import asyncio
import json

import httpx
import pytest

from aginfer.link import sources
from aginfer.link.reader import Mismatch
from aginfer.link.sources import StockSource
from aginfer.protocol import PROTOCOL, EngineState, RankState, Work
from aginfer.scheduler.shadow import CacheSize

SGLANG = {"max_total_num_tokens": 1000, "enable_hierarchical_cache": True, "hicache_ratio": 3}
SGLANG |= {"hicache_write_policy": "write_back"}
VLLM = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="700",%s} 1.0\n'


class Engine:
    """Answers from a table of routes, and records the sizes that the daemon takes it to have."""

    real_sizes = None

    def __init__(self, routes, cache_tokens=None, max_model_len=None):
        self.routes, self.sizes = {"/v1/models": {"data": [{"max_model_len": max_model_len}]}} | routes, []
        client = httpx.AsyncClient(transport=httpx.MockTransport(self.answer), base_url="http://engine")
        self.source = StockSource(client, self, cache_tokens)

    def answer(self, request):
        body = self.routes.get(request.url.path)
        return httpx.Response(200 if body else 404, text=body if isinstance(body, str) else json.dumps(body))

    def start_over(self, size):
        self.sizes.append(size)

    def state(self):
        return EngineState(PROTOCOL, "epoch", 1, 0, 0, [], [RankState(0, 0, 0, {}, [])])

    def read(self):
        return asyncio.run(self.source.read())[0]

    def size(self):
        self.read()
        return self.sizes[-1]


@pytest.fixture(autouse=True)
def _probe_at_every_reading(monkeypatch):
    monkeypatch.setattr(sources, "_PROBE_INTERVAL_S", -1)


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"enable_hierarchical_cache": False}, CacheSize(1000, 0)),
        ({}, CacheSize(1000, 3000)),
        ({"hicache_write_policy": "write_through"}, CacheSize(1000, 2000)),
        ({"hicache_write_policy": "write_through", "hicache_ratio": 0.5}, CacheSize(1000, 0)),
        ({"hicache_host_memory_mode": "buffer_only"}, CacheSize(1000, 0)),
        ({"hicache_size": 100, "internal_states": [{"memory_usage": {"kvcache": 10}}] * 2}, CacheSize(2000, 18_626, 2)),
        ({"internal_states": [{"hicache_ratio": 0.5}, {"hicache_ratio": 0.7}]}, CacheSize(2000, 1200, 2)),
        ({"internal_states": [{"effective_max_running_requests_per_dp": 48}]}, CacheSize(1000, 3000, 1, 48)),
    ],
)
def test_sglangs_size(fields, size):
    assert Engine({"/server_info": SGLANG | fields}, max_model_len=262_144).size() == size


def test_vllms_size_adds_up_its_engines():
    page = VLLM % 'engine="0"' + VLLM % 'engine="1",kv_cache_size_tokens="9000"' + "vllm:num_requests_running 3\n"
    assert Engine({"/metrics": page}, max_model_len=8192).size() == CacheSize(20_200, 0, 2)


def test_a_size_that_cannot_hold_vllms_longest_context_is_questioned_and_can_be_overridden():
    routes = {"/metrics": VLLM % 'engine="0"'}
    with pytest.raises(Mismatch, match=r"holds 11,200 tokens.* 262,144: pass --cache-tokens"):
        Engine(routes, max_model_len=262_144).read()
    assert Engine(routes, 900_000, max_model_len=262_144).size() == CacheSize(900_000, 0)
    assert Engine(routes, 900_000, max_model_len=8192).size() == CacheSize(11_200, 888_800)


def test_a_given_size_keeps_the_ranks_and_their_limit():
    info = SGLANG | {"internal_states": [{"effective_max_running_requests_per_dp": 48}] * 2}
    assert Engine({"/server_info": info}, 5000).size() == CacheSize(2000, 3000, 2, 48)


def loads(tokens, ranks=2):
    load = {"total_received_reqs": 3, "total_received_tokens": tokens, "total_prefill_steps": 4}
    load |= {"total_prefill_uncached_tokens": 700, "total_prefill_busy_us": 250_000, "decode_moments": None}
    return {"loads": [load] * ranks}


def test_sglangs_totals_are_summed_over_ranks_and_their_fall_is_a_restart():
    engine = Engine({"/server_info": SGLANG, "/v1/loads": loads(900)})
    view = engine.read()
    assert (view.counts.requests, view.counts.prompt_tokens) == (6, 1800)
    assert view.state.ranks[0].prefill == Work(8, 1400, 0, 0.5)
    for tokens, starts in ((950, 1), (10, 2)):
        engine.routes["/v1/loads"] = loads(tokens)
        assert (engine.read().counts.prompt_tokens, len(engine.sizes)) == (2 * tokens, starts)


def test_vllms_totals_take_both_kinds_of_hit_from_what_was_looked_up():
    totals = {"prompt_tokens_total": 900, "generation_tokens_total": 30, "prefix_cache_queries_total": 1000}
    totals |= {"prefix_cache_hits_total": 600, "external_prefix_cache_hits_total": 150}
    totals |= {"request_prompt_tokens_count": 2, "request_prompt_tokens_sum": 800}
    page = VLLM % 'engine="0"' + "".join(f'vllm:{name}{{engine="0"}} {value}.0\n' for name, value in totals.items())
    counts = Engine({"/metrics": page}).read().counts
    assert (counts.requests, counts.prompt_tokens, counts.prefill.tokens, counts.output_tokens) == (2, 800, 250, 30)


@pytest.mark.parametrize("body", [None, "<html>", {"loads": [{"num_running_reqs": 1}]}, {"loads": []}])
def test_an_engine_whose_totals_cannot_be_read_has_none(body):
    assert Engine({"/server_info": SGLANG, "/v1/loads": body, "/metrics": "other_total 1\n"}).read().counts is None


def test_totals_that_come_late_are_found(monkeypatch):
    monkeypatch.setattr(sources, "_SEARCH_INTERVAL_S", -1)
    engine = Engine({"/server_info": SGLANG, "/v1/loads": {"loads": []}})
    assert engine.read().counts is None
    engine.routes["/v1/loads"] = loads(900)
    assert (engine.read().counts.prompt_tokens, len(engine.sizes)) == (1800, 1)
