"""What a plan compares on one deployment: stock SGLang, aginfer, and each with one thing added."""

import dataclasses
import math
from dataclasses import dataclass

from msgspec.structs import replace

from aginfer.lab.plan.deployment import LOSSY_CODEC, Deployment
from aginfer.lab.plan.kv import coded_gain
from aginfer.lab.plan.trial import Arm
from aginfer.lab.simulator.hardware import Hardware
from aginfer.rules import UNLIMITED

_USUAL = Hardware()
DISK_GB_PER_S = round(_USUAL.kv_bytes_per_token / _USUAL.disk_read_token_s / 1e9, 1)
"""The simulator's disk reads this fast."""
_ORDERS = {
    "first_come": ("first come", "write-back", "fcfs"),
    "shortest_first": ("shortest first", "tuned-stock", "shortest-prefill-first"),
    "hrrn": ("hrrn", "hrrn", "hrrn"),
}
"""Each of SGLang's queue orders: its label, the simulator's policy and its --schedule-policy."""
_TRIED_DISK_RATIO = 4
"""Without --disk-gb, the disk that is tried holds this many times what memory does."""


@dataclass(frozen=True)
class Disk:
    """Of one machine."""

    size_gb: float = 0.0
    read_gb_per_s: float = DISK_GB_PER_S
    write_gb_per_s: float | None = None
    """None for as much slower than its reads as the simulator's disk is."""
    write_gb_per_day: float | None = None
    """None for the default limit, which is the size of the file system and so at least `size_gb`."""


@dataclass(frozen=True)
class Choice:
    name: str
    label: str
    arm: Arm | None
    flags: tuple[str, ...] = ()
    """Those of `aginfer serve` that add it, or for stock SGLang those that it is started with."""
    why_not: str | None = None


def stock_choices(deployment: Deployment) -> list[Choice]:
    host_tier = "--enable-hierarchical-cache", "--hicache-write-policy=write_back", "--page-size=64"
    return [
        Choice(
            f"sglang_{name}",
            f"SGLang, {label}",
            Arm(policy, deployment.hardware, stalled_groups=deployment.stalled_groups),
            (*host_tier, f"--schedule-policy={order}"),
        )
        for name, (label, policy, order) in _ORDERS.items()
    ]


def default_choice(deployment: Deployment) -> Choice:
    flags = () if deployment.codec in ("exact", "none") else (f"--kv-codec={deployment.codec}",)
    return Choice("aginfer", "aginfer", _aginfer(deployment, _in_host(deployment, deployment.codec)), flags)


def codec_choice(deployment: Deployment) -> Choice:
    label, gains = f"+ the {LOSSY_CODEC} codec", deployment.host_gains
    if deployment.codec not in ("exact", "none"):
        return Choice("codec", label, None, why_not="the server has a lossy codec already")
    if LOSSY_CODEC not in gains:
        return Choice("codec", label, None, why_not="it needs the plugin. Pass --model, --gpu and --ram-gb for that")
    if gains[LOSSY_CODEC] <= gains[deployment.codec]:
        return Choice("codec", label, None, why_not="it does not apply to this model's pools")
    arm = _aginfer(deployment, _in_host(deployment, LOSSY_CODEC))
    return Choice("codec", label, arm, (f"--kv-codec={LOSSY_CODEC}",))


def disk_choices(deployment: Deployment, disk: Disk, best_stock: Choice) -> list[Choice]:
    """Stock SGLang cannot limit a disk's wear, so it is set beside aginfer with no limit."""
    if deployment.support.level != "managed":
        return [Choice("disk", "+ a disk", None, why_not="it needs the managed level")]
    if not (kv := deployment.kv):
        return [Choice("disk", "+ a disk", None, why_not="a token's size is unknown. Pass --model")]
    ours, coded_bytes = _in_host(deployment, deployment.codec), kv.coded_bytes_per_token(deployment.codec)
    sharers = max(1, deployment.schedulers // deployment.nodes)
    tried_gb = _TRIED_DISK_RATIO * (ours.hbm_tokens + ours.dram_tokens) * sharers * coded_bytes / 1e9
    size_gb = disk.size_gb or round(tried_gb, 1 - math.floor(math.log10(tried_gb)))
    limit_gb = size_gb if disk.write_gb_per_day is None else disk.write_gb_per_day
    write_gb_per_s = disk.write_gb_per_s or disk.read_gb_per_s * _USUAL.disk_read_token_s / _USUAL.disk_write_token_s

    def with_disk(hardware: Hardware, token_bytes: float, gb_per_day: float) -> Hardware:
        return replace(
            hardware,
            kv_bytes_per_token=max(1, round(token_bytes)),
            disk_tokens=int(size_gb * 1e9 / sharers / token_bytes),
            disk_read_token_s=sharers * token_bytes / (disk.read_gb_per_s * 1e9),
            disk_write_token_s=sharers * token_bytes / (write_gb_per_s * 1e9),
            disk_write_gb_per_day=None if gb_per_day == math.inf else gb_per_day / sharers,
        )

    def choice(name: str, label: str, gb_per_day: float, *flags: str) -> Choice:
        arm = _aginfer(deployment, with_disk(ours, coded_bytes, gb_per_day))
        return Choice(name, label, arm, (f"--disk-gb={size_gb:.8g}", *flags))

    label, lifted = f"+ {size_gb:,.8g} GB of disk", f"--disk-write-gb-per-day={UNLIMITED}"
    if limit_gb == math.inf:
        choices = [choice("disk", label, math.inf, lifted)]
    else:
        given = () if disk.write_gb_per_day is None else (f"--disk-write-gb-per-day={limit_gb:.8g}",)
        choices = [
            choice("disk", label, limit_gb, *given),
            choice("unlimited_disk", "+ that, with any wear", math.inf, lifted),
        ]
    assert best_stock.arm
    stock = dataclasses.replace(best_stock.arm, hardware=with_disk(deployment.hardware, kv.bytes_per_token, math.inf))
    storage = "--hicache-storage-backend=file", "--hicache-storage-prefetch-policy=wait_complete"
    return [*choices, Choice("sglang_disk", f"SGLang {label}", stock, (*best_stock.flags, *storage))]


def _in_host(deployment: Deployment, codec: str) -> Hardware:
    hardware, smaller = deployment.hardware, coded_gain(deployment.kv, codec)
    dram_tokens = round(hardware.dram_tokens * deployment.host_gains[codec])
    return replace(hardware, dram_tokens=dram_tokens, copy_token_s=hardware.copy_token_s / smaller)


def _aginfer(deployment: Deployment, hardware: Hardware) -> Arm:
    level = deployment.support.level
    policy = "gated" if level == "gated" else "aginfer"
    return Arm(policy, hardware, ("migrations",) if level == "hinted" else (), deployment.stalled_groups)
