"""An engine as the simulator takes it, and the flags that start it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from aginfer.lab.plan.costs import estimate_costs, stalled_groups
from aginfer.lab.plan.demand import Demand
from aginfer.lab.plan.kv import Kv
from aginfer.lab.plan.memory import DRAFT_TOKENS, MOST_RUNNING, Layout
from aginfer.lab.simulator.hardware import Hardware
from aginfer.protocol import Support

LOSSY_CODEC = "q6"
"""The one that a plan tries."""
_TOKENIZER_HEADROOM = 2
_MOST_TOKENIZERS = 16


@dataclass(frozen=True, kw_only=True)
class Deployment:
    hardware: Hardware
    """Of one scheduler of stock SGLang, with no disk."""
    schedulers: int
    nodes: int = 1
    stalled_groups: float = 1.0
    """How many times over the costs count a prefill, since it stalls other schedulers too."""
    support: Support
    kv_bits: int
    kv: Kv | None
    """None if a token's size is unknown."""
    codec: str
    """What aginfer would run with."""
    host_gains: Mapping[str, float]
    """For each codec that can be had, how many times stock's tokens DRAM holds under aginfer."""
    layout: Layout | None = None
    sglang_flags: tuple[str, ...] = ()
    cost_sources: tuple[str, str] = ("estimated", "estimated")
    """Of prefill, and of decoding."""
    notes: tuple[str, ...] = ()

    @property
    def attn_dp_size(self) -> int:
        return self.layout.attn_dp_size if self.layout else 1


def deploy(layout: Layout, ram_gb: float | None, demand: Demand) -> Deployment:
    """Without `ram_gb`, the host tier is left for a running daemon to tell."""
    hardware = estimate_costs(layout, demand.context_tokens)
    # A server's schedulers share its tokenizer, which reads a whole prompt even when it is cached.
    tokenize_s = hardware.tokenize_token_s * max(layout.node_gpus, layout.tp_size) / layout.group_gpus
    busy_share = tokenize_s / (hardware.decode_context_s * demand.output_tokens + hardware.prefill_context_s)
    tokenizers = min(_MOST_TOKENIZERS, math.ceil(_TOKENIZER_HEADROOM * busy_share))
    return Deployment(
        hardware=replace(
            hardware,
            hbm_tokens=layout.hbm_tokens,
            dram_tokens=layout.dram_tokens(ram_gb) if ram_gb else 0,
            tokenize_token_s=tokenize_s / tokenizers,
        ),
        schedulers=layout.schedulers,
        nodes=layout.nodes,
        stalled_groups=stalled_groups(layout),
        support=layout.support,
        kv_bits=layout.kv_bits,
        kv=layout.kv,
        codec="exact",
        host_gains={codec: layout.host_gain(codec) for codec in ("exact", LOSSY_CODEC)},
        layout=layout,
        sglang_flags=tuple(sglang_flags(layout, ram_gb, tokenizers)),
        notes=layout.model.notes,
    )


def fp8_flag(layout: Layout | None) -> str:
    return f"--kv-cache-dtype={'fp8_e5m2' if layout and not layout.card.has_fp8 else 'fp8_e4m3'}"


def sglang_flags(layout: Layout, ram_gb: float | None, tokenizers: int = 1) -> Iterator[str]:
    """For one server: a machine, or the machines of one replica. Stock SGLang and aginfer take the same."""
    counts = {
        "--tp-size": layout.tp_size,
        "--dp-size": layout.node_gpus // layout.tp_size,
        "--attn-dp-size": layout.attn_dp_size,
        "--ep-size": 1 if layout.splits_experts else layout.tp_size,
        "--nnodes": layout.tp_size // layout.node_gpus,
        "--tokenizer-worker-num": tokenizers,
    }
    yield from (f"{flag}={count}" for flag, count in counts.items() if count > 1)
    if counts["--nnodes"] > 1:
        yield from ("--node-rank=RANK", "--dist-init-addr=HOST:PORT")
    if ram_gb:
        yield layout.host_flag(ram_gb)
    if layout.attention_backend:
        yield f"--attention-backend={layout.attention_backend}"
    # Left to itself, SGLang overlooks some checkpoints' wish for FP8, and decides by the card for sparse attention.
    if layout.kv_bits == 8:
        yield fp8_flag(layout)
    elif layout.model.kv_bits(layout.card) == 8:
        yield "--kv-cache-dtype=bfloat16"
    if layout.accept_length:
        yield from ("--speculative-algorithm=EAGLE", f"--speculative-num-steps={DRAFT_TOKENS - 1}")
        yield from ("--speculative-eagle-topk=1", f"--speculative-num-draft-tokens={DRAFT_TOKENS}")
        yield f"--max-running-requests={MOST_RUNNING}"
        if not layout.model.config.num_nextn_predict_layers:
            yield "--speculative-draft-model-path=DRAFT"
