"""The sizes and costs of the engine that is modelled."""

from msgspec import Struct

from aginfer.bench.costs import IdleCosts

PAGE_TOKENS = 64


class Hardware(Struct, frozen=True, kw_only=True):
    """The defaults are SGLang 1.0.1 with Triton attention on an H200, serving the shape of Qwen2.5-7B."""

    hbm_tokens: int = 250_000
    dram_tokens: int = 500_000
    disk_tokens: int = 0
    chunk_tokens: int = 8192
    prefill_base_s: float = 0.02
    prefill_token_s: float = 2.05e-5
    prefill_square_s: float = 1.54e-9
    prefill_context_s: float = 0.7e-6
    tokenize_token_s: float = 1.5e-6
    decode_base_s: float = 0.0055
    decode_context_s: float = 1.9e-8
    copy_token_s: float = 1.2e-6
    disk_read_token_s: float = 2.6e-5
    disk_write_token_s: float = 3.8e-5
    control_delay_s: float = 0.005

    @property
    def idle_costs(self) -> IdleCosts:
        return IdleCosts(
            prefill_base_s=self.prefill_base_s,
            prefill_token_s=self.prefill_token_s,
            prefill_square_s=self.prefill_square_s,
            prefill_context_s=self.prefill_context_s + self.tokenize_token_s,
            decode_base_s=self.decode_base_s,
            decode_context_s=self.decode_context_s,
        )
