"""The level that an engine's plugin gives in SGLang's own /server_info, where it can even if it has no routes."""

import httpx
import msgspec

from aginfer.protocol import Support

ROUTE = "/server_info"
_TIMEOUT_S = 15.0


class _ServerInfo(msgspec.Struct):
    aginfer: Support | None = None


def support_in(reply: httpx.Response) -> Support | None:
    try:
        return msgspec.json.decode(reply.content, type=_ServerInfo).aginfer
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


async def announced_support(client: httpx.AsyncClient) -> Support | None:
    reply = await client.get(ROUTE, timeout=_TIMEOUT_S)
    if reply.is_server_error:
        reply.raise_for_status()
    return support_in(reply)
