"""Turns what the user gave into the deployments to compare, and the agents to try on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from aginfer.control_token import token_for
from aginfer.lab.plan import live
from aginfer.lab.plan.cards import find_card
from aginfer.lab.plan.choices import Disk
from aginfer.lab.plan.coding_agents import FULL_TOKENS, coding_agents
from aginfer.lab.plan.demand import Demand, demand_of, workload_of
from aginfer.lab.plan.deployment import Deployment, deploy
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.hub import read_checkpoint
from aginfer.lab.plan.memory import Layout, lay_out, nodes_of
from aginfer.lab.plan.model import Figures, model_of
from aginfer.lab.plan.search import Goal
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import TraceError
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S
from aginfer.status.sizing import Sizing

LONGEST_TARGET_S = 3600
MIN_TOKENS_PER_S = 20.0
"""At this speed a coding agent's mean reply takes about 20 s, so it waits less for the model than for its tools."""
KV_BITS = {"bfloat16": 16, "fp8": 8}
_ASSUMED_CARD = "H200"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is the flag of that name. There is a `url`, or a `model` and a `gpu`, or all three."""

    model: str | None = None
    gpu: str | None = None
    gpus: int | None = None
    nodes: int | None = None
    ram_gb: float | None = None
    disk_gb: float | None = None
    disk_gb_per_s: float | None = None
    disk_write_gb_per_day: float | None = None
    tp_size: int | None = None
    attn_dp_size: int | None = None
    kv_cache_dtype: str | None = None
    speculative_accept_length: float | None = None
    attention_backend: str | None = None
    target_wait_s: float | None = None
    min_tokens_per_s: float = MIN_TOKENS_PER_S
    trace: tuple[Path, ...] = ()
    url: str | None = None
    token: str | None = None
    gpu_gib: float | None = None
    gpu_tb_per_s: float | None = None
    gpu_tflops: float | None = None
    kv_bytes_per_token: int | None = None
    weights_gb: float | None = None
    active_params_b: float | None = None


@dataclass(frozen=True)
class Question:
    model: str | None
    deployments: tuple[Deployment, ...]
    """The first is the one that was asked about. The others have FP8 KV, data-parallel attention or both."""
    disk: Disk
    demand: Demand
    goal: Goal
    notes: tuple[str, ...]


def question_of(options: Options, warn: Callable[[str], None]) -> Question:
    sizing = live.read_sizing(options.url, token_for(options.url, options.token)) if options.url else None
    layout = _layout(options, options.model, sizing) if options.model else None
    demand, notes = _demand(options.trace, _context_limits(options, layout, sizing), warn)
    if sizing:
        deployments = tuple(_observed(options, layout, sizing, demand))
        disk = live.disk_of(deployments[0], sizing)
    else:
        assert layout
        deployments = tuple(deploy(each, options.ram_gb, demand) for each in _layouts(options, layout, demand))
        disk = Disk()
    if options.disk_gb is not None:
        disk = replace(disk, size_gb=options.disk_gb)
    if options.disk_gb_per_s:
        disk = replace(disk, read_gb_per_s=options.disk_gb_per_s, write_gb_per_s=None)
    if options.disk_write_gb_per_day is not None:
        disk = replace(disk, write_gb_per_day=options.disk_write_gb_per_day)
    target_wait_s = options.target_wait_s or (sizing.target_wait_s if sizing else DEFAULT_TARGET_WAIT_S)
    if target_wait_s > LONGEST_TARGET_S:
        raise PlanError(f"The daemon's target is over {LONGEST_TARGET_S} s. Pass a shorter --target-wait-s.")
    if options.kv_cache_dtype and deployments[0].kv_bits != KV_BITS[options.kv_cache_dtype]:
        notes.append("SGLang keeps this model's KV in FP8 alone, so --kv-cache-dtype was ignored.")
    goal = Goal(target_wait_s, options.min_tokens_per_s)
    return Question(options.model, deployments, disk, demand, goal, (*deployments[0].notes, *notes))


def _layout(options: Options, name: str, sizing: Sizing | None) -> Layout:
    """Without a card it is not laid out, and serves only for the model's KV and level."""
    figures = Figures(options.kv_bytes_per_token, options.weights_gb, options.active_params_b)
    model, gpus = model_of(read_checkpoint(name), figures), options.gpus or 1
    own = {"memory_gib": options.gpu_gib, "memory_tb_per_s": options.gpu_tb_per_s, "tflops": options.gpu_tflops}
    card = find_card(options.gpu or _ASSUMED_CARD, **own)
    kv_bits = KV_BITS[options.kv_cache_dtype] if options.kv_cache_dtype else model.kv_bits(card)
    unsplit = Layout(
        card=card,
        model=model,
        kv_bits=model.kv(kv_bits, card).bits,
        gpus=gpus,
        nodes=nodes_of(gpus, options.nodes),
        attn_dp_size=options.attn_dp_size or 1,
        attention_backend=options.attention_backend,
        accept_length=options.speculative_accept_length,
    )
    if not options.gpu:
        return unsplit
    tp_size = options.tp_size
    # A server without the plugin reports its schedulers as one, and only --tp-size can say otherwise.
    if sizing and not (tp_size and sizing.replicas == 1):
        replicas = max(1, sizing.replicas // unsplit.attn_dp_size)
        if gpus % replicas or tp_size not in (None, gpus // replicas):
            raise PlanError(f"The engine has {replicas} replicas, so --gpus must be that many times --tp-size.")
        tp_size = gpus // replicas
    return lay_out(unsplit, tp_size)


def _layouts(options: Options, asked: Layout, demand: Demand) -> Iterator[Layout]:
    """Where ranks hold the same KV, data-parallel attention is stock SGLang's own way to keep one copy."""
    copies = asked.kv.parts[0].copies(asked.group_gpus) if asked.model.config.num_experts else 1
    for kv_bits in sorted({asked.kv_bits, asked.kv_bits if options.kv_cache_dtype else 8}, reverse=True):
        yield (layout := replace(asked, kv_bits=kv_bits))
        if copies > 1 and not options.attn_dp_size:
            apart = replace(layout, attn_dp_size=copies)
            if apart.divides_heads and apart.hbm_tokens >= demand.peak_tokens:
                yield apart


def _observed(options: Options, layout: Layout | None, sizing: Sizing, demand: Demand) -> Iterator[Deployment]:
    if layout and options.gpu:
        planned = deploy(layout, options.ram_gb, demand)
    else:
        planned = live.unplanned(
            sizing, layout, layout.kv_bits if layout else KV_BITS[options.kv_cache_dtype or "bfloat16"]
        )
    yield (seen := live.observed(planned, sizing, demand.context_tokens))
    if seen.kv_bits == 16 and not options.kv_cache_dtype:
        yield live.in_fp8(seen, replace(layout, kv_bits=8).kv if layout else None, sizing)


def _context_limits(options: Options, layout: Layout | None, sizing: Sizing | None) -> dict[str, int]:
    limits = {"The model": layout.model.config.max_position_embeddings} if layout else {}
    if sizing:
        schedulers = layout.schedulers if layout and options.gpu else sizing.replicas
        limits["HBM"] = sizing.tokens["hbm"] * sizing.replicas // schedulers
    elif layout:
        limits["HBM"] = layout.hbm_tokens
    return limits


def _demand(paths: tuple[Path, ...], limits: dict[str, int], warn: Callable[[str], None]) -> tuple[Demand, list[str]]:
    limiter, tokens = min(limits.items(), key=lambda limit: limit[1])
    try:
        trace = load_trace(paths, warn) if paths else coding_agents(tokens)
    except TraceError as error:
        raise PlanError(str(error)) from None
    workload = workload_of(trace, tokens)
    if left_out := len(trace.programs) - len(workload.programs):
        effect = f"{left_out:,} of {len(trace.programs):,} programs were left out"
    elif not paths and tokens < FULL_TOKENS:
        effect = f"the agents were shrunk from {FULL_TOKENS:,}"
    else:
        return demand_of(workload), []
    note = f"{limiter} limits a context to {tokens:,} tokens, so {effect}. Fewer would be carried at full size."
    return demand_of(workload), [note]
