"""A request for each of the five generation routes."""

import random

from aginfer.lab.bench.prompts import WORDS
from harness.clients import greedy

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/generate")


def words(count):
    """Fresh text of about that many tokens."""
    return b"".join(random.choices(WORDS, k=count)).decode()


def request_body(route, text, new_tokens=4, *, stream=False):
    common = {"model": "default", "temperature": 0, "stream": stream}
    messages = [{"role": "user", "content": text}]
    return {
        "/v1/chat/completions": common | {"messages": messages, "max_tokens": new_tokens, "ignore_eos": True},
        "/v1/completions": common | {"prompt": text, "max_tokens": new_tokens, "ignore_eos": True},
        "/v1/messages": common | {"messages": messages, "max_tokens": new_tokens},
        "/v1/responses": common | {"input": text, "max_output_tokens": new_tokens},
        "/generate": {"text": text, "sampling_params": greedy(new_tokens), "stream": stream},
    }[route]
