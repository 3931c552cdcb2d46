"""How a model is spread over GPUs, and the KV that SGLang 1.0.1 then has room for, by SGLang's own formulas."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from aginfer import levels
from aginfer.lab.plan.cards import Card
from aginfer.lab.plan.coding_agents import FULL_TOKENS
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.kv import Kv, Part
from aginfer.lab.plan.model import Model
from aginfer.protocol import Support

_MIB, _GIB = 2**20, 2**30
CONTEXT_BYTES = 1.5 * _GIB
"""What CUDA and NCCL have taken of a GPU before SGLang measures it."""
DRAFT_TOKENS = 4
"""That a speculative step checks for each request."""
MOST_RUNNING = 256
"""SGLang's default for DeepSeek-V4. The command gives it under speculation, where the default is 48."""
_STATE_POOL_RATIO = 0.9
_STATES_A_REQUEST = 5
_HOST_RESERVE_BYTES = 10 * _GIB
_HOST_SHARE = 0.8 * 0.95
"""What SGLang would take at most, if it sized the host tier itself."""
_EXPERT_TILE = 128
_USUAL_NODE_GPUS = 8
_LEAST_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A replica is a copy of the model on `tp_size` GPUs. Each of its attention groups has a scheduler and a cache."""

    card: Card
    model: Model
    kv_bits: int
    gpus: int = 1
    nodes: int = 1
    tp_size: int = 1
    attn_dp_size: int = 1
    attention_backend: str | None = None
    """None leaves it to SGLang."""
    accept_length: float | None = None
    """The mean tokens that a request gains in a step of speculative decoding, if there is any."""

    @property
    def node_gpus(self) -> int:
        return self.gpus // self.nodes

    @property
    def group_gpus(self) -> int:
        return self.tp_size // self.attn_dp_size

    @property
    def schedulers(self) -> int:
        return self.gpus // self.group_gpus

    @cached_property
    def kv(self) -> Kv:
        kv, layers = self.model.kv(self.kv_bits, self.card, self.attention_backend), self.model.config.layers
        keeping = layers["full"] + (0 if "window" in kv.pools else layers["window"])
        return kv.with_draft(keeping or self.model.config.num_hidden_layers) if self.accept_length else kv

    @property
    def support(self) -> Support:
        if not self.model.is_kv_known:
            return Support("gated", "the least is assumed for an unknown architecture, and `aginfer doctor` can tell")
        by_option = levels.of_options({"attn_dp_size": self.attn_dp_size})
        return levels.lowest([levels.of_pools(self.kv.pools), by_option])

    @property
    def chunk_tokens(self) -> int:
        """Of one scheduler."""
        gib = self.card.memory_gib
        return (2048 if gib < 20 else 4096 if gib < 60 else 8192 if gib < 160 else 16_384) // self.attn_dp_size

    @property
    def splits_experts(self) -> bool:
        """Whether each GPU gets a slice of every expert. Weights scaled in blocks cannot be cut within a block."""
        config = self.model.config
        is_in_blocks = config.quantization_config.get("weight_block_size") and config.expert_dtype != "fp4"
        is_cut = is_in_blocks and config.expert_width % (_EXPERT_TILE * self.tp_size)
        return not (is_cut and self.tp_size > 1 and config.num_experts and config.num_experts % self.tp_size == 0)

    @property
    def expert_padding(self) -> float:
        """The kernels for MXFP4, and Blackwell's for all but NVFP4, pad a GPU's slice of an expert to a whole tile."""
        config, weights = self.model.config, self.model.weights
        is_mxfp4 = config.quantization_config.get("quant_method") == "mxfp4" or config.expert_dtype == "fp4"
        is_narrow = weights.expert_bytes < 0.75 * (weights.params - weights.active_params)
        if not (
            config.num_experts
            and self.splits_experts
            and (is_mxfp4 or (self.card.has_trtllm_kernels and not is_narrow))
        ):
            return 1.0
        width = config.expert_width / self.tp_size
        return math.ceil(width / _EXPERT_TILE) * _EXPERT_TILE / width

    @property
    def weights_bytes(self) -> float:
        """On one GPU. Each attention group has its own copy of attention and of the embeddings."""
        weights = self.model.weights
        own_bytes = (weights.attention_bytes + weights.embedding_bytes) / self.group_gpus
        size_bytes = own_bytes + (weights.dense_bytes + weights.expert_bytes * self.expert_padding) / self.tp_size
        return size_bytes * (1 + bool(self.accept_length) / self.model.config.num_hidden_layers)

    @property
    def usable_bytes(self) -> float:
        """Of one GPU, for weights and KV. SGLang keeps the rest for activations, CUDA graphs and images."""
        gib, chunk_tokens, groups = self.card.memory_gib, self.chunk_tokens, self.attn_dp_size
        small_batch, large_batch = (
            (8, 8) if gib < 20 else (128, 160) if gib < 60 else (256, 512) if gib < 160 else (512, 512)
        )
        batch = small_batch if self.tp_size < 4 else large_batch
        batch = MOST_RUNNING // groups if self.accept_length or self.kv.is_compressed else batch
        graphs_mib = 2 * batch + (batch * groups * (4.5 if batch > 300 else 3) if groups > 1 else 0)
        graphs_mib += 1536 if "latent" in self.kv.pools else 8 * (42 + chunk_tokens // 512)
        reserved_mib = 512 + 1.5 * chunk_tokens * groups + 128 * self.tp_size + graphs_mib
        share = 1 - max(reserved_mib, 10 * 1024 if gib > 60 else 0) * _MIB / (gib * _GIB)
        return (gib * _GIB - CONTEXT_BYTES) * share * _share_beside_images(self.model)

    @cached_property
    def hbm_tokens(self) -> int:
        """Of one scheduler."""
        free_bytes = self.usable_bytes - self.weights_bytes - self._request_bytes
        if state_bytes := self.kv.state_bytes / self.group_gpus:
            for_states = free_bytes * _STATE_POOL_RATIO / (1 + _STATE_POOL_RATIO)
            if self.accept_length:
                # Part is for a state after each draft token, and what the most requests cannot use of that goes to KV.
                for_drafts = for_states * DRAFT_TOKENS / (DRAFT_TOKENS + _STATES_A_REQUEST)
                for_states -= max(0.0, for_drafts - MOST_RUNNING // self.attn_dp_size * DRAFT_TOKENS * state_bytes)
            free_bytes -= for_states
        return int(free_bytes / (sum(map(self._pool_bytes, self.kv.parts)) + self._compressor_bytes))

    def host_flag(self, ram_gb: float) -> str:
        """What gives the host tier its share of a machine's RAM."""
        name, size = ("ratio", self._host_ratio(ram_gb)) if self.kv.is_compressed else ("size", self._host_gb(ram_gb))
        return f"--hicache-{name}={size:g}"

    def dram_tokens(self, ram_gb: float) -> int:
        """Of one scheduler of stock SGLang."""
        if self.kv.is_compressed:
            return int(self._host_ratio(ram_gb) * self.hbm_tokens)
        return int(self._host_gb(ram_gb) * 1e9 / self._sized_bytes)

    def host_gain(self, codec: str) -> float:
        """How many times stock's tokens the host tier holds, with one copy a host and a codec."""
        kv = self.kv
        # All the pools of tokens are shared by the same ranks, which are those of one machine that hold the same heads.
        ranks = min(self.node_gpus, *(part.copies(self.group_gpus) for part in kv.parts))
        shared_bytes = sum(self._pool_bytes(part) / kv.gain(part, codec) for part in kv.parts) + self._compressor_bytes
        pools = (shared_bytes, ranks), (self._state_bytes, 1)
        return levels.one_copy_gain(pools) * self._host_bytes / sum(size for size, _ in pools)

    def _pool_bytes(self, part: Part) -> float:
        """On one GPU, for each token of the main pool. SGLang sizes a pool of windows in proportion to that one."""
        window_ratio = 0.1 if self.kv.is_compressed else 0.8
        return part.rank_bytes(self.group_gpus) * (window_ratio if part.kind == "window" else 1.0)

    @property
    def _state_bytes(self) -> float:
        return sum(map(self._pool_bytes, self.kv.parts)) * _STATE_POOL_RATIO if self.kv.state_bytes else 0.0

    @property
    def _compressor_bytes(self) -> float:
        """DeepSeek-V4 keeps a few rows in float32 beside each page of windows, for the layers that compress by 4."""
        config, rows = self.model.config, 16 if self.accept_length else 8
        layers = config.compress_ratios[: config.num_hidden_layers].count(4)
        return 0.1 * layers * rows / 256 * 16 * (config.head_dim + config.index_head_dim)

    @property
    def _request_bytes(self) -> float:
        """And it keeps rows for each request, for the layers that compress by 128."""
        config, rows = self.model.config, 256 if self.accept_length else 128
        layers = config.compress_ratios[: config.num_hidden_layers].count(128)
        return layers * MOST_RUNNING // self.attn_dp_size * rows * 8 * config.head_dim

    @property
    def _host_bytes(self) -> float:
        return sum(map(self._pool_bytes, self.kv.parts)) + self._state_bytes + self._compressor_bytes

    @property
    def _sized_bytes(self) -> float:
        """What --hicache-size counts of a token, which leaves out an indexer."""
        return self._host_bytes - sum(self._pool_bytes(part) for part in self.kv.parts if part.kind == "indexer")

    def _host_tokens(self, ram_gb: float) -> float:
        return (ram_gb * 1e9 - _HOST_RESERVE_BYTES) * _HOST_SHARE / self.node_gpus / self._host_bytes

    def _host_gb(self, ram_gb: float) -> int:
        if (size_gb := math.floor(self._host_tokens(ram_gb) * self._sized_bytes / 1e9)) < 1:
            raise PlanError(f"--ram-gb {ram_gb:g} leaves under 1 GB for each GPU's KV, after what SGLang keeps free.")
        return size_gb

    def _host_ratio(self, ram_gb: float) -> float:
        self._host_gb(ram_gb)
        return math.floor(100 * self._host_tokens(ram_gb) / self.hbm_tokens) / 100

    @property
    def fits(self) -> bool:
        return self.hbm_tokens >= min(_LEAST_TOKENS, self.model.config.max_position_embeddings)

    @property
    def divides_heads(self) -> bool:
        ranks = self.group_gpus
        heads = (part.heads or ranks for part in self.kv.parts)
        is_even = all(max(each, ranks) % min(each, ranks) == 0 for each in heads)
        return is_even and self.tp_size % self.attn_dp_size == 0 and self.model.config.num_attention_heads % ranks == 0


def nodes_of(gpus: int, nodes: int | None) -> int:
    """Unless it is given, the fewest equal machines with no more GPUs than one usually has."""
    if nodes and gpus % nodes:
        raise PlanError(f"--nodes {nodes} must divide --gpus {gpus}, which counts the GPUs of all machines.")
    return nodes or next(count for count in range(math.ceil(gpus / _USUAL_NODE_GPUS), gpus + 1) if gpus % count == 0)


def lay_out(unsplit: Layout, tp_size: int | None) -> Layout:
    """Unless it is given, the tensor parallelism is that with room for the most tokens.

    A replica spans no more machines than it needs to hold an agent's longest context.
    """
    gpus, node_gpus = unsplit.gpus, unsplit.node_gpus
    sizes = (size for size in range(unsplit.attn_dp_size, gpus + 1) if gpus % size == 0)
    layouts = [replace(unsplit, tp_size=size) for size in sizes if node_gpus % size == 0 or size % node_gpus == 0]
    if not (layouts := [each for each in layouts if each.divides_heads]):
        raise PlanError("--attn-dp-size must divide the GPUs of a replica into groups that divide the model's heads.")
    if tp_size:
        choices = ", ".join(str(each.tp_size) for each in layouts)
        if not (layouts := [each for each in layouts if each.tp_size == tp_size]):
            raise PlanError(f"--tp-size must divide --gpus and the model's heads. Here it can be {choices}.")
    roomy = [each for each in layouts if each.hbm_tokens >= FULL_TOKENS]
    narrowest = [each for each in roomy if each.tp_size <= max(node_gpus, roomy[0].tp_size)]
    if fitting := narrowest or [each for each in layouts if each.fits]:
        return max(fitting, key=lambda each: each.hbm_tokens * each.schedulers)
    raise PlanError(_why_too_large(layouts[-1], is_tp_given=bool(tp_size)))


def _why_too_large(widest: Layout, *, is_tp_given: bool) -> str:
    cause = (
        f"The model does not fit. On {widest.tp_size} x {widest.card.name} in tensor parallel its weights take about "
        f"{widest.weights_bytes * widest.tp_size / 1e9:,.0f} GB, and SGLang has "
        f"{max(0.0, widest.usable_bytes) * widest.tp_size / 1e9:,.0f} GB for weights and KV."
    )
    if widest.hbm_tokens > 0:
        cause += f" The rest holds only {widest.hbm_tokens:,} tokens of {widest.kv.bytes_per_token:,} bytes."
    if widest.tp_size == widest.gpus:
        remedy = "more --gpus"
    elif is_tp_given:
        remedy = "a larger --tp-size"
    else:
        cause += f" No larger group divides both the {widest.gpus} GPUs and the model's heads."
        remedy = "another number of --gpus"
    return f"{cause} Pass {remedy} or a larger --gpu, or --weights-gb if the weights are smaller than that."


def _share_beside_images(model: Model) -> float:
    """SGLang keeps more back for a larger vision tower. It serves Gemma 3 and Llama 4 without theirs."""
    config = model.config
    if (tower := config.vision_config) is None or config.model_type.removesuffix("_text") in ("gemma3", "llama4"):
        return 1.0
    layers = tower.get("num_hidden_layers") or tower.get("vt_num_hidden_layers") or 24
    width = tower.get("hidden_size") or tower.get("vt_hidden_size") or 1024
    size = layers / 24 * (width / 1024) ** 2 if isinstance(layers, int) and isinstance(width, int) else 1.0
    return 0.95 * max(0.8, min(1.05, 1.1 - 0.1 * size))
