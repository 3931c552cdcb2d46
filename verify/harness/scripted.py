"""A model's replies as SGLang streams them in each of the chat APIs, for a fake engine that follows a script."""

import json
import secrets
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Say:
    text: str = ""
    tool: str = ""
    arguments: dict = field(default_factory=dict)
    namespace: str = ""
    prompt_tokens: int = 0


def _chat(say, key):
    call = {"name": say.tool, "arguments": json.dumps(say.arguments)}
    calls = [{"index": 0, "id": f"call_{key}", "type": "function", "function": call}]
    delta = {"role": "assistant"} | ({"tool_calls": calls} if say.tool else {"content": say.text})
    chunk = {"id": key, "object": "chat.completion.chunk", "created": 0, "model": "default"}
    usage = {"prompt_tokens": say.prompt_tokens, "completion_tokens": 8, "total_tokens": say.prompt_tokens + 8}
    return [
        chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if say.tool else "stop"}]},
        chunk | {"choices": [], "usage": usage},
    ]


def _message_start(key):
    message = {"id": f"msg_{key}", "type": "message", "role": "assistant", "content": [], "model": "default"}
    return {"type": "message_start", "message": message | {"usage": {"input_tokens": 0, "output_tokens": 0}}}


def _messages(say, key):
    if say.tool:
        block = {"type": "tool_use", "id": f"call_{key}", "name": say.tool, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(say.arguments)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": say.text}
    usage = {"input_tokens": say.prompt_tokens, "output_tokens": 8}
    return [
        _message_start(key),
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if say.tool else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def _responses(say, key):
    if say.tool:
        item = {"type": "function_call", "call_id": f"call_{key}", "name": say.tool}
        item |= {"arguments": json.dumps(say.arguments)} | ({"namespace": say.namespace} if say.namespace else {})
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": say.text}]}
    item |= {"id": f"item_{key}", "status": "completed"}
    response = {"id": f"resp_{key}", "object": "response", "model": "default", "output": [], "status": "in_progress"}
    usage = {"input_tokens": say.prompt_tokens, "output_tokens": 8, "total_tokens": say.prompt_tokens + 8}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {
            "type": "response.completed",
            "response": response | {"output": [item], "status": "completed", "usage": usage},
        },
    ]


_EVENTS = {"/v1/chat/completions": _chat, "/v1/messages": _messages, "/v1/responses": _responses}


def _stream(events):
    lines = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    text = "".join(f"{line}data: {json.dumps(event)}\n\n" for line, event in zip(lines, events, strict=True))
    return web.Response(text=text + ("" if lines[0] else "data: [DONE]\n\n"), content_type="text/event-stream")


def streamed(route, say):
    return _stream(_EVENTS[route](say, secrets.token_hex(8)))


def overflow(route, window_tokens, *, in_stream):
    """SGLang finds most overflows only once a Messages or Responses stream has begun."""
    message = (
        f"Input length ({window_tokens + 999} tokens) exceeds the maximum allowed length ({window_tokens} tokens). "
        f"This model's maximum context length is {window_tokens} tokens on this server."
    )
    error = {"type": "invalid_request_error", "message": message}
    if route == "/v1/chat/completions":
        return web.json_response(error | {"object": "error", "type": "BadRequestError", "code": 400}, status=400)
    if not in_stream:
        return web.json_response({"type": "error", "error": error}, status=400)
    if route == "/v1/messages":
        return _stream([_message_start("0"), {"type": "error", "error": error}, {"type": "message_stop"}])
    failed = {"id": "resp_0", "output": [], "status": "failed", "error": {"code": "server_error", "message": message}}
    return _stream([{"type": "response.failed", "response": failed}])
