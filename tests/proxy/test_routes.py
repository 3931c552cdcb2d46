import asyncio
import json
import time
from unittest.mock import Mock

import httpx
import pytest

from aginfer.proxy.journal import Journal
from aginfer.proxy.routes import Proxy
from aginfer.proxy.server import App
from aginfer.scheduler.tracker import Tracker
from harness.apis import ROUTES, request_body

LIMITS = {"max_upload_mib": 1, "upload_timeout_s": 60, "max_held_mib": 1, "target_wait_s": 60}


def relay_through_a_gate(route, body, gates_rank, takes_orders=True):
    """Returns the turn's limit and rank as the gate saw them, and the rank header and body that the engine got."""
    tracker, seen = Tracker(3600, 10, 60), []

    def submit(turn, tell):
        seen.extend([turn.max_output_tokens, turn.dp_rank])
        turn.dp_rank = gates_rank if turn.dp_rank is None else turn.dp_rank
        turn.admitted_at = time.monotonic()
        tell("admitted")

    async def forward(scope, content, client, progress):
        seen.extend([progress.to_engine.get("x-data-parallel-rank"), json.loads(content)])
        await client.begin(200, [])
        await client.end()

    async def ask():
        settings = Mock(engine_api_key=None, allow_origins=None, host="::1", **LIMITS)
        loop = Mock(tracker=tracker, submit=submit, takes_orders=takes_orders, last_view=None)
        proxy = Proxy(settings, loop, Mock(forward=forward), Mock(), Journal(loop, []), None)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(App(proxy.routes()))) as client:
            assert (await client.post(f"http://daemon{route}", json=body)).is_success

    asyncio.run(ask())
    return seen


@pytest.mark.parametrize("takes_orders", [True, False])
@pytest.mark.parametrize("route", ROUTES)
def test_a_turn_goes_to_the_gates_rank_unless_its_client_names_one(route, takes_orders):
    body = request_body(route, "Hello", 9)
    assert relay_through_a_gate(route, body, None, takes_orders) == [9, None, None, body]
    in_body = {"routed_dp_rank": 0} if route == "/generate" and not takes_orders else {}
    assert relay_through_a_gate(route, body, 0, takes_orders) == [9, None, "0", body | in_body]
    named = body | {"routed_dp_rank": 1}
    assert relay_through_a_gate(route, named, 0, takes_orders) == [9, 1, None, named]
