"""The options that describe the engine, and the list of loads."""

import functools
from collections.abc import Callable
from typing import Any

import click

from aginfer.lab.simulator.hardware import Hardware
from aginfer.option_types import SECONDS, FiniteRange
from aginfer.protocol import CODECS

_STEP = FiniteRange(min=1e-4)
_HARDWARE: dict[str, tuple[Any, str]] = {
    "hbm_tokens": (click.IntRange(min=1), "KV that the GPU holds."),
    "dram_tokens": (click.IntRange(min=1), "KV that host memory holds."),
    "disk_tokens": (click.IntRange(min=0), "KV that the disk holds. With 0 there is no disk tier."),
    "kv_bytes_per_token": (click.IntRange(min=1), "Uncoded. It serves to count what the disk is written."),
    "disk_write_gb_per_day": (FiniteRange(min=0), "A limit on that.  [default: none]"),
    "chunk_tokens": (click.IntRange(min=64), "The most that one step prefills."),
    "prefill_base_s": (_STEP, "Cost of a prefill step."),
    "prefill_token_s": (SECONDS, "Cost of each token prefilled."),
    "prefill_square_s": (SECONDS, "Times n^2 - c^2, to prefill from c tokens to n."),
    "prefill_context_s": (SECONDS, "GPU time for each cached token of the longest context in a prefill step."),
    "tokenize_token_s": (SECONDS, "CPU time for each prompt token, cached or not."),
    "decode_base_s": (_STEP, "Cost of a decode step."),
    "decode_context_s": (SECONDS, "Its cost for each token of context in the batch."),
    "copy_token_s": (SECONDS, "Time to copy a token between HBM and DRAM."),
    "disk_read_token_s": (SECONDS, "Time to read a token from disk."),
    "disk_write_token_s": (SECONDS, "Time to write one."),
    "control_delay_s": (SECONDS, "From an event to the policy's pass, and from the pass to the engine."),
}


def hardware_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command receives them as one argument, `hardware`."""

    @functools.wraps(command)
    def with_hardware(**values: Any) -> None:
        hardware = Hardware(**{name: values.pop(name) for name in _HARDWARE})
        command(hardware=hardware.coded(values.pop("kv_codec"), int(values.pop("kv_bits"))), **values)

    about = "The sizes and costs of DRAM and disk are given uncoded."
    click.option("--kv-codec", type=click.Choice(CODECS), default="none", help=about)(with_hardware)
    click.option("--kv-bits", type=click.Choice(["16", "8"]), default="16", help="Of the KV in HBM.")(with_hardware)
    for name, (kind, text) in reversed(_HARDWARE.items()):
        flag = "--" + name.replace("_", "-")
        click.option(flag, type=kind, default=getattr(Hardware(), name), help=text)(with_hardware)
    return with_hardware


def read_loads(_context: click.Context, _param: click.Parameter, given: tuple[str, ...]) -> list[int]:
    try:
        loads = sorted({int(word) for text in given for word in text.split(",")})
    except ValueError:
        loads = [0]
    if loads[0] < 1:
        raise click.BadParameter("expected whole numbers from 1 up, such as 48 or 12,24,48")
    return loads
