"""What the daemon takes for the same prompt is a hit in the real engine, and what it takes for another is a miss."""

import asyncio
import json
from urllib.parse import quote

from aiohttp import web

from aginfer.proxy.naming import Directory
from aginfer.proxy.reply import ReplyReader
from harness.apis import words
from harness.clients import tokens
from harness.daemons import run_daemon, stack
from harness.engines import shared_engine
from harness.fake_engine import CHAT, fake_engine
from harness.holding import busy_stack
from harness.spellings import MARK, MESSAGES, RESPONSES, alike, apart, block, user
from harness.stages import main, until

ROUTE = "/v1/chat/completions"
PAGE_TOKENS = 16


async def shares_repeated(engine, pairs, name):
    """Of the pair's second prompt: what the daemon says that it repeats, and what the engine found cached."""
    prompts = []
    for route, body in pairs(f"A café's <menu> says:\n{words(500)}", tokens(500))[name]:
        reply = await engine.post(route, content=body, headers={"content-type": "application/json"})
        assert reply.status_code == 200, (name, reply.text)
        prompts.append(Directory({}).look_up({}, body, route).prompt)
    reader = ReplyReader(streamed=False)
    reader.feed(reply.content)
    usage = reader.outcome()
    return prompts[1].repeats(prompts[0]) / prompts[1].tokens, usage.cached_tokens / usage.prompt_tokens


async def stage_spellings_of_one_prompt_hit():
    async with shared_engine().client() as engine:
        shares = {name: await shares_repeated(engine, alike, name) for name in alike("", [])}
    assert not {name: share for name, share in shares.items() if share[0] < 1 or share[1] < 0.96}
    return f"{len(shares)} pairs, with at least {min(cached for _, cached in shares.values()):.0%} cached"


async def stage_prompts_kept_apart_miss():
    async with shared_engine().client() as engine:
        shares = {name: await shares_repeated(engine, apart, name) for name in apart("", [])}
    # Two that differ in their tools still share the few tokens before the difference.
    assert not {name: share for name, share in shares.items() if share[0] > 0 or share[1] > 0.2}
    return f"{len(shares)} pairs, with at most {max(cached for _, cached in shares.values()):.0%} cached"


async def stage_an_unnamed_chat_is_followed_through_its_spellings():
    text, reply = words(500), {"role": "assistant", "content": "Yes?"}
    async with stack(shared_engine()) as (daemon, _):

        async def turn(*messages, **fields):
            answer = await daemon.post(MESSAGES, json=CHAT | {"messages": messages} | fields)
            return answer.headers["x-aginfer-program"], answer.json()["usage"].get("cache_read_input_tokens") or 0

        name, _ = await turn(user([block(text, **MARK)]))
        salted, cached = await turn(user(text), reply, user("More."), cache_salt="other")
        assert salted != name and cached == 0
        same, cached = await turn(user(text), reply, user([block("More.", **MARK)]))
        assert same == name and cached >= 500 - PAGE_TOKENS


async def stage_on_a_full_engine_only_the_same_prompt_passes():
    text = words(2500)
    async with busy_stack("--mode", "observe") as (daemon, engine):

        def turn(*messages, **fields):
            return daemon.post(ROUTE, json=CHAT | {"messages": messages, "program_id": "p"} | fields)

        size_tokens = (await turn(user([block(text, **MARK)]))).json()["usage"]["prompt_tokens"]
        unit = {"hash": "h", "parent": None, "tokens": size_tokens, "tiers": ["dram"], "programs": ["p"]}
        engine.state["ranks"][0]["units"] = [unit | {"locked": False}]
        await daemon.has_read_the_state()
        await daemon.call("PUT", "/aginfer/mode", {"mode": "active"})
        assert (await turn(user(text), user("More."))).status_code == 200
        assert await daemon.metric("gate_wait_seconds_count", grounds="warm") == 1
        for fields in ({"cache_salt": "s"}, {"lora_path": "a"}, {"model": "default:a"}):
            held = asyncio.create_task(turn(user(text), user("More."), user("And more."), **fields))
            await until(lambda: daemon.is_in_state("p", "paused"), f"the turn with {fields} is held")
            await daemon.call("POST", "/aginfer/abort_held")
            assert (await held).status_code == 503
        assert len(engine.requests) == 3


async def stage_distinct_ids_are_distinct_programs_and_each_can_be_ended():
    names = [
        "my agent",
        "my%20agent",
        "my%2520agent",
        "50%",
        "a/b",
        "a%2Fb",
        "a?b#c",
        "研究",
        "two\nlines\n",
        "/programs/",
    ]
    async with fake_engine() as engine, run_daemon(engine.url) as daemon:

        async def release(name):
            return (await daemon.call("POST", "/programs/release", {"program_id": name}))["released"]

        async def close(name):
            return (await daemon.call("POST", "/close_session", {"session_id": name}))["released"]

        async def delete(name):
            path = quote(listed[names.index(name)], safe="")
            return (await daemon.delete(f"/aginfer/programs/{path}")).status_code == 200

        for end in (release, close, delete):
            replies = [await daemon.post(ROUTE, json=CHAT | {"program_id": name}) for name in names]
            listed = [reply.headers["x-aginfer-program"] for reply in replies]
            assert listed[:2] == ["my%20agent", "my%2520agent"] and len(set(listed)) == len(names)
            for count, name in reversed(list(enumerate(names))):
                assert await end(name) and not await end(name), name
                assert (await daemon.programs()).keys() == set(listed[:count])

        await daemon.post(ROUTE, json=CHAT, headers={"x-aginfer-program": "José".encode("latin-1")})
        assert await daemon.call("DELETE", "/aginfer/programs/Jos%E9") == {"ended": "Jos%E9"}


async def stage_a_huge_reply_is_counted():
    usage = {"prompt_tokens": 1234, "completion_tokens": 56}
    choice = {"logprobs": {"content": [{"token": "usage", "logprob": -0.5}] * 300_000}, "finish_reason": "length"}
    body = json.dumps({"choices": [choice], "usage": usage}).encode()

    async def answer(_):
        return web.Response(body=body, content_type="application/json")

    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        engine.generate = answer
        assert (await daemon.post(ROUTE, json=CHAT)).content == body and len(body) > 8 << 20
        await daemon.settled()
        assert [await daemon.metric(f"{kind}_tokens_total") for kind in ("prompt", "output")] == [1234, 56]


async def stage_a_background_response_is_a_turn_until_it_ends():
    """The real engine shows the accounts, and a fake one the ends that cannot be arranged there."""
    body = {"model": "default", "input": words(300), "max_output_tokens": 8, "background": True}
    async with stack(shared_engine()) as (daemon, _):
        queued = await daemon.post(RESPONSES, json=body)
        name, path = queued.headers["x-aginfer-program"], f"{RESPONSES}/{queued.json()['id']}"
        assert queued.json()["status"] == "queued"

        async def ended():
            return (await daemon.call("GET", path))["usage"]

        usage = await until(ended, "the response ends")
        await daemon.settled()
        assert await daemon.metric("output_tokens_total") == usage["output_tokens"] > 0
        assert (await daemon.programs())[name]["tokens"] == usage["input_tokens"]
        later = await daemon.post(RESPONSES, json=body | {"previous_response_id": queued.json()["id"]})
        await until(lambda: daemon.is_in_state(name, "acting"), "the daemon sees the end by itself")
        assert later.headers["x-aginfer-program"] == name and (await daemon.programs())[name]["turns"] == 2

    async def answer(request):
        assert request.headers["authorization"] == "Bearer key"
        return web.json_response(
            {"id": "resp_1", "output": [], "status": state}, status=404 if state == "lost" else 200
        )

    async with fake_engine() as engine, run_daemon(engine.url) as daemon:
        engine.generate = answer
        for count, end in enumerate(("cancelled", "failed", "lost"), 1):
            state = "queued"
            await daemon.post(RESPONSES, json=body | {"program_id": "p"}, headers={"authorization": "Bearer key"})
            state = "in_progress"
            engine.requests.clear()
            await until(lambda: len(engine.requests) > 1, "the daemon has asked, and asks again")
            assert await daemon.is_in_state("p", "reasoning")
            state = end
            await daemon.settled()
            assert await daemon.metric("turns_total", outcome="unserved") == count


if __name__ == "__main__":
    main(globals())
