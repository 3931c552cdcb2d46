"""The ports to listen on, and an engine that is already running."""

import errno
import socket

import httpx
import msgspec

from aginfer.cli.doctor.finding import Finding
from aginfer.cli.doctor.level import level_finding
from aginfer.control_token import MISMATCH_FIX, token_for
from aginfer.link import stock
from aginfer.protocol import PROTOCOL, TOKEN_HEADER, EngineState, SupportLevel

_TIMEOUT_S = 15.0


class _Versioned(msgspec.Struct):
    protocol: object


def check_port(host: str, port: int, flag: str) -> Finding:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        fix = "give --host an address of this machine"
        if error.errno == errno.EADDRINUSE:
            fix = f"choose another with {flag}, or stop the process that `ss -ltnp sport = :{port}` names"
        elif error.errno == errno.EACCES:
            fix = f"choose one above 1023 with {flag}"
        cause = (error.strerror or "").partition(" (while")[0]
        return Finding("FAIL", "ports", f"cannot listen on {host}:{port}: {cause}", fix)
    return Finding("ok", "ports", f"{host}:{port} is free")


def check_engine(url: str, token: str | None, api_key: str | None, required: SupportLevel | None = None) -> Finding:
    def failure(cause: str, fix: str) -> Finding:
        return Finding("FAIL", "engine", f"{httpx.URL(url).copy_with(userinfo=b'')} {cause}", fix)

    headers = {TOKEN_HEADER: token_for(url, token) or ""} | ({"authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT_S, trust_env=False) as client:
            reply = client.get("/aginfer/state")
            said = stock.support_in(client.get(stock.SERVER_INFO)) if reply.status_code in (404, 405) else None
    except httpx.HTTPError as error:
        return failure(f"does not answer: {error!r}", "check the address, and that the engine has finished starting")
    if said and said.level == "gated":
        return level_finding(said, required)
    if reply.status_code in (404, 405):
        fix = (
            "install aginfer beside SGLang, and start it with `aginfer engine` or with AGINFER_NOTIFY_URL set.\n"
            "The URL takes no /v1, and SGLANG_PLUGINS, if set, must list aginfer"
        )
        return failure("has no aginfer plugin", fix)
    if reply.status_code in (401, 403):
        return failure("refuses the token", f"{MISMATCH_FIX}, and pass SGLang's --api-key as --engine-api-key")
    if not reply.is_success:
        return failure(f"answers HTTP {reply.status_code}", "see the engine's log")
    try:
        if (protocol := msgspec.json.decode(reply.content, type=_Versioned).protocol) != PROTOCOL:
            return failure(f"speaks protocol {protocol!r}, not {PROTOCOL}", "install one aginfer release on both sides")
        state = msgspec.json.decode(reply.content, type=EngineState)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return failure(f"is not an aginfer engine: {error}", "check the address")
    tiers = dict.fromkeys(tier for rank in state.ranks for tier in rank.tiers)
    if (level := level_finding(state.support, required)).level == "FAIL":
        return level
    cause = f"the plugin answers, with the tiers {', '.join(tiers)}. The level is {state.support}"
    return Finding(level.level, "engine", cause)
