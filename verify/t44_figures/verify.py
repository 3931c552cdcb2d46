"""What a daemon that observes real, unpatched SGLang says of rebuilds, against the engine's own log."""

import asyncio
import random
import re
import string

import pytest

from harness.clients import Client
from harness.daemons import run_daemon
from harness.stages import main, until
from harness.stock import STOCK, unpatched_sglang

TURNS = 5
STREAM, USAGE = {"stream": True}, {"stream_options": {"include_usage": True}}
SCENES = {
    "thrashing, unstreamed": (10, {}),
    "thrashing, streamed with no usage": (10, STREAM),
    "thrashing, streamed with usage": (10, STREAM | USAGE),
    "healthy, streamed with no usage": (2, STREAM),
}
"""The agents, of which about four fit, and what their requests ask for."""


def conversation(seed):
    """The messages of each turn."""
    rng = random.Random(seed)

    def say(role, words):
        return {
            "role": role,
            "content": " ".join("".join(rng.choices(string.ascii_lowercase, k=3)) for _ in range(words)),
        }

    turns = [[say("user", 220)]]
    while len(turns) < TURNS:
        turns.append([*turns[-1], say("assistant", 4), say("user", 14)])
    return turns


async def chat(client, messages, **fields):
    body = {"model": "default", "messages": messages, "max_tokens": 4, "ignore_eos": True}
    return (await client.post("/v1/chat/completions", json=body | fields)).raise_for_status()


async def observe(url, process, scene):
    """The share of prompt tokens that were computed again, and its seconds: by the engine, and by the daemon."""
    agents, fields = SCENES[scene]
    conversations = [conversation(f"{scene}/{number}") for number in range(agents)]
    async with Client(url) as engine, run_daemon(url, *STOCK, "--mode", "observe") as daemon:

        async def prefill_s():
            return (await engine.call("GET", "/v1/loads"))["loads"][0]["total_prefill_busy_us"] / 1e6

        async def converse(number, turns):
            for messages in turns:
                await chat(daemon, messages, program_id=f"agent-{number}", **fields)

        async def has_counted_all():
            batches = re.findall(r"#new-seq: (\d+), #new-token: (\d+), #cached-token: (\d+)", process.log[log_start:])
            _, computed, cached = (sum(map(int, column)) for column in zip(*batches, strict=True))
            is_all = await daemon.metric("prompt_tokens_total") > 0.98 * (computed + cached)
            return is_all and (computed, cached)

        async def play(part):
            await asyncio.gather(*(converse(number, turns[part]) for number, turns in enumerate(conversations)))
            return *await until(has_counted_all, "the daemon has counted every turn"), await prefill_s()

        async def agreed_figures():
            names = "recomputed_tokens", "prompt_tokens", "rebuild_seconds"
            recomputed, prompts, seconds = [await daemon.metric(f"{name}_total") for name in names]
            page, said = (await daemon.call("GET", "/aginfer/page"))["rebuilds"], (recomputed / prompts, seconds)
            return (page["token_share"], page["seconds"]) == pytest.approx(said) and said

        # The first turns rebuild nothing, and the engine's pace changes with the host's load, so they are not timed.
        log_start = len(process.log)
        untimed, _, before_s = await play(slice(1))
        computed, cached, after_s = await play(slice(1, None))
        said = await until(agreed_figures, "the page has the figures of the metrics")
        assert "recomputed_tokens" not in (await daemon.call("GET", "/health"))["unknown"]
        # A perfect cache computes each agent's last prompt once.
        last = [(await chat(engine, turns[-1])).json()["usage"]["prompt_tokens"] for turns in conversations]
    recomputed = computed - sum(last)
    return (recomputed / (computed + cached), (after_s - before_s) * recomputed / (computed - untimed)), said


async def stage_rebuilds_match_the_engines_log_though_no_reply_says_what_was_cached():
    found = []
    async with unpatched_sglang() as (url, process):
        async with Client(url) as engine:
            await chat(engine, conversation("compiles the kernels")[0])
        for scene in SCENES:
            (share, seconds), (said_share, said_s) = await observe(url, process, scene)
            found.append(f"{scene}: {said_share:.1%} for {share:.1%}, {said_s:.2f} s for {seconds:.2f} s")
            if scene.startswith("healthy"):
                assert share < 0.03 and said_share == pytest.approx(share, abs=0.02), found
            else:
                assert share > 0.25 and said_share == pytest.approx(share, rel=0.05), found
                assert said_s == pytest.approx(seconds, rel=0.25), found
    return "; ".join(found)


if __name__ == "__main__":
    main(globals())
