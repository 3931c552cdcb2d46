"""Turns what the user gave into a deployment and the agents to try on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from aginfer.control_token import token_for
from aginfer.lab.plan.cards import find_card
from aginfer.lab.plan.coding_agents import FULL_TOKENS, coding_agents
from aginfer.lab.plan.demand import Demand, demand_of, workload_of
from aginfer.lab.plan.deployment import Deployment, deploy
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.hub import read_config
from aginfer.lab.plan.live import observed, read_sizing, unplanned
from aginfer.lab.plan.memory import Layout, lay_out
from aginfer.lab.plan.model import Figures, Model, model_of
from aginfer.lab.plan.replies import read_replies
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import TraceError
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S
from aginfer.status.sizing import Sizing

LONGEST_TARGET_S = 3600


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is the flag of that name. There is a `url`, or a `model` and a `gpu`, or all three."""

    model: str | None = None
    gpu: str | None = None
    gpus: int | None = None
    ram_gb: float | None = None
    disk_gb: float | None = None
    disk_gb_per_s: float | None = None
    tp_size: int | None = None
    attention_backend: str | None = None
    target_wait_s: float | None = None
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
    deployment: Deployment
    demand: Demand
    target_wait_s: float
    notes: tuple[str, ...]


def question_of(options: Options, warn: Callable[[str], None]) -> Question:
    sizing = read_sizing(options.url, token_for(options.url, options.token)) if options.url else None
    figures = Figures(options.kv_bytes_per_token, options.weights_gb, options.active_params_b)
    model = model_of(read_config(options.model), figures) if options.model else None
    layout = _layout(options, options.gpu, model, sizing) if model and options.gpu else None
    demand, notes = _demand(options.trace, _context_limits(model, layout, sizing), warn)

    if layout:
        deployment = deploy(layout, options.ram_gb, demand)
    else:
        assert sizing
        deployment = unplanned(sizing, model)
    if sizing:
        deployment = observed(deployment, sizing, read_replies(options.trace))
    if options.disk_gb is not None:
        deployment = replace(deployment, disk_gb=options.disk_gb)
    if options.disk_gb_per_s:
        deployment = replace(deployment, disk_gb_per_s=options.disk_gb_per_s, disk_token_s=None)
    target_wait_s = options.target_wait_s or (sizing.target_wait_s if sizing else DEFAULT_TARGET_WAIT_S)
    if target_wait_s > LONGEST_TARGET_S:
        raise PlanError(f"The daemon's target is over {LONGEST_TARGET_S} s. Pass a shorter --target-wait-s.")
    return Question(options.model, deployment, demand, target_wait_s, (*deployment.notes, *notes))


def _layout(options: Options, gpu: str, model: Model, sizing: Sizing | None) -> Layout:
    card = find_card(gpu, memory_gib=options.gpu_gib, memory_tb_per_s=options.gpu_tb_per_s, tflops=options.gpu_tflops)
    gpus, tp_size = options.gpus or 1, options.tp_size
    # A server without the plugin reports its replicas as one, and only --tp-size can say otherwise.
    if sizing and not (tp_size and sizing.replicas == 1):
        if gpus % sizing.replicas or tp_size not in (None, gpus // sizing.replicas):
            raise PlanError(f"The engine has {sizing.replicas} replicas, so --gpus must be that many times --tp-size.")
        tp_size = gpus // sizing.replicas
    return lay_out(card, model, gpus, tp_size, options.attention_backend)


def _context_limits(model: Model | None, layout: Layout | None, sizing: Sizing | None) -> dict[str, int]:
    limits = {"The model": model.context_tokens} if model else {}
    if sizing:
        limits["HBM"] = sizing.tokens["hbm"] // (layout.replicas // sizing.replicas if layout else 1)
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
