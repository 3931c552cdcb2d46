"""A deployment as a running daemon has found it."""

import dataclasses
import math

import click
import httpx
import msgspec
from msgspec.structs import replace

from aginfer.lab.plan.choices import Disk
from aginfer.lab.plan.deployment import LOSSY_CODEC, Deployment, fp8_flag
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.kv import Kv, coded_gain, plain_kv
from aginfer.lab.plan.memory import Layout
from aginfer.lab.simulator.hardware import Hardware
from aginfer.option_types import http_url
from aginfer.protocol import TOKEN_HEADER, Support, codec_gain
from aginfer.scheduler.costs import SHORTEST_S
from aginfer.status.sizing import Sizing

_TIMEOUT_S = 10.0
_REFUSALS = {
    401: "refuses the request. Set AGINFER_TOKEN to its token",
    404: "has no /aginfer/sizing. Give the daemon's own address, without /v1, or upgrade it",
    503: "has no answer from its engine. Try again when its /ready passes",
}


def daemon_url(text: str) -> str:
    """Messages repeat it, so it must have no place for a secret."""
    if any(mark in http_url(text) for mark in "@?#"):
        raise click.BadParameter("it must have no user, password or query; set AGINFER_TOKEN for the daemon's token")
    return text


def read_sizing(url: str, token: str | None) -> Sizing:
    try:
        headers = {TOKEN_HEADER: token} if token else {}
        reply = httpx.get(f"{url.rstrip('/')}/aginfer/sizing", headers=headers, timeout=_TIMEOUT_S, trust_env=False)
    except httpx.HTTPError as error:
        raise PlanError(f"Cannot reach a daemon at {url}: {error}.") from None
    if not reply.is_success:
        raise PlanError(f"The server at {url} {_REFUSALS.get(reply.status_code, f'answers {reply.status_code}')}.")
    try:
        return msgspec.json.decode(reply.content, type=Sizing)
    except msgspec.DecodeError as error:
        raise PlanError(f"The server at {url} does not answer as a daemon of this release does: {error}.") from None


def unplanned(sizing: Sizing, layout: Layout | None, kv_bits: int) -> Deployment:
    """What there is to start from when the card is not named. Of a layout, only the model's KV and level count."""
    usual, gpu_bytes = Hardware(), sizing.bytes_per_token * codec_gain(sizing.codec, kv_bits)
    kv = layout.kv if layout else plain_kv(gpu_bytes, kv_bits) if gpu_bytes else None
    copied_bytes = gpu_bytes or (kv.bytes_per_token if kv else usual.kv_bytes_per_token)
    notes = ("Bytes are those of one GPU. Under tensor parallelism, pass --model.",) if kv else ()
    return Deployment(
        hardware=Hardware(dram_tokens=0, copy_token_s=usual.copy_token_s * copied_bytes / usual.kv_bytes_per_token),
        schedulers=sizing.replicas,
        support=layout.support if layout else sizing.support,
        kv_bits=kv_bits,
        kv=kv,
        codec="exact" if layout else sizing.codec,
        host_gains={},
        cost_sources=("assumed", "assumed"),
        notes=layout.model.notes if layout else notes,
    )


def observed(planned: Deployment, sizing: Sizing, mean_context_tokens: float) -> Deployment:
    """What the daemon knows replaces what was planned, but for a host tier that --ram-gb has sized."""
    tokens = {tier: size * sizing.replicas // planned.schedulers for tier, size in sizing.tokens.items()}
    dram_tokens = planned.hardware.dram_tokens or round(tokens.get("dram", 0) / sizing.support.host_gain)
    hardware = replace(planned.hardware, hbm_tokens=tokens["hbm"], dram_tokens=dram_tokens)
    hardware, prefill_source = _with_prefill(hardware, sizing)
    hardware, decode_source = _with_decode(hardware, sizing, sizing.context_tokens or mean_context_tokens)

    sources = prefill_source or planned.cost_sources[0], decode_source or planned.cost_sources[1]
    notes = [*planned.notes, "Keep the server's other flags."]
    if planned.kv_bits == 16:
        notes[-1] += " Its KV is taken to be of 16 bits: if it is FP8, pass --kv-cache-dtype fp8."
    if "assumed" in sources:
        notes.append(
            "An assumed cost is that of a 7B model on an H200, so the counts may be far out. "
            "Let the daemon see more traffic, with the engine reporting its hits, or pass --model and --gpu."
        )
    codec = planned.codec if sizing.codec == "none" else sizing.codec
    return dataclasses.replace(
        planned,
        hardware=hardware,
        stalled_groups=1.0 if prefill_source else planned.stalled_groups,
        support=planned.support if dram_tokens else Support("gated", "the server has no host tier"),
        codec=codec,
        host_gains=_host_gains(planned, sizing, codec) if dram_tokens else {codec: 1.0},
        cost_sources=sources,
        notes=tuple(notes),
    )


def in_fp8(seen: Deployment, kv: Kv | None, sizing: Sizing) -> Deployment:
    """The same server with FP8 KV. Without a model, `kv` is None, and its KV is taken to halve."""
    kv = kv or (plain_kv(seen.kv.bytes_per_token / 2, 8) if seen.kv else None)
    layout = seen.layout and dataclasses.replace(seen.layout, kv_bits=8)
    hardware = seen.hardware.in_fp8(seen.kv.bytes_per_token / kv.bytes_per_token if seen.kv and kv else 2.0)
    gains = {
        codec: layout.host_gain(codec) if layout else _copies(seen, sizing) * coded_gain(kv, codec)
        for codec in seen.host_gains
    }
    flags = *seen.sglang_flags, fp8_flag(layout)
    return dataclasses.replace(
        seen, hardware=hardware, kv_bits=8, kv=kv, layout=layout, host_gains=gains, sglang_flags=flags
    )


def disk_of(seen: Deployment, sizing: Sizing) -> Disk:
    if not seen.kv:
        return Disk()
    gb = sizing.replicas * seen.kv.coded_bytes_per_token(sizing.codec) / 1e9
    size_gb, read_s, write_s = (
        round(sizing.tokens.get("disk", 0) * gb, 3),
        sizing.disk_read_token_s,
        sizing.disk_write_token_s,
    )
    disk = Disk(size_gb, gb / read_s, gb / write_s) if read_s and write_s else Disk(size_gb)
    limit_gb = math.inf if sizing.disk_limit_gb_per_day is None else sizing.disk_limit_gb_per_day
    return dataclasses.replace(disk, write_gb_per_day=limit_gb if size_gb else None)


def _host_gains(planned: Deployment, sizing: Sizing, codec: str) -> dict[str, float]:
    if planned.layout:
        return {each: planned.layout.host_gain(each) for each in (codec, LOSSY_CODEC)}
    codecs = (codec, LOSSY_CODEC) if planned.kv else (codec,)
    return {each: _copies(planned, sizing) * coded_gain(planned.kv, each) for each in codecs}


def _copies(planned: Deployment, sizing: Sizing) -> float:
    """What the server gains by one copy a host alone."""
    return max(1.0, sizing.support.host_gain / coded_gain(planned.kv, sizing.codec))


def _with_prefill(hardware: Hardware, sizing: Sizing) -> tuple[Hardware, str | None]:
    if not sizing.knows_prefill:
        return hardware, None
    return replace(
        hardware,
        prefill_base_s=max(SHORTEST_S, sizing.costs.prefill_base_s),
        prefill_token_s=sizing.costs.prefill_token_s,
        prefill_square_s=sizing.costs.prefill_square_s,
        prefill_context_s=0.0,
    ), "fitted"


def _with_decode(hardware: Hardware, sizing: Sizing, context_tokens: float) -> tuple[Hardware, str | None]:
    if sizing.knows_decode:
        context_s = sizing.costs.decode_context_s + sizing.decode_request_s / context_tokens
        base_s, source = sizing.costs.decode_base_s, "fitted"
    elif sizing.reply_pace_s:
        factor = sizing.reply_pace_s / hardware.decode_step_s(context_tokens)
        base_s, context_s, source = factor * hardware.decode_base_s, factor * hardware.decode_context_s, "scaled"
    else:
        return hardware, None
    return replace(hardware, decode_base_s=max(SHORTEST_S, base_s), decode_context_s=context_s), source
