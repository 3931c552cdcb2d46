"""The lines with which `aginfer serve` ends its start."""

import sys
from urllib.parse import quote

import httpx
import msgspec

from aginfer.protocol import TOKEN_HEADER, EngineState

_TIER_NAMES = {"hbm": "HBM", "dram": "DRAM", "disk": "disk"}


async def summary(url: str, token: str, is_token_chosen: bool) -> str:
    async with httpx.AsyncClient(base_url=url, headers={TOKEN_HEADER: token}, trust_env=False) as daemon:
        health = (await daemon.get("/health")).raise_for_status().json()
        state = msgspec.json.decode((await daemon.get("/aginfer/state")).raise_for_status().content, type=EngineState)
    tiers = [
        f"{name} {tokens:,}"
        for tier, name in _TIER_NAMES.items()
        if (tokens := sum(rank.tiers[tier].capacity_tokens for rank in state.ranks if tier in rank.tiers))
    ]
    lines = {
        "Base URL": f"{url}/v1",
        "Level": f"{health['level']}: {health['level_reason']}",
        "Tiers": f"{', '.join(tiers)} tokens",
        "Live page": f"{url}/",
    }
    if limit_bytes := sum(rank.disk_limit_bytes_per_day or 0 for rank in state.ranks):
        lines["Disk wear"] = (
            f"at most {round(limit_bytes / 1e9, 1):,g} GB a day; --disk-write-gb-per-day unlimited lifts that"
        )
    # Whatever is not a terminal may be a log. An operator who chose the token has no need to see it.
    if not is_token_chosen and sys.stdout.isatty():
        lines["Live page"] += f"#token={quote(token)}"
    elif not is_token_chosen:
        lines["Token"] = "run `aginfer token` to see it"
    return "\n".join(["", "aginfer is ready.", *(f"  {label:<11}{text}" for label, text in lines.items()), ""])
