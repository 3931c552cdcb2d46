"""A deployment as a running daemon has found it."""

import dataclasses
from collections.abc import Sequence

import click
import httpx
import msgspec
from msgspec.structs import replace

from aginfer.lab.plan.deployment import Deployment
from aginfer.lab.plan.errors import PlanError
from aginfer.lab.plan.model import Model
from aginfer.lab.plan.replies import decode_factor
from aginfer.lab.simulator.hardware import Hardware
from aginfer.option_types import http_url
from aginfer.protocol import TOKEN_HEADER, Support
from aginfer.recording import Line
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


def unplanned(sizing: Sizing, model: Model | None) -> Deployment:
    """What there is to start from when the card is not named."""
    usual = Hardware()
    size_bytes = model.kv.bytes_per_token if model else sizing.bytes_per_token
    copied_bytes = sizing.bytes_per_token or size_bytes or usual.kv_bytes_per_token
    notes = model.notes if model else ("Bytes are those of one GPU. Under tensor parallelism, pass --model.",)
    return Deployment(
        hardware=Hardware(dram_tokens=0, copy_token_s=usual.copy_token_s * copied_bytes / usual.kv_bytes_per_token),
        replicas=sizing.replicas,
        support=model.support if model else sizing.support,
        disk_bytes_per_token=size_bytes or None,
        kv=model.kv if model else None,
        cost_sources=("assumed", "assumed"),
        notes=notes if size_bytes else (),
    )


def observed(planned: Deployment, sizing: Sizing, replies: Sequence[Line]) -> Deployment:
    """What the daemon knows replaces what was planned, but for a host tier that --ram-gb has sized."""
    parts = planned.replicas // sizing.replicas
    tokens = {tier: size // parts for tier, size in sizing.tokens.items()}
    dram_tokens = planned.hardware.dram_tokens or tokens.get("dram", 0)
    hardware = replace(planned.hardware, hbm_tokens=tokens["hbm"], dram_tokens=dram_tokens)
    hardware, prefill_source = _with_prefill(hardware, sizing)
    hardware, decode_source = _with_decode(hardware, sizing, replies, parts)

    sources = prefill_source or planned.cost_sources[0], decode_source or planned.cost_sources[1]
    notes = [*planned.notes, "The server is taken to lack FP8 KV yet. Keep its other flags."]
    if "assumed" in sources:
        notes.append(
            "An assumed cost is that of a 7B model on an H200, so the counts may be far out. "
            "Let the daemon see more traffic, and pass its recording as --trace. Or pass --model and --gpu."
        )
    size_bytes = planned.disk_bytes_per_token or 0
    if planned.kv and sizing.codec != "none":
        coded = hardware.coded(sizing.codec, planned.kv.bits, planned.kv.value_tile)
        size_bytes = round(size_bytes * coded.host_bytes_per_token / hardware.host_bytes_per_token)
    is_coded = sizing.codec != "none" and not planned.hardware.dram_tokens
    paces_s = sizing.disk_read_token_s, sizing.disk_write_token_s
    return dataclasses.replace(
        planned,
        hardware=hardware,
        support=planned.support if dram_tokens else Support("gated", "the server has no host tier"),
        disk_gb=round(tokens.get("disk", 0) * planned.replicas * size_bytes / 1e9, 3),
        disk_bytes_per_token=size_bytes if is_coded else planned.disk_bytes_per_token,
        is_coded=is_coded,
        disk_token_s=paces_s if all(paces_s) else None,
        cost_sources=sources,
        notes=tuple(notes),
    )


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


def _with_decode(
    hardware: Hardware, sizing: Sizing, replies: Sequence[Line], replicas: int
) -> tuple[Hardware, str | None]:
    if sizing.knows_decode:
        base_s, context_s, source = sizing.costs.decode_base_s, sizing.costs.decode_context_s, "fitted"
    elif factor := decode_factor(replies, hardware, replicas):
        base_s, context_s, source = factor * hardware.decode_base_s, factor * hardware.decode_context_s, "scaled"
    else:
        return hardware, None
    return replace(hardware, decode_base_s=max(SHORTEST_S, base_s), decode_context_s=context_s), source
