import asyncio

import httpx
import pytest
from starlette.responses import Response

from aginfer_sglang.server.browsers import without_foreign_pages


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("http://localhost:3000", 200),
        ("https://app.localhost", 200),
        ("http://[::1]:3000", 200),
        ("http://localhost.example", 403),
        ("https://site.example", 403),
        ("null", 403),
    ],
)
@pytest.mark.parametrize("site", [{}, {"sec-fetch-site": "cross-site"}])
def test_only_a_page_of_this_host_may_call(origin, status, site):
    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(without_foreign_pages(Response()))) as client:
            return await client.get("http://127.0.0.1/v1/models", headers={"origin": origin} | site)

    assert asyncio.run(ask()).status_code == status
