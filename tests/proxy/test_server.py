import asyncio

import httpx
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route

from aginfer.proxy.server import App, Uploads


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


class Sender:
    def __init__(self, uploads):
        self._messages = asyncio.Queue()
        self.reading = asyncio.create_task(uploads.read(Request({"type": "http", "headers": []}, self._messages.get)))

    def send(self, size, more=True):
        self._messages.put_nowait({"type": "http.request", "body": bytes(size), "more_body": more})
        return asyncio.ensure_future(asyncio.sleep(0))

    async def leave(self):
        self._messages.put_nowait({"type": "http.disconnect"})
        with pytest.raises(ClientDisconnect):
            await self.reading

    async def refusal(self):
        with pytest.raises(HTTPException) as caught:
            await self.reading
        return caught.value.status_code


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_past_the_cap_the_largest_body_is_dropped(ends_meanwhile):
    async def run():
        uploads = Uploads(100, 3600)
        large, middling, small = (Sender(uploads) for _ in range(3))
        await large.send(60)
        await middling.send(40)
        await asyncio.gather(small.send(1, more=False), large.send(1, more=not ends_meanwhile))
        assert await small.reading == bytes(1) and await large.refusal() == 429
        await middling.send(60, more=False)
        assert await middling.reading == bytes(100)

    asyncio.run(run())


def test_every_way_to_end_gives_its_room_back():
    async def run():
        uploads = Uploads(100, 0.05)
        await (stalled := Sender(uploads)).send(45)
        assert await stalled.refusal() == 408
        (gone := Sender(uploads)).send(45)
        await gone.leave()
        (too_large := Sender(uploads)).send(45)
        too_large.send(56)
        assert await too_large.refusal() == 413
        await (whole := Sender(uploads)).send(100, more=False)
        assert await whole.reading == bytes(100)

    asyncio.run(run())
