"""What SGLang and vLLM say of themselves on routes of their own: how large the cache is, and what they have done."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from aginfer.protocol import Support, Work
from aginfer.scheduler.loop import STALE_AFTER_S
from aginfer.scheduler.shadow import CacheSize


@dataclass(frozen=True, kw_only=True)
class Counts:
    """An engine's totals since it started, over all its clients and data-parallel ranks."""

    requests: int | None
    prompt_tokens: int
    prefill: Work
    """Its tokens are those that the cache did not have. An engine that does not time its steps gives no more."""
    decode: Work = field(default_factory=Work)
    output_tokens: int = 0

    def since(self, earlier: "Counts") -> "Counts":
        """Of prompts and prefill."""
        tokens, seconds = self.prefill.tokens - earlier.prefill.tokens, self.prefill.seconds - earlier.prefill.seconds
        return Counts(
            requests=None if self.requests is None else self.requests - (earlier.requests or 0),
            prompt_tokens=self.prompt_tokens - earlier.prompt_tokens,
            prefill=Work(tokens=max(0, tokens), seconds=max(0.0, seconds)),
        )


@dataclass(frozen=True)
class Description:
    size: CacheSize | None = None
    doubt: str | None = None
    """Why the size is not to be believed."""
    support: Support | None = None
    has_prefix_cache: bool = True
    reports_hits: bool = False
    """Whether it is known to give cached tokens in its replies, so that none there means none."""


# SGLang


class _Memory(msgspec.Struct):
    kvcache: float = 0.0
    """In GiB."""


class _Scheduler(msgspec.Struct):
    memory_usage: _Memory = msgspec.field(default_factory=_Memory)
    effective_max_running_requests_per_dp: int | None = None
    hicache_ratio: float | None = None
    """What it took, which is less than was asked for if the host was short of memory."""


class _Announcement(msgspec.Struct):
    aginfer: Support | None = None
    """The plugin gives its level in SGLang's own route, where it can even if it has no routes."""


class _ServerInfo(_Announcement, kw_only=True):
    max_total_num_tokens: int
    internal_states: list[_Scheduler] = []
    """One for each data-parallel rank."""
    disable_radix_cache: bool = False
    enable_cache_report: bool = False
    enable_hierarchical_cache: bool = False
    hicache_host_memory_mode: str | None = None
    hicache_ratio: float | None = None
    hicache_size: float = 0.0
    """In GB."""
    hicache_write_policy: str = ""


class _Load(msgspec.Struct):
    total_received_reqs: int
    total_received_tokens: int
    total_prefill_steps: int
    total_prefill_uncached_tokens: int
    total_prefill_busy_us: int
    decode_moments: tuple[float, float, float, float, float, float] | None = None
    """Sums over decode steps of 1, the batch's size, microseconds, two products of those, and the tokens generated."""


class _Loads(msgspec.Struct):
    loads: Annotated[list[_Load], msgspec.Meta(min_length=1)]


def support_in(reply: httpx.Response) -> Support | None:
    with contextlib.suppress(ValueError):
        return msgspec.json.decode(reply.content, type=_Announcement).aginfer
    return None


def _describe_sglang(body: bytes) -> Description:
    info = msgspec.json.decode(body, type=_ServerInfo)
    ranks = info.internal_states or [_Scheduler()]
    host_tokens = sum(info.max_total_num_tokens * _host_ratio(info, rank) for rank in ranks)
    max_running = ranks[0].effective_max_running_requests_per_dp
    size = CacheSize(info.max_total_num_tokens * len(ranks), round(host_tokens), len(ranks), max_running)
    return Description(size, has_prefix_cache=not info.disable_radix_cache, reports_hits=info.enable_cache_report)


def _host_ratio(info: _ServerInfo, rank: _Scheduler) -> float:
    if not info.enable_hierarchical_cache or info.hicache_host_memory_mode == "buffer_only":
        return 0.0
    if info.hicache_size and rank.memory_usage.kvcache:
        ratio = info.hicache_size * 1e9 / (rank.memory_usage.kvcache * 2**30)
    else:
        ratio = rank.hicache_ratio or info.hicache_ratio or 2
    if info.aginfer:
        ratio *= info.aginfer.host_gain
    # Under the other policies the host keeps a copy of what is in HBM.
    return max(0.0, ratio - (info.hicache_write_policy != "write_back"))


def _sglang_counts(body: bytes) -> Counts:
    loads = msgspec.json.decode(body, type=_Loads).loads
    moments = [load.decode_moments for load in loads if load.decode_moments]
    steps, tokens, busy_us, _, _, generated = (round(sum(each[index] for each in moments)) for index in range(6))
    requests = sum(load.total_received_reqs for load in loads)
    return Counts(
        requests=requests,
        prompt_tokens=sum(load.total_received_tokens for load in loads),
        prefill=Work(
            steps=sum(load.total_prefill_steps for load in loads),
            tokens=sum(load.total_prefill_uncached_tokens for load in loads),
            seconds=sum(load.total_prefill_busy_us for load in loads) / 1e6,
        ),
        decode=Work(steps=steps, tokens=tokens, seconds=busy_us / 1e6),
        # A reply's first token comes from its prefill, and its second from a step that SGLang does not count.
        output_tokens=generated + 2 * requests,
    )


# vLLM


def _describe_vllm(body: bytes, max_model_len: int) -> Description:
    sizes = []
    for _, labels, *_ in _samples(body, "vllm:cache_config_info"):
        stated = labels.get("kv_cache_size_tokens", "")
        sizes.append(int(stated) if stated.isdigit() else int(labels["num_gpu_blocks"]) * int(labels["block_size"]))
    # vLLM starts only if its longest context fits, so less is a miscount, as it makes for a hybrid.
    doubt = (
        f"says that its cache holds {min(sizes):,} tokens, which cannot be so with a max_model_len of {max_model_len:,}"
    )
    return Description(CacheSize(sum(sizes), 0, len(sizes)), doubt if min(sizes) < max_model_len else None)


def _vllm_counts(body: bytes) -> Counts:
    sums: Counter[str] = Counter()
    names = "prompt_tokens_total", "generation_tokens_total", "request_prompt_tokens_count", "request_prompt_tokens_sum"
    names_of_hits = "prefix_cache_hits_total", "external_prefix_cache_hits_total"
    for sample in _samples(body, *(f"vllm:{name}" for name in (*names, *names_of_hits, "prefix_cache_queries_total"))):
        sums[sample.name.removeprefix("vllm:")] += round(sample.value)
    if not sums.keys() >= {*names, "prefix_cache_hits_total"}:
        raise ValueError("these are not vLLM's counters")
    # Hits are counted with the look-ups, before the prompts are. With no prefix cache there are no look-ups.
    looked_up = sums["prefix_cache_queries_total"] or sums["prompt_tokens_total"]
    return Counts(
        requests=sums["request_prompt_tokens_count"],
        prompt_tokens=sums["request_prompt_tokens_sum"],
        prefill=Work(tokens=looked_up - sum(sums[name] for name in names_of_hits)),
        output_tokens=sums["generation_tokens_total"],
    )


def _samples(page: bytes, *names: str) -> Iterator[Sample]:
    """Parsing the whole page would hold up every stream."""
    lines = [line for line in page.decode().splitlines() if line.startswith(names)]
    return (sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples)


# Asking

SERVER_INFO = "/server_info"
COUNTS: dict[str, Callable[[bytes], Counts]] = {"/v1/loads": _sglang_counts, "/metrics": _vllm_counts}
"""By route. Neither engine needs a flag to serve its own."""


async def ask_support(client: httpx.AsyncClient) -> Support | None:
    return support_in(await _get(client, SERVER_INFO))


async def describe(client: httpx.AsyncClient, max_model_len: int) -> Description:
    readers: dict[str, Callable[[bytes], Description]] = {
        SERVER_INFO: _describe_sglang,
        "/get_server_info": _describe_sglang,
        "/metrics": partial(_describe_vllm, max_model_len=max_model_len),
    }
    support = None
    for route, read in readers.items():
        reply = await _get(client, route)
        support = support or support_in(reply)
        with contextlib.suppress(ValueError, KeyError):
            if reply.is_success and (said := read(reply.content)).size and said.size.hbm_tokens > 0:
                return replace(said, support=support)
    return Description(doubt="does not say how large its cache is", support=support)


async def _get(client: httpx.AsyncClient, route: str) -> httpx.Response:
    reply = await client.get(route, timeout=STALE_AFTER_S)
    return reply.raise_for_status() if reply.is_server_error else reply


async def ask_counts(client: httpx.AsyncClient, route: str) -> Counts | None:
    reply = await client.get(route, timeout=STALE_AFTER_S)
    with contextlib.suppress(ValueError, OverflowError):
        return COUNTS[route](reply.content) if reply.is_success else None
    return None
