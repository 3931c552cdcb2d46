import asyncio

import httpx
import pytest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from aginfer.proxy.app import App


async def refuse(_):
    raise HTTPException(429, "full")


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "/full", 429), ("GET", "/full", 405), ("POST", "/absent", 404)],
)
def test_the_routers_refusals_have_the_same_form_as_a_handlers(method, path, status):
    async def ask():
        transport = httpx.ASGITransport(App([Route("/full", refuse, methods=["POST"])]))
        async with httpx.AsyncClient(transport=transport, base_url="http://daemon") as client:
            return await client.request(method, path)

    reply = asyncio.run(ask())
    error = reply.json()["error"]
    assert reply.status_code == error["code"] == status and error["message"].startswith("aginfer: ")
