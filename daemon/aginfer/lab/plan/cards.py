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
    has_fp8: bool = True


# From NVIDIA's aiconfigurator: github.com/ai-dynamo/aiconfigurator, src/aiconfigurator/systems/, in the file named.
# The one change is the A100's link to its peers, which that file counts in both directions.
CARDS = (
    Card("A100", 80, 2.039, 312, 32, 300, has_fp8=False),  # a100_sxm.yaml
    Card("L40S", 45, 0.864, 362, 32, 32),  # l40s.yaml
    Card("H100", 80, 3.35, 989, 64, 450),  # h100_sxm.yaml
    Card("H200", 141, 4.8, 989, 64, 450),  # h200_sxm.yaml
    Card("RTX-PRO-6000", 95.6, 1.792, 468, 64, 64),  # rtx_pro_6000_server.yaml
    Card("B200", 180, 8.0, 2250, 128, 900),  # b200_sxm.yaml
    Card("B300", 268.6, 7.75, 2250, 128, 900),  # b300_sxm.yaml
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
    return re.sub(r"NVIDIA|SXM\d?|80 ?GB|HBM3E?|[\W_]", "", name.upper())
