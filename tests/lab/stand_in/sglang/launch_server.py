"""Answers what `scripts/rerun-benchmarks` asks of SGLang, and notes it in EVENTS. FAULT spoils the `hrrn` engine."""

import argparse
import asyncio
import json
import os
import sys

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--schedule-policy")
flags, _ = parser.parse_known_args()
fault = os.environ.get("FAULT") if flags.schedule_policy == "hrrn" else None
INFO = {"max_total_tokens": 1024, "max_total_num_tokens": 512 if fault == "small" else 1024, "page_size": 16}
INFO |= {"max_req_input_len": 1000, "schedule_policy": flags.schedule_policy}


def note(event, **fields):
    with open(os.environ["EVENTS"], "a") as file:
        print(json.dumps({"engine": flags.schedule_policy, "event": event, **fields}), file=file)


async def handle(request):
    if request.path == "/v1/chat/completions":
        return await complete(request)
    if request.method == "POST":
        note(request.path)
    return web.json_response({"data": [{"id": "stand-in"}]} if request.path == "/v1/models" else INFO)


async def complete(request):
    tokens = len((await request.json())["messages"][0]["content"].split())
    if "x-aginfer-program" in request.headers:
        note("turn")
        if fault == "crash":
            os._exit(9)
        await asyncio.sleep(600 if fault == "hang" else 0)
    usage = {"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": 0 if fault == "no-dram" else tokens}}
    events = {"choices": [{"delta": {"content": "a"}, "finish_reason": "length"}]}, {"choices": [], "usage": usage}
    text = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, events), "[DONE]"))
    return web.Response(text=text, content_type="text/event-stream")


if __name__ == "__main__":
    note("start", pid=os.getpid(), is_patched="AGINFER_NOTIFY_URL" in os.environ)
    if fault == "no-start":
        sys.exit("out of memory")
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=flags.port, shutdown_timeout=0.1)
