import asyncio
from types import SimpleNamespace

import anyio
import httpx
import pytest

from aginfer.link.client import control_client
from aginfer.protocol import ThresholdEvent
from aginfer_sglang.server.notifier import Notifier

URL = "http://127.0.0.1:1"


@pytest.fixture
def attempts(monkeypatch):
    """Each connection fails as one does under uvloop, now and then, when it is reset as it opens."""
    made = []

    async def connect(*_, **__):
        made.append(None)
        raise AttributeError("'NoneType' object has no attribute 'getpeername'")

    monkeypatch.setattr(anyio, "connect_tcp", connect)
    return made


def test_the_daemon_sees_a_network_error(attempts):
    client = control_client(SimpleNamespace(engine_url=URL, engine_kind="aginfer", token="t", engine_api_key=None))
    with pytest.raises(httpx.NetworkError, match="getpeername"):
        asyncio.run(client.get("/aginfer/state"))


def test_the_engine_goes_on_sending_webhooks(attempts):
    async def run():
        notifier = Notifier(URL, None)
        assert await notifier.fetch_thresholds() is None
        for _ in range(2):
            notifier.notify(ThresholdEvent())
        sending = asyncio.create_task(notifier.run())
        while len(attempts) < 3:
            assert not sending.done()
            await asyncio.sleep(0)

    asyncio.run(run())
