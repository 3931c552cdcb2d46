"""The GPUs that are known by name."""

import re
from dataclasses import dataclass, replace

from aginfer.lab.plan.errors import PlanError


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float
    memory_tb_per_s: float
    tflops: float
    """Dense, in BF16. Data sheets often give twice this, for sparse matrices."""
    host_gb_per_s: float = 32.0
    peer_gb_per_s: float = 32.0
    """Both are in one direction. The defaults are PCIe 4."""
    capability: int = 90
    """CUDA's compute capability, times ten. SGLang picks its kernels by it, and they decide some sizes."""

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def is_blackwell(self) -> bool:
        return self.capability >= 100

    @property
    def has_trtllm_kernels(self) -> bool:
        """Blackwell for data centres has them, and the workstation's does not."""
        return 100 <= self.capability < 110


# From NVIDIA's aiconfigurator: github.com/ai-dynamo/aiconfigurator, src/aiconfigurator/systems/. A link that it counts
# in both directions is halved, every host is taken to be on PCIe 5 at best, and the memory's bandwidth is that of the
# B200 on an HGX board and of the RTX PRO 6000's Server Edition.
CARDS = (
    Card("A100", 80, 2.039, 312, 32, 300, 80),
    Card("L40S", 45, 0.864, 362, 32, 32, 89),
    Card("H100", 80, 3.35, 989, 64, 450, 90),
    Card("H200", 141, 4.8, 989, 64, 450, 90),
    Card("RTX-PRO-6000", 95.6, 1.597, 468, 64, 64, 120),
    Card("B200", 180, 7.7, 2250, 64, 900, 100),
    Card("B300", 268.6, 7.75, 2250, 64, 900, 103),
)
NAMES = ", ".join(card.name for card in CARDS)
_FLAGS = {
    "memory_gib": "--gpu-gib (its memory)",
    "memory_tb_per_s": "--gpu-tb-per-s (its memory's bandwidth)",
    "tflops": "--gpu-tflops (dense BF16)",
}


def find_card(name: str, **figures: float | None) -> Card:
    """The figures complete a card that is not in the table, and override one that is."""
    given = {field: figure for field, figure in figures.items() if figure is not None}
    card = next((card for card in CARDS if _plain(card.name) == _plain(name)), None)
    if card is None and (missing := [flag for field, flag in _FLAGS.items() if field not in given]):
        raise PlanError(f"The card {name!r} is not among {NAMES}. Pass its figures: {', '.join(missing)}.")
    return replace(card or Card(name, 0, 0, 0), **given)  # type: ignore[arg-type]


def _plain(name: str) -> str:
    """So that what nvidia-smi prints will do. A PCIe or NVL card is another card, and keeps that word."""
    return re.sub(r"NVIDIA|SXM\d?|80 ?GB|HBM3E?|BLACKWELL|SERVER EDITION|[\W_]", "", name.upper())
