"""The client for control traffic to the engine."""

import httpx

from aginfer.control_token import token_for
from aginfer.protocol import TOKEN_HEADER
from aginfer.settings import Settings


class _Transport(httpx.AsyncHTTPTransport):
    """Under uvloop, a connection that is reset as it opens makes httpx raise errors that are not its own."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except httpx.HTTPError:
            raise
        except Exception as error:
            raise httpx.NetworkError(repr(error)) from error


def control_client(settings: Settings) -> httpx.AsyncClient:
    headers = {"content-type": "application/json"}
    if settings.engine_kind != "stock" and (token := token_for(settings.engine_url, settings.token)):
        headers[TOKEN_HEADER] = token
    if settings.engine_api_key:
        headers["authorization"] = f"Bearer {settings.engine_api_key}"
    # SGLang closes a connection that idles for 5 s, so ours must expire first.
    transport = _Transport(limits=httpx.Limits(keepalive_expiry=2.0), trust_env=False)
    # Errors quote the URL, and are logged, so a password in it travels apart.
    url = httpx.URL(settings.engine_url)
    return httpx.AsyncClient(
        base_url=url.copy_with(userinfo=b""),
        auth=(url.username, url.password) if url.userinfo else None,
        headers=headers,
        timeout=None,
        transport=transport,
        trust_env=False,
    )
