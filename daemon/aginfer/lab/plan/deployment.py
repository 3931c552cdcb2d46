"""An engine as the simulator takes it, and the command that starts it."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from aginfer.lab.plan.costs import estimate_costs
from aginfer.lab.plan.demand import Demand
from aginfer.lab.plan.kv import Kv
from aginfer.lab.plan.memory import Layout
from aginfer.lab.simulator.hardware import Hardware
from aginfer.protocol import Support

DISK_GB_PER_S = round(Hardware().kv_bytes_per_token / Hardware().disk_read_token_s / 1e9, 1)
"""The simulator's disk reads this fast."""
_TOKENIZER_HEADROOM = 2
_MOST_TOKENIZERS = 16


@dataclass(frozen=True, kw_only=True)
class Deployment:
    hardware: Hardware
    """Of one replica, with no disk."""
    replicas: int
    support: Support
    disk_bytes_per_token: int | None
    disk_gb: float = 0.0
    disk_gb_per_s: float = DISK_GB_PER_S
    disk_token_s: tuple[float, float] | None = None
    """To read and to write, if they were measured."""
    is_coded: bool = False
    """Whether the host tier's size is that of a server with a codec."""
    kv: Kv | None = None
    layout: Layout | None = None
    sglang_flags: tuple[str, ...] = ()
    cost_sources: tuple[str, str] = ("estimated", "estimated")
    """Of prefill, and of decoding."""
    notes: tuple[str, ...] = ()


def deploy(layout: Layout, ram_gb: float | None, demand: Demand) -> Deployment:
    """Without `ram_gb`, the host tier is left for a running daemon to tell."""
    model, hardware = layout.model, estimate_costs(layout, demand.context_tokens)
    # All replicas share the tokenizer, which reads a whole prompt even when it is cached.
    tokenize_s = hardware.tokenize_token_s * layout.replicas
    busy_share = tokenize_s / (hardware.decode_context_s * demand.output_tokens + hardware.prefill_context_s)
    tokenizers = min(_MOST_TOKENIZERS, math.ceil(_TOKENIZER_HEADROOM * busy_share))
    return Deployment(
        hardware=replace(
            hardware,
            hbm_tokens=layout.hbm_tokens,
            dram_tokens=layout.dram_tokens(ram_gb) if ram_gb else 0,
            tokenize_token_s=tokenize_s / tokenizers,
        ),
        replicas=layout.replicas,
        support=model.support,
        disk_bytes_per_token=layout.disk_bytes_per_token,
        kv=model.kv,
        layout=layout,
        sglang_flags=_sglang_flags(layout, ram_gb, tokenizers),
        notes=model.notes,
    )


def _sglang_flags(layout: Layout, ram_gb: float | None, tokenizers: int) -> tuple[str, ...]:
    counts = {"--tp-size": layout.tp_size, "--dp-size": layout.replicas, "--tokenizer-worker-num": tokenizers}
    flags = [f"{flag}={count}" for flag, count in counts.items() if count > 1]
    if ram_gb:
        flags.append(f"--hicache-size={layout.hicache_gb(ram_gb)}")
    if layout.attention_backend:
        flags.append(f"--attention-backend={layout.attention_backend}")
    if "indexer" in layout.model.kv.pools and layout.model.kv.bits == 16:
        # SGLang's own choice for it depends on the card.
        flags.append("--kv-cache-dtype=bfloat16")
    return tuple(flags)
