"""The proxy: all five routes reach the engine and own KV, answers are the engine's own, and a client may leave."""

import asyncio

from harness.apis import ROUTES, request_body, words
from harness.clients import tokens
from harness.daemons import stack
from harness.engines import shared_engine
from harness.overload import UNENDING_TEXT
from harness.stages import main, until

SURELY_UNFINISHED_TOKENS = 3500


async def stage_every_route_owns_kv():
    async with stack(shared_engine()) as (daemon, engine):
        for route in ROUTES:
            for stream in (False, True):
                name, body = f"{route}:{stream}", request_body(route, words(200), stream=stream)
                # The body names the program on one pass and the header on the other.
                named = {"headers": {"x-aginfer-program": name}} if stream else {}
                reply = await daemon.post(route, json=body if stream else body | {"program_id": name}, **named)
                assert reply.status_code == 200, reply.text
                assert reply.headers["x-aginfer-program"] == name and reply.headers["x-aginfer-wait-ms"].isdigit()
                assert reply.headers["content-type"].startswith("text/event-stream" if stream else "application/json")
                assert 192 <= await engine.resident(name) <= 256, name
                program = (await daemon.programs())[name]
                assert (program["state"], program["turns"]) == ("acting", 1)
                if not stream or route in ROUTES[2:]:
                    assert 200 <= program["tokens"] <= 256, f"{name}: usage was not read"


async def stage_answers_and_errors_match_the_engine():
    async with stack(shared_engine()) as (daemon, engine):
        prompt = tokens(100)
        assert (await daemon.turn("p", prompt)).same_as(await engine.turn(None, prompt))
        for route in ROUTES:
            for content in (b"{not json", b"[]", b'{"max_tokens": "many"}'):
                options = {"content": content, "headers": {"content-type": "application/json"}}
                direct, relayed = await engine.post(route, **options), await daemon.post(route, **options)
                assert relayed.status_code == direct.status_code >= 400
                assert relayed.content == direct.content
        assert (await daemon.get("/v1/models")).json()["data"][0]["id"]
        count = await daemon.post("/v1/messages/count_tokens", json=request_body("/v1/messages", words(50)))
        assert count.json()["input_tokens"] > 50
        assert (await daemon.call("GET", "/health"))["outbound_consecutive_failures"] == 0


async def stage_leaving_stops_the_generation():
    async with stack(shared_engine()) as (daemon, engine):

        async def running():
            return (await engine.state())["ranks"][0]["running"]

        for route in ROUTES:
            for stream in (True, False):
                body = request_body(route, UNENDING_TEXT, SURELY_UNFINISHED_TOKENS, stream=stream) | {"program_id": "p"}
                request = asyncio.create_task(daemon.post(route, json=body))
                await until(running, f"{route} is generating")
                request.cancel()
                await until(lambda: daemon.is_in_state("p", "acting"), "the daemon lets the turn go")
                await engine.settled()
                assert (await engine.tier("hbm"))["used_tokens"] < SURELY_UNFINISHED_TOKENS, f"{route} ran to its end"
                await engine.flush()


async def stage_programs_end_and_expire():
    async with stack(shared_engine(), "--program-idle-s", 4) as (daemon, engine):
        for name in ("deleted", "released", "closed", "idle"):
            await daemon.turn(name, tokens(64))
        await daemon.call("DELETE", "/aginfer/programs/deleted")
        await daemon.call("POST", "/programs/release", {"program_id": "released"})
        await daemon.call("POST", "/close_session", {"session_id": "closed"})
        assert (await daemon.programs()).keys() <= {"idle"}
        assert (await daemon.delete("/aginfer/programs/deleted")).status_code == 404

        async def all_gone():
            return not await daemon.programs() and not await engine.units()

        await until(all_gone, "the idle program expires, and the engine hears of every end")


if __name__ == "__main__":
    main(globals())
