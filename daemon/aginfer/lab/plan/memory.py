"""How a model is spread over a machine's GPUs, and the KV that SGLang 1.0.1 then has room for."""

import math
from dataclasses import dataclass

from aginfer.lab.plan.cards import Card
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.kv import Kv
from aginfer.lab.plan.model import Model

_MIB, _GIB = 2**20, 2**30
_ACTIVATION_BYTES_PER_TOKEN = 1.5 * _MIB
_OVERHEAD_BYTES = 3 * _GIB
"""CUDA's context and graphs, and the buffers of attention and NCCL."""
_WINDOW_POOL_RATIO = 0.8
_STATE_POOL_RATIO = 0.9
"""The defaults of --swa-full-tokens-ratio and --mamba-full-memory-ratio."""
_HOST_RESERVE_BYTES = 10 * _GIB
_HOST_SHARE = 0.8 * 0.95
"""What SGLang would take at most, if it sized the host tier itself."""
_LEAST_TOKENS = 4096


@dataclass(frozen=True)
class Layout:
    card: Card
    model: Model
    gpus: int
    tp_size: int
    attention_backend: str | None = None
    """None leaves it to SGLang."""

    @property
    def replicas(self) -> int:
        return self.gpus // self.tp_size

    @property
    def chunk_tokens(self) -> int:
        memory_gib = self.card.memory_gib
        return 2048 if memory_gib < 20 else 4096 if memory_gib < 60 else 8192 if memory_gib < 160 else 16_384

    @property
    def usable_bytes(self) -> float:
        """Of one GPU, for weights and KV."""
        return self.card.memory_gib * _GIB - self.chunk_tokens * _ACTIVATION_BYTES_PER_TOKEN - _OVERHEAD_BYTES

    @property
    def gpu_share(self) -> float:
        """The part of a token's KV that each GPU of its replica holds."""
        return self.model.kv.copies(self.tp_size) / self.tp_size

    @property
    def gpu_bytes_per_token(self) -> float:
        return self.model.kv.bytes_per_token * self.gpu_share

    @property
    def hbm_tokens(self) -> int:
        """Of one replica."""
        free_bytes = self.usable_bytes - self.model.weights.size_bytes / self.tp_size
        return int(free_bytes / (_pool_bytes_per_token(self.model.kv) * self.gpu_share))

    def hicache_gb(self, ram_gb: float) -> int:
        """For --hicache-size, which is of each GPU and leaves out an indexer."""
        kv, budget_gb = self.model.kv, (ram_gb - _HOST_RESERVE_BYTES / 1e9) * _HOST_SHARE
        if (size_gb := math.floor(budget_gb / self.gpus * kv.main_bytes_per_token / kv.bytes_per_token)) < 1:
            raise PlanError(f"--ram-gb {ram_gb:g} leaves under 1 GB for each GPU's KV, after what SGLang keeps free.")
        return size_gb

    def dram_tokens(self, ram_gb: float) -> int:
        """Of one replica."""
        sized_bytes = _pool_bytes_per_token(self.model.kv) - self.model.kv.index_bytes_per_token
        return int(self.hicache_gb(ram_gb) * 1e9 / (sized_bytes * self.gpu_share))

    @property
    def disk_bytes_per_token(self) -> int:
        """The ranks share a page of latents, but each writes its own copy of a head."""
        kv = self.model.kv
        return kv.bytes_per_token * (1 if "latent" in kv.pools else kv.copies(self.tp_size))


def lay_out(card: Card, model: Model, gpus: int, tp_size: int | None, backend: str | None = None) -> Layout:
    """Unless it is given, the tensor parallelism is that which leaves room for the most tokens."""
    sizes = [size for size in range(1, gpus + 1) if gpus % size == 0 and _divides_heads(model, size)]
    if tp_size and tp_size not in sizes:
        choices = ", ".join(map(str, sizes))
        raise PlanError(f"--tp-size must divide --gpus and the model's heads. Here it can be {choices}.")
    # On FlashAttention-3, SGLang would keep every token of Gemma 3's window layers.
    backend = backend or ("triton" if model.family.startswith("gemma3") else None)
    layouts = [Layout(card, model, gpus, size, backend) for size in ([tp_size] if tp_size else sizes)]
    if fitting := [each for each in layouts if each.hbm_tokens >= min(_LEAST_TOKENS, model.context_tokens)]:
        return max(fitting, key=lambda each: each.hbm_tokens * each.replicas)
    widest = layouts[-1]
    usable_gb = max(0.0, widest.usable_bytes) * widest.tp_size / 1e9
    raise PlanError(
        f"The model does not fit. Its weights take about {model.weights.size_bytes / 1e9:,.0f} GB, and "
        f"{widest.tp_size} x {card.name} in tensor parallel have {usable_gb:,.0f} GB for weights and KV. "
        f"Pass {'a larger --tp-size' if tp_size else 'more --gpus'} or a larger --gpu, or --weights-gb if the weights "
        "are smaller than that."
    )


def _divides_heads(model: Model, tp_size: int) -> bool:
    kv_heads = model.kv.heads or tp_size
    return (model.query_heads or tp_size) % tp_size == 0 and max(kv_heads, tp_size) % min(kv_heads, tp_size) == 0


def _pool_bytes_per_token(kv: Kv) -> float:
    """SGLang sizes the pools of windows and states in proportion to the main one."""
    size = kv.bytes_per_token + _WINDOW_POOL_RATIO * kv.window_bytes_per_token
    return size * (1 + _STATE_POOL_RATIO) if kv.state_bytes else size
