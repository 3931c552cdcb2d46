"""The sizes and costs of the engine that is modelled."""

from msgspec.structs import replace

from aginfer.protocol import codec_gain
from aginfer.scheduler.costs import Costs

PAGE_TOKENS = 64


class Hardware(Costs, frozen=True, kw_only=True):
    """The defaults are SGLang 1.0.1 with FlashAttention-3 on an H200, serving the shape of Qwen2.5-7B."""

    hbm_tokens: int = 250_000
    dram_tokens: int = 500_000
    disk_tokens: int = 0
    kv_bytes_per_token: int = 56 * 1024
    host_gain: float = 1.0
    """How many times smaller a codec makes KV in DRAM and on disk. The sizes and costs here already allow for it."""
    disk_write_gb_per_day: float | None = None
    chunk_tokens: int = 8192
    prefill_base_s: float = 0.008
    prefill_token_s: float = 1.75e-5
    prefill_square_s: float = 4.24e-10
    prefill_context_s: float = 0.2e-6
    tokenize_token_s: float = 2.5e-6
    decode_base_s: float = 0.0043
    decode_context_s: float = 1.36e-8
    copy_token_s: float = 1.2e-6
    load_drag: float = 0.15
    """The share by which a decode step is longer while a load runs beside it."""
    disk_read_token_s: float = 2.6e-5
    disk_write_token_s: float = 3.8e-5
    control_delay_s: float = 0.005

    @property
    def host_bytes_per_token(self) -> float:
        return self.kv_bytes_per_token / self.host_gain

    def coded(self, codec: str, kv_bits: int = 16, value_tile: int = 128) -> "Hardware":
        """The same bytes of DRAM and disk under --kv-codec, with transfers quicker by as much."""
        gain = codec_gain(codec, kv_bits, value_tile)
        sizes = {name: round(getattr(self, name) * gain) for name in ("dram_tokens", "disk_tokens")}
        names = "copy_token_s", "disk_read_token_s", "disk_write_token_s"
        return replace(self, host_gain=gain, **sizes, **{name: getattr(self, name) / gain for name in names})

    def in_fp8(self, gain: float = 2.0) -> "Hardware":
        """The same bytes of memory, with KV that is smaller by `gain` on the GPU too."""
        sizes = {name: round(getattr(self, name) * gain) for name in ("hbm_tokens", "dram_tokens")}
        return replace(
            self, **sizes, decode_context_s=self.decode_context_s / gain, copy_token_s=self.copy_token_s / gain
        )

    @property
    def idle_costs(self) -> Costs:
        """As a client sees them, to whom tokenizing is part of the prefill."""
        costs = Costs(**{name: getattr(self, name) for name in Costs.__struct_fields__})
        return replace(costs, prefill_context_s=self.prefill_context_s + self.tokenize_token_s)
