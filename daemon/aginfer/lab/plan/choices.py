"""What a plan compares: SGLang alone, aginfer, and aginfer with one thing added."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from aginfer.lab.plan.deployment import Deployment
from aginfer.lab.plan.trial import Arm
from aginfer.lab.simulator.hardware import Hardware

STOCK = "sglang_first_come", "sglang_shortest_first"
_CODEC = "q6"
_TRIED_DISK_RATIO = 4
"""Without --disk-gb, the disk that is tried holds this many times what memory does."""


@dataclass(frozen=True)
class Choice:
    name: str
    label: str
    arm: Arm | None
    flags: tuple[str, ...] = ()
    """Those of `aginfer serve` that add it."""
    why_not: str | None = None


def choices_for(deployment: Deployment) -> list[Choice]:
    hardware = deployment.hardware
    return [
        Choice(STOCK[0], "SGLang, first come", Arm("write-back", hardware)),
        Choice(STOCK[1], "SGLang, shortest first", Arm("tuned-stock", hardware)),
        Choice("aginfer", "aginfer", _aginfer(deployment, hardware)),
        _fp8(deployment),
        _codec(deployment),
        _disk(deployment),
    ]


def _aginfer(deployment: Deployment, hardware: Hardware) -> Arm:
    match deployment.support.level:
        case "gated":
            return Arm("gated", hardware)
        case "hinted":
            return Arm("aginfer", hardware, ("migrations",))
        case "managed":
            return Arm("aginfer", hardware)


def _fp8(deployment: Deployment) -> Choice:
    kv, layout, label = deployment.kv, deployment.layout, "+ FP8 KV"
    if kv and kv.bits == 8:
        return Choice("fp8_kv", label, None, why_not="the checkpoint has it already")
    gain = kv.bytes_per_token / kv.in_fp8().bytes_per_token if kv else 2.0
    dtype = "fp8_e5m2" if layout and not layout.card.has_fp8 else "fp8_e4m3"
    hardware = deployment.hardware.in_fp8(gain)
    return Choice("fp8_kv", label, _aginfer(deployment, hardware), ("--", f"--kv-cache-dtype={dtype}"))


def _codec(deployment: Deployment) -> Choice:
    kv, label = deployment.kv, f"+ the {_CODEC} codec"
    if why_not := "the server has one already" if deployment.is_coded else _needs_managed(deployment):
        return Choice("codec", label, None, why_not=why_not)
    hardware = deployment.hardware.coded(_CODEC, kv.bits, kv.value_tile) if kv else deployment.hardware.coded(_CODEC)
    return Choice("codec", label, _aginfer(deployment, hardware), (f"--kv-codec={_CODEC}",))


def _disk(deployment: Deployment) -> Choice:
    hardware, replicas, size_bytes = deployment.hardware, deployment.replicas, deployment.disk_bytes_per_token
    if (why_not := _needs_managed(deployment)) or not size_bytes:
        return Choice("disk", "+ a disk", None, why_not=why_not or "a token's size is unknown. Pass --model")
    tried_gb = _TRIED_DISK_RATIO * (hardware.hbm_tokens + hardware.dram_tokens) * replicas * size_bytes / 1e9
    disk_gb = deployment.disk_gb or round(tried_gb, 1 - math.floor(math.log10(tried_gb)))
    # The replicas share the disk. Its writes are as much slower than its reads as the simulator's are.
    read_s = replicas * size_bytes / (deployment.disk_gb_per_s * 1e9)
    write_s = read_s * hardware.disk_write_token_s / hardware.disk_read_token_s
    read_s, write_s = deployment.disk_token_s or (read_s, write_s)
    hardware = replace(
        hardware,
        kv_bytes_per_token=size_bytes,
        disk_tokens=int(disk_gb * 1e9 / replicas / size_bytes),
        disk_read_token_s=read_s,
        disk_write_token_s=write_s,
    )
    label = f"+ {disk_gb:,.8g} GB of disk"
    return Choice("disk", label, _aginfer(deployment, hardware), (f"--disk-gb={disk_gb:.8g}",))


def _needs_managed(deployment: Deployment) -> str | None:
    if deployment.support.level == "managed":
        return None
    is_planned = deployment.layout and deployment.hardware.dram_tokens
    return "it needs the managed level" + ("" if is_planned else ". Pass --model, --gpu and --ram-gb to plan for that")
